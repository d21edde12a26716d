//! The Model Context Protocol's messages, as its HTTP transports carry them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::HeaderMap;
use serde_json::value::RawValue;

use super::gap::{Gap, Known, require};
use super::json::Json;

const MAX_NAME_BYTES: usize = 128;
const KEYS: [&str; 6] = ["jsonrpc", "id", "method", "params", "result", "error"];
/// The methods that a client needs in order to call any tool. They read no data but the server's catalogue, and the
/// results of calls that have been allowed.
const SESSION_METHODS: [&str; 12] = [
    "initialize",
    "logging/setLevel",
    "ping",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "server/discover",
    "subscriptions/listen",
    "tasks/cancel",
    "tasks/get",
    "tasks/result",
    "tasks/update",
];

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum McpMessage {
    CallTool(String),
    ListTools,
    /// One of the [`SESSION_METHODS`], a notification, or a response to the server.
    Session,
    /// A GET, which opens a stream of events, or a DELETE, which ends a session. Only the path marks these as MCP.
    Bodiless,
    /// Any other method, such as `resources/read`.
    Other,
}

impl McpMessage {
    /// `None` if the message is not JSON-RPC.
    pub(super) fn read(message: Json<'_>, headers: &HeaderMap) -> Known<Option<Self>> {
        require(message.items().is_none(), "its batch has another batch inside")?;
        let Some(message) = message.object() else { return Ok(None) };
        let method = match (message.get("jsonrpc")?, message.get("method")?) {
            (None, None) => return Ok(None),
            (_, method) => method.map(read_name).transpose()?,
        };
        require(message.has_only(&KEYS), "its message has keys that JSON-RPC does not define")?;
        require_agreement(headers, "mcp-method", method.as_deref())?;
        Ok(Some(match method.as_deref() {
            Some("tools/call") => {
                let name = message.get("params")?.and_then(Json::object).map(|params| params.get("name"));
                let name =
                    name.transpose()?.flatten().ok_or(Gap::Unreadable("its tool call names no tool"))?;
                let name = read_name(name)?;
                require_agreement(headers, "mcp-name", Some(&name))?;
                Self::CallTool(name)
            }
            Some("tools/list") => Self::ListTools,
            Some(method) if method.eq_ignore_ascii_case("tools/call") => {
                return Err(Gap::Unreadable("its method is `tools/call` in another case"));
            }
            Some(method) if !SESSION_METHODS.contains(&method) && !method.starts_with("notifications/") => {
                Self::Other
            }
            Some(_) | None => Self::Session,
        }))
    }
}

/// A server could trim or truncate a name that has spaces at its ends, or control characters.
fn read_name(name: Json<'_>) -> Known<String> {
    let is_plain = |name: &String| {
        name.len() <= MAX_NAME_BYTES && name.trim() == name && !name.contains(char::is_control)
    };
    name.string()
        .filter(is_plain)
        .ok_or(Gap::Unreadable("its method's or tool's name is not plain text of up to 128 bytes"))
}

/// A proxy in front of the server may route by these headers, which repeat the body.
fn require_agreement(headers: &HeaderMap, header: &str, in_body: Option<&str>) -> Known<()> {
    let agrees = |sent: &[u8]| {
        let encoded = sent.strip_prefix(b"=?base64?").and_then(|rest| rest.strip_suffix(b"?="));
        let decoded = encoded.and_then(|encoded| BASE64_STANDARD.decode(encoded).ok());
        Some(decoded.as_deref().unwrap_or(sent)) == in_body.map(str::as_bytes)
    };
    let all_agree = headers.get_all(header).iter().all(|sent| agrees(sent.as_bytes()));
    require(all_agree, "its Mcp-Method or Mcp-Name header differs from its body")
}

/// Removes tools from the results of `tools/list` in a server's message or batch. `None` if nothing is to be removed.
pub fn filter_tool_list(message: &[u8], is_listed: impl Fn(&str) -> bool) -> Option<String> {
    let message: Json<'_> = serde_json::from_slice(message).ok()?;
    let Some(batch) = message.items() else { return Some(filter_result(message, &is_listed)?.get().into()) };
    let filtered = Vec::from_iter(batch.iter().map(|message| filter_result(*message, &is_listed)));
    let messages =
        filtered.iter().zip(batch).map(|(filtered, original)| filtered.as_deref().map_or(original, Json::of));
    filtered.iter().any(Option::is_some).then(|| serde_json::to_string(&Vec::from_iter(messages)).ok())?
}

fn filter_result(message: Json<'_>, is_listed: &impl Fn(&str) -> bool) -> Option<Box<RawValue>> {
    let message = message.object()?;
    let result = message.get("result").ok()??.object()?;
    let mut tools = result.get("tools").ok()??.items()?;
    let (count, name_of) = (tools.len(), |tool: &Json<'_>| tool.object()?.get("name").ok()??.string());
    tools.retain(|tool| name_of(tool).is_some_and(|name| is_listed(&name)));
    (tools.len() < count).then(|| message.with("result", &result.with("tools", &tools)?))?
}

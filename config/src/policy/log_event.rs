//! An attempt together with its verdict, in the form that the egress log stores.

use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use utoipa::ToSchema;

use super::{Attempt, Cause, Content, Outcome, RequestLine, SourceLocation, Transport, Verdict};
use crate::address::Peer;
use crate::request::Details;
use crate::{Name, Port, SandboxId};

/// The value of [`Event::rule`] when no rule matched.
const NO_RULE: &str = "default";
const MAX_TEXT_CHARS: usize = 512;

#[derive(Debug, Clone, SmartDefault, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[schema(as = Attempt)]
pub struct Event {
    #[default(Outcome::Denied)]
    pub verdict: Outcome,
    #[default(Protocol::Other)]
    pub protocol: Protocol,
    /// A name or an address. Absent in an entry that aggregates a flood of attempts to many hosts.
    pub host: Option<String>,
    pub port: Option<Port>,
    /// What the name resolved to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub address: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// The request's path, without the query.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The MCP tools that the request calls.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mcp_tools: Vec<String>,
    /// Whether the request is an MCP message, even one that calls no tool.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_mcp: bool,
    /// The request's top-level GraphQL fields, each as in `mutation createIssue`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub graphql: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// `FILE:LINE` of the rule that decided, or `default`.
    #[default(NO_RULE.into())]
    pub rule: String,
    /// Why the attempt was denied or, in audit mode, would have been.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// The cause in words, or why an allowed attempt failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The names of the secrets that plugins used for the request.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<Name>,
    /// The plugin that made this call. Absent if the guest made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plugin: Option<Name>,
    /// The approval that the attempt waited for, or the grant under which it passed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<SandboxId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Dns,
    Tcp,
    /// TLS that the gateway has not terminated.
    Tls,
    Http,
    Https,
    /// A connection on which the gateway has signed in for the guest, as is `ssh`.
    Postgres,
    Ssh,
    Udp,
    Icmp,
    Other,
}

displayed_as_serialized!(Protocol);

impl Event {
    /// The event starts as denied, until [`Self::set_verdict`] says otherwise.
    pub fn new(protocol: Protocol, host: Option<String>, port: Option<Port>) -> Self {
        Self { protocol, host, port, ..Self::default() }
    }

    pub fn of(protocol: Protocol, attempt: &Attempt) -> Self {
        let mut event = Self::new(protocol, Some(attempt.host.to_string()), Some(attempt.port));
        if let Content::Request(line) = &attempt.content {
            let [method, path] = [&line.method, &line.path].map(|text| {
                Some(
                    text[..text.char_indices().nth(MAX_TEXT_CHARS).map_or(text.len(), |(end, _)| end)].into(),
                )
            });
            (event.method, event.path) = (method, path);
        }
        attempt.details.iter().for_each(|details| event.set_calls(details));
        event
    }

    pub fn set_calls(&mut self, details: &Details) {
        (self.mcp_tools, self.is_mcp, self.graphql) =
            (details.tools(), details.is_mcp(), details.operations());
    }

    pub fn set_verdict(&mut self, verdict: &Verdict) {
        self.verdict = verdict.outcome;
        self.rule = match &verdict.rule {
            // `format!` would take a fifth as long as the evaluation itself.
            Some(SourceLocation { file, line }) => [file, ":", itoa::Buffer::new().format(*line)].concat(),
            None => NO_RULE.into(),
        };
        self.cause = verdict.cause();
        self.reason = verdict.reason();
    }

    /// Records a denial that no rule decided, such as a rate limit.
    pub fn set_denied(&mut self, cause: Cause, reason: String) {
        (self.verdict, self.rule) = (Outcome::Denied, NO_RULE.into());
        (self.cause, self.reason) = (Some(cause), Some(reason));
    }

    /// Rebuilds the attempt, to evaluate it under another policy. `None` for an event without a host and
    /// port, such as a DNS query.
    pub fn attempt(&self) -> Option<Attempt> {
        let transport = if self.protocol == Protocol::Udp { Transport::Udp } else { Transport::Tcp };
        let content = match (self.protocol, &self.method, &self.path) {
            (_, Some(method), Some(path)) => RequestLine::new(method, path).into(),
            // The log lacks this connection's requests, which a rule with methods or paths would evaluate one
            // by one.
            (Protocol::Tls | Protocol::Http | Protocol::Https, ..) => Content::Unknown,
            // The log does not say who spoke first, so this assumes the case that more rules allow.
            _ => Content::ServerFirst,
        };
        let attempt = Attempt::new(self.host.as_ref()?.parse().ok()?, transport, self.port?);
        let details = Some(Arc::new(Details::hypothetical(&self.mcp_tools, &self.graphql)));
        Some(Attempt { content, details, peer: self.address.map(Peer::at), ..attempt })
    }

    /// As in `GET https://example.com:443/path`, followed by any tools or operations in parentheses.
    pub fn describe(&self) -> String {
        let mut text = self.method.iter().map(|method| format!("{method} ")).collect::<String>();
        text += &format!("{}://{}", self.protocol, self.host.as_deref().unwrap_or("*"));
        text.extend(self.port.map(|port| format!(":{port}")));
        text += self.path.as_deref().unwrap_or_default();
        let calls = [&self.mcp_tools[..], &self.graphql].concat();
        if calls.is_empty() { text } else { format!("{text} ({})", calls.join(", ")) }
    }
}

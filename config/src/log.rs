//! The log's entries: what sandboxes tried, and what came of it.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::address::Peer;
use crate::policy::{Attempt, Cause, Content, Outcome, RequestLine, Transport, Verdict};
use crate::{Name, Port, SandboxId};

/// What an entry names as its rule where none matched.
const NO_RULE: &str = "default";
const MAX_TEXT_CHARS: usize = 512;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Entry {
    /// Of the first, where it stands for several.
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
    pub sandbox: Name,
    pub sandbox_id: SandboxId,
    /// The sandbox's policy at the time.
    pub policy: Option<Name>,
    #[serde(flatten)]
    pub event: Event,
    /// How often it happened.
    pub count: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[schema(as = Attempt)]
pub struct Event {
    pub verdict: Outcome,
    pub protocol: Protocol,
    /// A name or an address. Absent where a flood has been summed up.
    pub host: Option<String>,
    pub port: Option<Port>,
    /// What the name resolved to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub address: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// Never with its query.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// `FILE:LINE` of the rule that decided, or `default`.
    pub rule: String,
    /// Why it was, or would have been, denied.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// The cause in words, or why something that was allowed failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The names of the secrets that plugins were given for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<Name>,
    /// The plugin that made this call itself, where it was not the guest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plugin: Option<Name>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Dns,
    Tcp,
    /// TLS that the gateway has not ended.
    Tls,
    Http,
    Https,
    Udp,
    Icmp,
    Other,
}

displayed_as_serialized!(Protocol);

/// Bytes between a sandbox and the hosts that it has reached.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Traffic {
    pub bytes_in: u64,
    pub bytes_out: u64,
}

impl Event {
    /// Denied, until it is told otherwise.
    pub fn new(protocol: Protocol, host: Option<String>, port: Option<Port>) -> Self {
        Self {
            verdict: Outcome::Denied,
            protocol,
            host,
            port,
            address: None,
            method: None,
            path: None,
            status: None,
            rule: NO_RULE.into(),
            cause: None,
            reason: None,
            secrets: Vec::new(),
            plugin: None,
        }
    }

    pub fn of(protocol: Protocol, attempt: &Attempt) -> Self {
        let mut event = Self::new(protocol, Some(attempt.host.to_string()), Some(attempt.port));
        if let Content::Request(line) = &attempt.content {
            let [method, path] =
                [&line.method, &line.path].map(|text| Some(text.chars().take(MAX_TEXT_CHARS).collect()));
            (event.method, event.path) = (method, path);
        }
        event
    }

    pub fn set_verdict(&mut self, verdict: &Verdict) {
        self.verdict = verdict.outcome;
        self.rule = verdict.rule.as_ref().map_or(NO_RULE.into(), ToString::to_string);
        self.cause = verdict.cause();
        self.reason = verdict.reason();
    }

    /// For a refusal that no rule is behind.
    pub fn set_denied(&mut self, cause: Cause, reason: String) {
        (self.verdict, self.rule) = (Outcome::Denied, NO_RULE.into());
        (self.cause, self.reason) = (Some(cause), Some(reason));
    }

    /// What to ask an evaluator, to judge this again. A look-up is no attempt.
    pub fn attempt(&self) -> Option<Attempt> {
        let transport = if self.protocol == Protocol::Udp { Transport::Udp } else { Transport::Tcp };
        let content = match (self.protocol, &self.method, &self.path) {
            (_, Some(method), Some(path)) => RequestLine::new(method, path).into(),
            // Its requests are not known, and would be judged one by one if a rule wanted that.
            (Protocol::Tls | Protocol::Http | Protocol::Https, ..) => Content::Unknown,
            // The log does not say who spoke first, so this assumes the case that more rules allow.
            _ => Content::ServerFirst,
        };
        let attempt = Attempt::new(self.host.as_ref()?.parse().ok()?, transport, self.port?);
        Some(Attempt { content, peer: self.address.map(Peer::at), ..attempt })
    }

    /// As in `GET https://example.com:443/path`.
    pub fn describe(&self) -> String {
        let mut text = self.method.iter().map(|method| format!("{method} ")).collect::<String>();
        text += &format!("{}://{}", self.protocol, self.host.as_deref().unwrap_or("*"));
        text.extend(self.port.map(|port| format!(":{port}")));
        text + self.path.as_deref().unwrap_or_default()
    }
}

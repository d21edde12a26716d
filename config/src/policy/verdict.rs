//! What is asked of the evaluator, and what it answers.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::request::RequestLine;
use crate::address::Peer;
use crate::{Host, HostName, Name, Port};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attempt {
    pub host: Host,
    /// The name that traffic to a bare address carries. It can get that traffic denied, but not allowed.
    pub claimed: Option<HostName>,
    pub transport: Transport,
    pub port: Port,
    pub content: Content,
    /// Where it leads, once that is known.
    pub peer: Option<Peer>,
}

impl Attempt {
    pub fn new(host: Host, transport: Transport, port: Port) -> Self {
        Self { host, claimed: None, transport, port, content: Content::Unknown, peer: None }
    }

    pub(super) fn peer(&self) -> Option<Peer> {
        match self.host {
            Host::Address(address) => self.peer.or(Some(Peer::at(address))),
            Host::Name(_) => self.peer,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    #[serde(alias = "TCP")]
    Tcp,
    #[serde(alias = "UDP")]
    Udp,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Content {
    /// Not seen yet. The verdict says whether anything at all could be allowed.
    Unknown,
    /// Bytes that will pass unread.
    Opaque,
    /// Bytes that will pass unread to a server that has spoken first, as SSH servers do and web servers never do.
    ServerFirst,
    Request(Arc<RequestLine>),
}

impl From<RequestLine> for Content {
    fn from(line: RequestLine) -> Self {
        Self::Request(Arc::new(line))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Verdict {
    pub outcome: Outcome,
    /// The policy that decided: the sandbox's own, or the ceiling.
    pub policy: Option<Name>,
    pub rule: Option<SourceLocation>,
    pub(super) inspection: Inspection,
    pub(super) denial: Option<Cause>,
    pub(super) by_ceiling: bool,
}

/// Whether the gateway ends TLS and reads each request, and why.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Inspection {
    Off,
    /// Only to prevent domain fronting, so `inspect = false` turns it off.
    ByDefault,
    /// For a rule's methods and paths, for `inspect = true`, or for an injection.
    Required,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Allowed,
    /// Let through only because the policy is in audit mode.
    Audited,
    Denied,
}

/// Why something is denied.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = DenialCause)]
pub enum Cause {
    NoPolicy,
    Quarantine,
    Ceiling,
    DenyRule,
    Host,
    Port,
    Request,
    AmbiguousRequest,
    NotHttp,
    NotPublic,
    Porthole,
    Limit,
    /// An injection wants a secret that is pinned to other hosts.
    Pin,
    Plugin,
    /// No policy could allow it.
    Unsupported,
}

displayed_as_serialized!(Transport, Outcome);

/// Where a rule is written.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceLocation {
    pub file: Arc<str>,
    pub line: usize,
}

impl fmt::Display for SourceLocation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.file, self.line)
    }
}

impl Verdict {
    pub fn passes(&self) -> bool {
        self.outcome != Outcome::Denied
    }

    /// Whether the rules have the gateway read each request, and so end TLS.
    pub fn inspects_http(&self) -> bool {
        self.inspection != Inspection::Off
    }

    pub fn cause(&self) -> Option<Cause> {
        self.denial.map(|cause| if self.by_ceiling { Cause::Ceiling } else { cause })
    }

    /// `None` where it is allowed.
    pub fn reason(&self) -> Option<String> {
        let rule = self.rule.as_ref().map_or("its rule".into(), |location| format!("the rule at {location}"));
        let reason = match self.denial? {
            Cause::NoPolicy => "this sandbox has no policy".into(),
            Cause::Quarantine => "this sandbox is in quarantine".into(),
            Cause::DenyRule => format!("{rule} denies it"),
            Cause::Host => "no rule allows this host".into(),
            Cause::Port => "no rule allows this port of the host".into(),
            Cause::Request => "no rule allows this method and path".into(),
            Cause::AmbiguousRequest => {
                "a server could decode or normalise this request into one that is not allowed".into()
            }
            Cause::NotHttp if self.inspection == Inspection::ByDefault => format!(
                "this is neither HTTP nor TLS, and {rule} inspects ports 80 and 443; to let it pass, \
                 add `inspect = false` to a rule for this host"
            ),
            Cause::NotHttp => format!("{rule} must read each request, so only HTTP can pass"),
            Cause::NotPublic if self.rule.is_none() => {
                "its address is not public, and no rule says `private = true`".into()
            }
            Cause::NotPublic => {
                format!("its address is not public, and {rule} does not say `private = true`")
            }
            Cause::Porthole => "no wildcard reaches Porthole itself or another sandbox".into(),
            Cause::Ceiling | Cause::Limit | Cause::Pin | Cause::Plugin | Cause::Unsupported => {
                "it is not allowed".into()
            }
        };
        Some(match (&self.policy, self.by_ceiling) {
            (Some(ceiling), true) => format!("under the ceiling `{ceiling}`, {reason}"),
            _ => reason,
        })
    }
}

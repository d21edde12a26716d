//! The evaluator's output: an outcome, the deciding rule, and the reason that guests and operators read.

use std::sync::Arc;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Name;
use crate::address::AddressScope;
use crate::document::Diagnostic;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Verdict {
    pub outcome: Outcome,
    /// The policy that decided: the sandbox's own, or the ceiling.
    pub policy: Option<Name>,
    pub rule: Option<SourceLocation>,
    pub(super) inspection: Inspection,
    pub(super) denial: Option<Cause>,
    /// Says more than the cause, for a rule that reads the request.
    pub(super) detail: Option<&'static str>,
    pub(super) by_ceiling: bool,
    pub(super) is_singled_out: bool,
    /// The most sensitive address scope that the traffic may reach, if it passes.
    pub(super) max_scope: AddressScope,
    /// A hash of the rule that asks.
    pub(crate) asking_rule: Option<u32>,
}

/// Whether the gateway terminates TLS and parses each request, and why.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Inspection {
    Off,
    /// Only to prevent domain fronting, so `inspect = false` turns it off.
    ByDefault,
    /// For a rule that filters requests, for `inspect = true`, or for an injection.
    Required,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Allowed,
    /// The rules deny the traffic, but it passes because the policy is in audit mode.
    Audited,
    /// The traffic is held until a person decides.
    Asked,
    Denied,
}

/// Why traffic is denied, or held.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = DenialCause)]
pub enum Cause {
    NoPolicy,
    Quarantine,
    Ceiling,
    /// The sandbox's own restriction, which narrows its policy.
    Restriction,
    DenyRule,
    Host,
    Port,
    Request,
    AmbiguousRequest,
    /// A rule must read a part of the request that the gateway cannot read with certainty.
    Unreadable,
    /// The policy asks a person.
    Ask,
    /// A person has rejected it.
    Rejected,
    /// Nobody decided in time.
    Unanswered,
    NotHttp,
    NotPublic,
    Porthole,
    Limit,
    /// An injection wants a secret that is pinned to other hosts.
    Pin,
    Plugin,
    /// The gateway refuses such traffic under any policy.
    Unsupported,
}

displayed_as_serialized!(Outcome);

/// The file and line of a rule or injection.
#[derive(Debug, Clone, PartialEq, Eq, Display)]
#[display("{file}:{line}")]
pub struct SourceLocation {
    pub file: Arc<str>,
    pub line: usize,
}

impl SourceLocation {
    pub fn diagnostic(&self, message: String) -> Diagnostic {
        Diagnostic { file: self.file.to_string(), line: self.line, message }
    }
}

impl Verdict {
    /// Whether the rules make the gateway terminate TLS and evaluate each request.
    pub fn inspects_http(&self) -> bool {
        self.inspection != Inspection::Off
    }

    pub fn cause(&self) -> Option<Cause> {
        self.denial.map(|cause| if self.by_ceiling && cause != Cause::Ask { Cause::Ceiling } else { cause })
    }

    pub fn is_by_ceiling(&self) -> bool {
        self.by_ceiling
    }

    /// Whether a rule asks about this kind of request in particular, and not about all traffic to the host.
    pub fn is_singled_out(&self) -> bool {
        self.is_singled_out
    }

    /// The cause of a denial in words. `None` if the rules allow the traffic.
    pub fn reason(&self) -> Option<String> {
        let denial = self.denial?;
        let rule = self.rule.as_ref().map(|location| format!("the rule at {location}"));
        let rule = rule.as_deref().unwrap_or("the matching rule");
        let reason = match denial {
            Cause::NoPolicy => "this sandbox has no policy".into(),
            Cause::Quarantine => "this sandbox is in quarantine".into(),
            Cause::Restriction => "the network options that this sandbox was given deny it".into(),
            Cause::DenyRule => format!("{rule} denies it"),
            Cause::Host => "no rule allows this host".into(),
            Cause::Port => "no rule allows this port of the host".into(),
            Cause::Request => self.detail.unwrap_or("no rule allows this method and path").into(),
            Cause::Unreadable => format!("{rule} must read it, but {}", self.detail.unwrap_or("cannot")),
            Cause::Ask if self.rule.is_some() => format!("{rule} asks for approval"),
            Cause::Ask => format!("{}, so it needs approval", self.detail.unwrap_or("no rule allows it")),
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
            Cause::Porthole => "this is Porthole itself or another sandbox, which no wildcard matches".into(),
            Cause::Ceiling
            | Cause::Rejected
            | Cause::Unanswered
            | Cause::Limit
            | Cause::Pin
            | Cause::Plugin
            | Cause::Unsupported => "it is not allowed".into(),
        };
        Some(match (&self.policy, self.by_ceiling) {
            (Some(ceiling), true) => format!("under the ceiling `{ceiling}`, {reason}"),
            _ => reason,
        })
    }
}

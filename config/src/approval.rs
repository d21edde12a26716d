//! What a person decides about: a held request, and the grants that let similar requests pass for a while.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::policy::{Approver, Attempt, Content, Verdict};
use crate::{Port, SandboxId};

/// It has the format of a sandbox id. A grant has the id of the approval that made it.
pub type ApprovalId = SandboxId;

/// A held request as it will be sent, before any plugin adds a key. Credentials are masked. All text is the guest's.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ShownRequest {
    pub path: String,
    pub query: Option<String>,
    /// Each a name and a value.
    #[schema(value_type = Vec<Vec<String>>)]
    pub headers: Vec<(String, String)>,
    /// The first 16 KiB of the body, decompressed.
    pub body: String,
    /// The size of the whole body, decompressed.
    pub body_bytes: u64,
    pub is_body_whole: bool,
}

/// The traffic that a grant covers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    pub host: String,
    pub port: Port,
    /// Only the operator may approve what the ceiling asks about.
    pub by_ceiling: bool,
    /// Whether a rule asks about this kind of request in particular, and not about all traffic to the host.
    pub is_singled_out: bool,
    /// `None` for anything to the host and port that no rule singles out.
    pub kind: Option<Kind>,
}

/// What requests must have in common to count as the same kind. The default is a connection that is not read.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kind {
    /// The method as sent, followed by its overrides.
    pub methods: Vec<String>,
    pub path: String,
    /// The MCP tools and GraphQL operations.
    pub calls: Vec<String>,
    pub may_hide_calls: bool,
    /// A hash of the rule that asks, so that a grant does not answer another rule for the same path.
    pub rule: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub id: ApprovalId,
    pub expires_at: Timestamp,
    pub scope: Scope,
}

impl Scope {
    pub fn of(attempt: &Attempt, verdict: &Verdict) -> Self {
        let details = attempt.details.as_deref();
        let kind = match &attempt.content {
            Content::Request(line) => Kind {
                methods: [&line.method].into_iter().chain(&line.overrides).cloned().collect(),
                path: line.path.clone(),
                calls: details
                    .map(|details| [details.tools(), details.operations()].concat())
                    .unwrap_or_default(),
                may_hide_calls: details.is_none_or(|details| details.may_hide_calls()),
                rule: verdict.asking_rule,
            },
            Content::Unknown | Content::Opaque | Content::ServerFirst => Kind::default(),
        };
        let (by_ceiling, is_singled_out) = (verdict.is_by_ceiling(), verdict.is_singled_out());
        Self {
            host: attempt.host.to_string(),
            port: attempt.port,
            by_ceiling,
            is_singled_out,
            kind: Some(kind),
        }
    }

    /// The scope for anything to the same host and port. `None` if that would not cover this scope.
    pub fn whole_host(&self) -> Option<Self> {
        (!self.is_singled_out).then(|| Self { kind: None, ..self.clone() })
    }

    /// Who must have approved this scope.
    pub fn approver(&self) -> Approver {
        if self.by_ceiling { Approver::Operator } else { Approver::Tenant }
    }

    pub fn covers(&self, asked: &Self) -> bool {
        self == asked || asked.whole_host().as_ref() == Some(self)
    }

    pub fn describe(&self) -> String {
        let Self { host, port, .. } = self;
        match &self.kind {
            None => format!("anything to {host}:{port}"),
            Some(Kind { methods, .. }) if methods.is_empty() => format!("a connection to {host}:{port}"),
            Some(Kind { methods, path, calls, .. }) => {
                let calls = if calls.is_empty() { String::new() } else { format!(" ({})", calls.join(", ")) };
                format!("{} {host}:{port}{path}{calls}", methods.join(" as "))
            }
        }
    }
}

//! Messages about the requests that a gateway holds for a person's approval. All are since version 2.

use jiff::Timestamp;
use porthole_config::approval::{ApprovalId, Scope, ShownRequest};
use porthole_config::log::Event;
use porthole_config::{Name, SandboxId};
use serde::{Deserialize, Serialize};

use crate::plugins::Blob;

/// The most requests that one gateway process holds.
pub const MAX_HELD: usize = 2048;
/// The largest body that a gateway buffers, which is the largest that the model APIs accept.
pub const MAX_BODY_BYTES: usize = 32 << 20;
/// The size of a [`ApprovalReport::Body`] that is not the last.
pub const BODY_PART_BYTES: usize = 4 << 20;

/// From the gateway. After each snapshot, the gateway reports all its held requests again.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum ApprovalReport {
    Held(Box<HeldRequest>),
    /// How many identical requests now wait for this approval.
    Waiting {
        id: ApprovalId,
        count: u32,
    },
    /// The gateway has carried out an [`ApprovalCommand::Decide`].
    Decided(ApprovalId),
    Ended {
        id: ApprovalId,
        has_expired: bool,
    },
    /// Answers [`ApprovalCommand::ReadBody`].
    Body {
        id: ApprovalId,
        offset: usize,
        part: Blob,
    },
}

/// From control. A gateway process that does not hold the request ignores the order.
#[derive(Debug, Serialize, Deserialize)]
pub enum ApprovalCommand {
    Decide { id: ApprovalId, decision: Decision },
    ReadBody { id: ApprovalId, offset: usize },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Decision {
    pub is_approved: bool,
    /// The name of the API key that decided.
    pub by: Name,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HeldRequest {
    pub id: ApprovalId,
    pub sandbox: SandboxId,
    pub created_at: Timestamp,
    pub expires_at: Timestamp,
    pub event: Event,
    pub scope: Scope,
    /// `None` for a connection that the gateway does not read.
    pub request: Option<ShownRequest>,
}

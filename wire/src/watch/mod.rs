//! The watch stream. Control sends each role [`Update`]s, and the role acknowledges each with a [`Report`] once it has
//! applied the update.
//!
//! Each role has its own type of change, so a secret cannot be sent to a role that has no use for it.

mod authority;
mod edge;
mod gateway;
mod host;
mod report;
mod standby;

use serde::{Deserialize, Serialize};

pub use self::authority::AuthorityPem;
pub use self::edge::{Certificate, EdgeChange, Route, may_serve_web};
pub use self::gateway::{Egress, GatewayChange};
pub use self::host::{Definition, HostChange};
pub use self::report::{
    Hello, Load, LogBatch, OutstandingItem, Position, Report, Resolution, SandboxLog, SandboxQuery,
};
pub use self::standby::{BackupKeyFile, MasterKey, StandbyChange};
use crate::cluster::MembershipUpdate;

/// From control to a role: a batch of changes, where `C` is that role's type of change.
#[derive(Debug, Serialize, Deserialize)]
pub struct Update<C> {
    /// Increases with each update, for the lifetime of one control process.
    pub revision: u64,
    /// True if this is the first update of a stream, and holds the complete state. Anything that it omits has been
    /// deleted, or is a cold sandbox.
    pub is_snapshot: bool,
    /// Since version 2. True if this is the first update of a stream, and the role has missed nothing since
    /// [`Hello::position`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_resumed: bool,
    /// Since version 2, in a cluster. Where the role stands after this update, if the update changes its lasting state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<Position>,
    pub changes: Vec<C>,
    /// Only in a cluster, where the first update always includes it.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "standing")]
    pub membership_update: Option<MembershipUpdate>,
}

impl<C> Update<C> {
    pub fn of(changes: Vec<C>) -> Self {
        Self {
            revision: 0,
            is_snapshot: false,
            is_resumed: false,
            position: None,
            changes,
            membership_update: None,
        }
    }

    /// Whether this update begins a stream, perhaps from a control that knows none of the role's earlier reports.
    pub fn is_first(&self) -> bool {
        self.is_snapshot || self.is_resumed
    }
}

/// From control to the tunnel. There are no such changes: the tunnel needs only [`Update::membership_update`].
#[derive(Debug, Serialize, Deserialize)]
pub enum TunnelChange {}

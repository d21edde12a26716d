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
    Hello, Load, LogBatch, OutstandingItem, Report, Resolution, SandboxLog, SandboxQuery,
};
pub use self::standby::{BackupKeyFile, MasterKey, StandbyChange};
use crate::cluster::MembershipUpdate;

/// From control to a role: a batch of changes, where `C` is that role's type of change.
#[derive(Debug, Serialize, Deserialize)]
pub struct Update<C> {
    /// Increases with each update, for the lifetime of one control process.
    pub revision: u64,
    /// True for the first update of a stream, which holds the complete state. Anything that it omits has been deleted,
    /// or is a cold sandbox.
    pub is_snapshot: bool,
    pub changes: Vec<C>,
    /// Only in a cluster, where every snapshot includes it.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "standing")]
    pub membership_update: Option<MembershipUpdate>,
}

/// From control to the tunnel. There are no such changes: the tunnel needs only [`Update::membership_update`].
#[derive(Debug, Serialize, Deserialize)]
pub enum TunnelChange {}

//! The state that all of the gateway's tasks share.

use porthole_cluster::HostClient;
use tokio::sync::Notify;

use super::directory::Directory;
use super::secret_rotation::Rotations;
use super::upstream::Dialer;
use crate::proxy::Workers;
use crate::proxy::plugins::PluginStore;

pub(super) struct Shared {
    pub(super) dialer: Dialer,
    pub(super) directory: Directory,
    pub(super) host: HostClient,
    pub(super) plugins: PluginStore,
    pub(super) rotations: Rotations,
    pub(super) workers: Workers,
    /// Notified when control asks for log entries and none are left. A draining gateway waits for this before
    /// it exits.
    pub(super) log_collected: Notify,
}

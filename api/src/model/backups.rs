//! Backups, and the recovery key.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

pub const RECOVERABLE_HEADER: &str = "porthole-recoverable";
pub const RECOVERY_KEY_HEADER: &str = "porthole-recovery-key";

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct BackupQuery {
    /// Leave the master key out of the backup. A restore then needs a copy of the master key.
    pub without_master_key: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RestoreQuery {
    /// Delete the sandboxes and snapshots that the backup lacks. Without this, the restore is refused if there are
    /// any.
    pub delete_newer: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Restored {
    pub sandboxes: u32,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RecoveryKey {
    /// A post-quantum age recipient, which begins with `age1pq1`.
    pub public_key: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RecoveryKeySet {
    /// Whether there was an earlier recovery key. Earlier backups still need the earlier key.
    pub replaced: bool,
}

//! The layout of the host's part of the state folder.

use std::path::PathBuf;

use porthole_config::{SandboxId, SnapshotId};
use porthole_runtime::StateDir;
use porthole_wire::Role;

pub(crate) struct Paths {
    pub(crate) state_root: PathBuf,
    pub(crate) sandboxes: PathBuf,
    /// Holds the folders of cold sandboxes.
    pub(crate) cold: PathBuf,
    /// Holds the bind mounts that keep the slots' network namespaces alive.
    pub(crate) slots: PathBuf,
    pub(crate) images: PathBuf,
    pub(crate) helper: PathBuf,
    pub(crate) hook_secret: PathBuf,
    pub(crate) interception_root: PathBuf,
    /// The roots that guests must trust, for hooks to read.
    pub(crate) bundle: PathBuf,
    pub(crate) snapshots: PathBuf,
    pub(crate) boot_snapshots: PathBuf,
}

impl Paths {
    pub(crate) fn new(state: &StateDir) -> Self {
        let folder = state.of(Role::Host);
        Self {
            state_root: state.root().into(),
            sandboxes: folder.join("sandboxes"),
            cold: folder.join("shelf"),
            slots: folder.join("slots"),
            images: folder.join("images"),
            helper: folder.join("guest-helper"),
            hook_secret: folder.join("hook-secret"),
            interception_root: folder.join("interception-root.pem"),
            bundle: folder.join("ca-bundle.pem"),
            snapshots: folder.join("snapshots"),
            boot_snapshots: folder.join("boot-snapshots"),
        }
    }

    pub(crate) fn sandbox(&self, id: &SandboxId) -> PathBuf {
        self.sandboxes.join(id.as_str())
    }

    pub(crate) fn snapshot(&self, id: &SnapshotId) -> PathBuf {
        self.snapshots.join(id.as_str())
    }
}

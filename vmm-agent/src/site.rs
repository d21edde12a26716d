//! What all sandboxes on this host share: folders, the helper, the trust bundle, and the other roles' ears.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use porthole_config::SandboxId;
use porthole_config::settings::UidBlock;
use porthole_wire::{Role, StateDir, write_atomically};
use tokio::sync::watch;

use crate::audience::Audience;
use crate::cgroup;

pub(crate) const HELPER: &[u8] = include_bytes!(env!("PORTHOLE_GUEST_HELPER"));

/// Where distributions keep their roots.
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

pub(crate) struct Site {
    pub(crate) state: StateDir,
    pub(crate) uids: UidBlock,
    pub(crate) cgroups: PathBuf,
    pub(crate) audience: Audience,
    bundle: watch::Sender<Option<Arc<str>>>,
}

impl Site {
    pub(crate) fn open(state: &StateDir, uids: UidBlock) -> Result<Self> {
        let cgroups = cgroup::hierarchy()?;
        let site = Self {
            state: state.clone(),
            uids,
            cgroups,
            audience: Audience::default(),
            bundle: watch::Sender::new(None),
        };
        fs::create_dir_all(site.sandboxes()).context("cannot make the folder of sandboxes")?;
        // Lets a stopped sandbox be woken before control is back.
        if let Ok(root) = fs::read_to_string(site.interception_root()) {
            site.extend_system_bundle(&root);
        }
        Ok(site)
    }

    pub(crate) fn sandboxes(&self) -> PathBuf {
        self.state.of(Role::Host).join("sandboxes")
    }

    pub(crate) fn folder_of(&self, sandbox: &SandboxId) -> PathBuf {
        self.sandboxes().join(sandbox.as_str())
    }

    pub(crate) fn helper(&self) -> PathBuf {
        self.state.of(Role::Host).join("guest-helper")
    }

    pub(crate) fn install_helper(&self) -> Result<()> {
        write_atomically(&self.helper(), HELPER)?;
        Ok(fs::set_permissions(self.helper(), Permissions::from_mode(0o755))?)
    }

    /// The system's roots and the gateway's own.
    pub(crate) fn bundle(&self) -> Result<Arc<str>> {
        self.bundle.borrow().clone().context("the host has not heard from control yet")
    }

    pub(crate) fn trust(&self, interception_root: &str) {
        self.extend_system_bundle(interception_root);
        if let Err(error) = write_atomically(&self.interception_root(), interception_root.as_bytes()) {
            tracing::warn!(%error, "cannot keep a copy of the interception root");
        }
    }

    fn interception_root(&self) -> PathBuf {
        self.state.of(Role::Host).join("interception-root.pem")
    }

    fn extend_system_bundle(&self, root: &str) {
        let system = SYSTEM_BUNDLES.iter().find_map(|path| fs::read_to_string(path).ok()).unwrap_or_default();
        self.bundle.send_replace(Some(format!("{}\n{root}", system.trim_end()).into()));
    }
}

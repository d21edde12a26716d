//! What all sandboxes on this host share: folders, the helper, the trust bundle, and the other roles' ears.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use porthole_cluster::Membership;
use porthole_config::settings::{Settings, UidBlock};
use porthole_config::{Name, SandboxId, Secret, SnapshotId};
use porthole_runtime::{StateDir, write_atomically};
use porthole_wire::Role;
use porthole_wire::helper::Trust;
use porthole_wire::host::Refusal;
use porthole_wire::migration::MigrationId;
use tokio::net::UnixStream;
use tokio::sync::watch;

use crate::archive::Archive;
use crate::audience::Audience;
use crate::cgroup;
use crate::drivers::SharedMemories;
use crate::memory::{Memory, Promises};
use crate::shelf::Shelf;
use crate::trust::Roots;

const DELETIONS_REMEMBERED: usize = 4096;
const DEFAULT_HOOK_TIMEOUT: Duration = Duration::from_secs(60);
/// Two in a row must end before whoever asked gives up on the host.
const MAX_HOOK_TIMEOUT: Duration = Duration::from_secs(400);

/// The guests' helper, a static program.
pub const HELPER: &[u8] = include_bytes!(env!("PORTHOLE_GUEST_HELPER"));

pub(crate) struct Site {
    pub(crate) state: StateDir,
    pub(crate) uids: UidBlock,
    pub(crate) cgroups: PathBuf,
    pub(crate) audience: Audience,
    pub(crate) memory: Memory,
    /// What saves and copies that are under way may yet write.
    pub(crate) disk: Promises,
    pub(crate) shared_memories: SharedMemories,
    pub(crate) hook_timeout: Duration,
    pub(crate) roots: Roots,
    pub(crate) shelf: Shelf,
    pub(crate) membership: Option<Arc<Membership>>,
    /// The connections on which sandboxes are about to arrive.
    pub(crate) dock: watch::Sender<HashMap<MigrationId, UnixStream>>,
    archive: Option<Archive>,
    bundle: watch::Sender<Option<Trust>>,
    /// The latest ids.
    deleted: Mutex<VecDeque<SandboxId>>,
}

impl Site {
    pub(crate) fn open(
        state: &StateDir,
        settings: &Settings,
        membership: Option<Arc<Membership>>,
    ) -> Result<Self> {
        let (cgroups, roots) = (cgroup::hierarchy()?, Roots::read(&settings.gateway.extra_roots)?);
        let site = Self {
            state: state.clone(),
            uids: settings.host.first_uid,
            archive: settings.archive.as_ref().map(|archive| Archive::open(archive, &roots)).transpose()?,
            dock: watch::Sender::default(),
            membership,
            roots,
            cgroups,
            shelf: Shelf::new(state.of(Role::Host).join("shelf"), settings.host.shelve_after),
            audience: Audience::default(),
            hook_timeout: settings
                .host
                .hook_timeout
                .map_or(DEFAULT_HOOK_TIMEOUT, |period| period.duration().unwrap_or(Duration::MAX))
                .min(MAX_HOOK_TIMEOUT),
            memory: Memory::new(settings.host.memory),
            disk: Promises::default(),
            shared_memories: SharedMemories::default(),
            bundle: watch::Sender::new(None),
            deleted: Mutex::default(),
        };
        fs::create_dir_all(site.sandboxes()).context("cannot make the folder of sandboxes")?;
        // Lets a stopped sandbox be woken before control is back.
        if let Ok(root) = fs::read_to_string(site.interception_root()) {
            site.extend_roots(&root);
        }
        Ok(site)
    }

    pub(crate) fn name(&self) -> Name {
        self.membership.as_ref().map_or_else(Name::first_machine, |membership| membership.name())
    }

    pub(crate) fn archive(&self) -> Result<&Archive, Refusal> {
        self.archive.as_ref().ok_or_else(|| {
            Refusal::Conflict(format!("the settings of the host `{}` have no [archive]", self.name()))
        })
    }

    /// Returns whether it is gone.
    pub(crate) async fn drop_from_archive(&self, sandbox: &SandboxId, migration_id: &MigrationId) -> bool {
        let dropped = async { self.archive()?.delete(sandbox, migration_id).await };
        dropped.await.inspect_err(|error| tracing::warn!("{error:#}")).is_ok()
    }

    pub(crate) async fn delivery(&self, migration_id: &MigrationId) -> UnixStream {
        let (mut dock, mut taken) = (self.dock.subscribe(), None);
        loop {
            let _ = dock.wait_for(|dock| dock.contains_key(migration_id)).await;
            self.dock.send_modify(|dock| taken = dock.remove(migration_id));
            if let Some(source) = taken {
                return source;
            }
        }
    }

    pub(crate) fn sandboxes(&self) -> PathBuf {
        self.state.of(Role::Host).join("sandboxes")
    }

    pub(crate) fn slots(&self) -> PathBuf {
        self.state.of(Role::Host).join("slots")
    }

    pub(crate) fn folder_of(&self, sandbox: &SandboxId) -> PathBuf {
        self.sandboxes().join(sandbox.as_str())
    }

    pub(crate) fn folder_of_snapshot(&self, snapshot: &SnapshotId) -> PathBuf {
        self.state.of(Role::Host).join("snapshots").join(snapshot.as_str())
    }

    pub(crate) fn note_deletion(&self, id: &SandboxId) {
        let mut deleted = self.deleted.lock().unwrap_or_else(PoisonError::into_inner);
        deleted.truncate(DELETIONS_REMEMBERED);
        deleted.push_front(id.clone());
    }

    /// A control that starts deletes the snapshots that its predecessor has asked for, which may still be to come.
    pub(crate) fn is_deleted(&self, snapshot: &SnapshotId) -> bool {
        self.deleted.lock().unwrap_or_else(PoisonError::into_inner).contains(snapshot)
    }

    pub(crate) fn helper(&self) -> PathBuf {
        self.state.of(Role::Host).join("guest-helper")
    }

    pub(crate) fn install_helper(&self) -> Result<()> {
        write_atomically(&self.helper(), HELPER)?;
        Ok(fs::set_permissions(self.helper(), Permissions::from_mode(0o755))?)
    }

    /// The system's roots, the operator's and the gateway's own.
    pub(crate) fn bundle(&self) -> Result<Trust> {
        self.bundle.borrow().clone().context("the host has not heard from control yet")
    }

    pub(crate) fn trust(&self, interception_root: &str) {
        self.extend_roots(interception_root);
        if let Err(error) = write_atomically(&self.interception_root(), interception_root.as_bytes()) {
            tracing::warn!(%error, "cannot keep a copy of the interception root");
        }
    }

    /// Kept in a file, so that hooks can be called before control is back.
    pub(crate) fn keep_hook_secret(&self, secret: &Secret) {
        if self.hook_secret().is_ok_and(|kept| kept.expose() == secret.expose()) {
            return;
        }
        if let Err(error) = write_atomically(&self.hook_secret_path(), secret.expose().as_bytes()) {
            tracing::warn!(%error, "cannot keep the hooks' secret");
        }
    }

    pub(crate) fn hook_secret(&self) -> Result<Secret> {
        fs::read_to_string(self.hook_secret_path())
            .map(Secret::new)
            .context("the host does not have the hooks' secret")
    }

    fn hook_secret_path(&self) -> PathBuf {
        self.state.of(Role::Host).join("hook-secret")
    }

    fn interception_root(&self) -> PathBuf {
        self.state.of(Role::Host).join("interception-root.pem")
    }

    fn extend_roots(&self, root: &str) {
        self.bundle.send_replace(Some(self.roots.with(root)));
    }
}

//! The state and settings that all sandboxes on this host share.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use porthole_cluster::Membership;
use porthole_config::settings::{Settings, UidBlock};
use porthole_config::{Name, SandboxId, Secret, SnapshotId};
use porthole_runtime::{StateDir, write_atomically};
use porthole_wire::helper::Trust;
use porthole_wire::host::Refusal;
use porthole_wire::migration::MigrationId;
use tokio::net::UnixStream;
use tokio::sync::watch;

use crate::archive::{Archive, object_name};
use crate::cold_store::ColdStore;
use crate::drivers::guest::HostResources;
use crate::error::{Context, Result};
use crate::notifier::Notifier;
use crate::paths::Paths;
use crate::snapshot_transfers::SnapshotTransfers;
use crate::trust::Roots;

const MAX_RECENT_DELETIONS: usize = 4096;
const DEFAULT_HOOK_TIMEOUT: Duration = Duration::from_secs(60);
/// A failed hook and the hook that undoes it must both end before the caller's own timeout.
const MAX_HOOK_TIMEOUT: Duration = Duration::from_secs(400);

pub(crate) struct HostState {
    pub(crate) resources: Arc<HostResources>,
    pub(crate) uids: UidBlock,
    /// The mount point of cgroup v2.
    pub(crate) cgroups: PathBuf,
    pub(crate) notifier: Notifier,
    pub(crate) hook_timeout: Duration,
    pub(crate) roots: Roots,
    pub(crate) cold_store: ColdStore,
    pub(crate) membership: Option<Arc<Membership>>,
    /// Connections from migration sources, until the destination sandbox's actor takes them.
    pub(crate) incoming: watch::Sender<HashMap<MigrationId, UnixStream>>,
    pub(crate) snapshot_transfers: SnapshotTransfers,
    archive: Option<Arc<Archive>>,
    bundle: watch::Sender<Option<Arc<Trust>>>,
    /// The ids of recently deleted sandboxes and snapshots, newest first.
    deleted: Mutex<VecDeque<SandboxId>>,
}

impl HostState {
    pub(crate) fn open(
        state: &StateDir,
        settings: &Settings,
        membership: Option<Arc<Membership>>,
        cgroups: PathBuf,
    ) -> anyhow::Result<Self> {
        let (paths, roots) = (Paths::new(state), Roots::read(&settings.gateway.extra_roots)?);
        let archive = settings.archive.as_ref().map(|archive| Archive::open(archive, &roots)).transpose()?;
        fs::create_dir_all(&paths.sandboxes).context("cannot make the folder of sandboxes")?;
        // The saved interception root lets a sandbox start before control has connected.
        let bundle =
            fs::read_to_string(&paths.interception_root).ok().map(|root| Arc::new(roots.with(&root)));
        let hook_timeout =
            settings.host.hook_timeout.map(|period| period.duration().unwrap_or(Duration::MAX));
        Ok(Self {
            cold_store: ColdStore::new(paths.cold.clone(), settings.host.shelve_after),
            resources: Arc::new(HostResources::new(paths, &settings.host)),
            uids: settings.host.first_uid,
            cgroups,
            notifier: Notifier::default(),
            hook_timeout: hook_timeout.unwrap_or(DEFAULT_HOOK_TIMEOUT).min(MAX_HOOK_TIMEOUT),
            roots,
            membership,
            incoming: watch::Sender::default(),
            snapshot_transfers: SnapshotTransfers::default(),
            archive: archive.map(Arc::new),
            bundle: watch::Sender::new(bundle),
            deleted: Mutex::default(),
        })
    }

    pub(crate) fn name(&self) -> Name {
        self.membership.as_ref().map_or_else(Name::first_machine, |membership| membership.name())
    }

    pub(crate) fn paths(&self) -> &Paths {
        &self.resources.paths
    }

    pub(crate) fn archive(&self) -> Result<&Arc<Archive>, Refusal> {
        self.archive.as_ref().ok_or_else(|| {
            Refusal::Conflict(format!("the settings of the host `{}` have no [archive]", self.name()))
        })
    }

    /// Returns whether the deletion succeeded, and logs a failure.
    pub(crate) async fn delete_from_archive(&self, sandbox: &SandboxId, migration_id: &MigrationId) -> bool {
        let deleted = async { self.archive()?.delete(&object_name(sandbox, migration_id)).await };
        deleted.await.inspect_err(|error| tracing::warn!("{error}")).is_ok()
    }

    pub(crate) fn record_deletion(&self, id: &SandboxId) {
        let mut deleted = self.deleted.lock();
        deleted.truncate(MAX_RECENT_DELETIONS);
        deleted.push_front(id.clone());
    }

    /// A snapshot can be deleted before it exists: a restarted control deletes those that it left unfinished.
    pub(crate) fn is_deleted(&self, snapshot: &SnapshotId) -> bool {
        self.deleted.lock().contains(snapshot)
    }

    /// The CA bundle for guests: the system's roots, the operator's, and the gateway's interception root.
    pub(crate) fn bundle(&self) -> Result<Arc<Trust>> {
        self.bundle.borrow().clone().context("the host has not heard from control yet")
    }

    pub(crate) fn set_interception_root(&self, root: &str) {
        let (trust, paths) = (self.roots.with(root), self.paths());
        let saved = write_atomically(&paths.interception_root, root.as_bytes())
            .and_then(|()| write_atomically(&paths.bundle, trust.bundle.as_bytes()));
        self.bundle.send_replace(Some(Arc::new(trust)));
        if let Err(error) = saved {
            tracing::warn!(%error, "cannot save the interception root");
        }
    }

    /// Saves the secret to a file, so that a restarted host can call hooks before control has connected.
    pub(crate) fn set_hook_secret(&self, secret: &Secret) {
        if let Err(error) = write_atomically(&self.paths().hook_secret, secret.expose().as_bytes()) {
            tracing::warn!(%error, "cannot save the hooks' secret");
        }
    }

    pub(crate) fn hook_secret(&self) -> Result<Secret> {
        let secret = fs::read_to_string(&self.paths().hook_secret);
        secret.map(Secret::new).context("the host does not have the hooks' secret")
    }
}

//! Rows that stay in memory between transactions. Control is the only writer, so it can keep the caches exact.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Mutex, RwLock};
use porthole_config::policy::{Openings, Policy};
use porthole_config::quota::Quota;
use porthole_config::{Digest, Name, SandboxId, ScopedName};
use porthole_wire::plugins::{Compiled, StoredSecret};

use super::master_key::MasterKey;
use super::rows::{KeyDigest, KnownKey, SandboxRow};

const MAX_SECRETS: usize = 256;

/// The current version comes first.
pub(crate) type PluginVersions = Vec<(Digest, Arc<Compiled>)>;

/// What the writer shares with the readers and the API. The writer updates it before a commit returns.
pub(crate) struct SharedCache {
    pub(super) master_key: Mutex<Arc<MasterKey>>,
    /// Every key that has not been revoked. `None` while that is unknown; the next commit then reads them.
    pub(super) api_keys: RwLock<Option<HashMap<KeyDigest, KnownKey>>>,
    /// Grows whenever a [`ReadCache`] may have become stale.
    pub(super) generation: AtomicU64,
}

/// What nearly every call reads, for one connection. Compiling a large policy is slow.
#[derive(Default)]
pub(super) struct ReadCache {
    pub(super) policies: HashMap<ScopedName, Arc<Policy>>,
    /// Keyed by a sandbox's policy, and by whether the sandbox is in quarantine.
    pub(super) openings: HashMap<(Option<ScopedName>, bool), Arc<Openings>>,
    pub(super) plugins: HashMap<ScopedName, PluginVersions>,
    /// The outer `None` means that the ceiling has not been read yet.
    pub(super) ceiling: Option<Option<ScopedName>>,
    /// Of every tenant that has one. `None` if they have not been read yet.
    pub(super) quotas: Option<HashMap<Name, Quota>>,
    /// Whether the cache may reflect a change that has not been committed.
    pub(super) has_uncommitted_changes: bool,
}

/// The sandboxes that are being created, and the secrets that they use. A creation reads these rows several times,
/// and in PostgreSQL the whole write queue would wait for each round trip.
#[derive(Default)]
pub(super) struct CreationCache {
    sandboxes: HashMap<SandboxId, SandboxRow>,
    secrets: HashMap<ScopedName, StoredSecret>,
}

impl SharedCache {
    pub(super) fn new(key: MasterKey) -> Arc<Self> {
        Arc::new(Self { master_key: Arc::new(key).into(), api_keys: RwLock::default(), generation: 0.into() })
    }

    pub(super) fn master_key(&self) -> Arc<MasterKey> {
        Arc::clone(&self.master_key.lock())
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
    }

    /// The outer `None` means that the keys are unknown. An expired key is not found.
    pub(crate) fn api_key(&self, digest: &KeyDigest) -> Option<Option<KnownKey>> {
        Some(self.api_keys.read().as_ref()?.get(digest).filter(|key| !key.row.has_expired()).cloned())
    }

    /// For when the store may have changed without the writer's knowledge.
    pub(crate) fn invalidate(&self) {
        *self.api_keys.write() = None;
        self.generation.fetch_add(1, Ordering::SeqCst);
    }
}

impl CreationCache {
    pub(super) fn insert_sandbox(&mut self, row: &SandboxRow) {
        self.sandboxes.insert(row.id.clone(), row.clone());
    }

    pub(super) fn sandbox(&self, id: &SandboxId) -> Option<SandboxRow> {
        self.sandboxes.get(id).cloned()
    }

    pub(super) fn sandbox_mut(&mut self, id: &SandboxId) -> Option<&mut SandboxRow> {
        self.sandboxes.get_mut(id)
    }

    pub(super) fn remove_sandbox(&mut self, id: &SandboxId) {
        self.sandboxes.remove(id);
        if self.sandboxes.is_empty() {
            self.secrets.clear();
        }
    }

    pub(super) fn secret(&self, name: &ScopedName) -> Option<StoredSecret> {
        self.secrets.get(name).cloned()
    }

    pub(super) fn insert_secret(&mut self, secret: &StoredSecret) {
        if !self.sandboxes.is_empty() && self.secrets.len() < MAX_SECRETS {
            self.secrets.insert(secret.name.clone(), secret.clone());
        }
    }
}

//! Rows that stay in memory between transactions. Control is the only writer, so it can keep the caches exact.

use std::collections::HashMap;
use std::sync::Arc;

use porthole_config::policy::{Openings, Policy};
use porthole_config::quota::Quota;
use porthole_config::{Name, SandboxId, ScopedName};
use porthole_wire::plugins::StoredSecret;

use super::rows::{ApiKeyRow, SandboxRow};

const MAX_SECRETS: usize = 256;

/// What nearly every call reads. Compiling a large policy is slow.
#[derive(Default)]
pub(super) struct ReadCache {
    pub(super) policies: HashMap<ScopedName, Arc<Policy>>,
    /// Keyed by a sandbox's policy, and by whether the sandbox is in quarantine.
    pub(super) openings: HashMap<(Option<ScopedName>, bool), Arc<Openings>>,
    /// The outer `None` means that the ceiling has not been read yet.
    pub(super) ceiling: Option<Option<ScopedName>>,
    /// The valid keys that callers have presented, by digest.
    pub(super) api_keys: HashMap<Vec<u8>, ApiKeyRow>,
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

impl CreationCache {
    pub(super) fn insert_sandbox(&mut self, row: &SandboxRow) {
        self.sandboxes.insert(row.id.clone(), row.clone());
    }

    pub(super) fn sandbox(&self, id: &SandboxId) -> Option<SandboxRow> {
        self.sandboxes.get(id).cloned()
    }

    pub(super) fn copy_status(&mut self, from: &SandboxRow) {
        if let Some(row) = self.sandboxes.get_mut(&from.id) {
            row.status.clone_from(&from.status);
            row.settled_state.clone_from(&from.settled_state);
            row.archive_record.clone_from(&from.archive_record);
        }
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

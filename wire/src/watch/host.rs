//! What control sends to the host on the watch stream.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use porthole_config::lifecycle::Sleep;
use porthole_config::policy::Openings;
use porthole_config::sandbox::Spec;
use porthole_config::{Name, SandboxId, Secret, SnapshotId};
use serde::{Deserialize, Serialize};

use crate::images::ImageId;
use crate::migration::{ArchiveKey, ArchiveRecord, Migration, MigrationId};

/// From control to the host.
#[derive(Debug, Serialize, Deserialize)]
pub enum HostChange {
    /// The gateway's root certificate in PEM, which guests must trust for TLS inspection to work.
    /// Since version 2, the PEM is followed by the `known_hosts` line of the gateway's SSH authority.
    InterceptionRoot(String),
    /// The key with which the host signs its calls to lifecycle hooks.
    HookSecret(#[serde(serialize_with = "Secret::serialize_exposed")] Secret),
    /// Adds or replaces a sandbox.
    Sandbox(Box<Definition>),
    /// The sandbox has become cold, and the host should drop it from memory.
    #[serde(rename = "Shelved")]
    Evicted(SandboxId),
    /// Completes the `Report::LoadSandbox` with this tag.
    #[serde(rename = "Recalled")]
    Loaded { tag: u64, has_failed: bool },
    /// The host must delete its files of this sandbox or snapshot, which has been deleted or has migrated away.
    SandboxDeleted(SandboxId),
    /// Like `SandboxDeleted`, and the host must also delete what this migration uploaded to the archive.
    ArchivedSandboxDeleted(SandboxId, MigrationId),
}

/// What the host needs to run one sandbox.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub id: SandboxId,
    pub name: Name,
    /// Since version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant: Option<Name>,
    /// Its environment variables include the placeholders.
    pub spec: Spec,
    /// Since version 2. Set if the spec names an OCI image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oci_image: Option<ImageId>,
    /// The host only passes these on to lifecycle hooks.
    pub labels: BTreeMap<String, String>,
    pub sleep: Sleep,
    pub created_at: Timestamp,
    /// The snapshot that the sandbox's first start restores.
    pub origin: Option<SnapshotId>,
    /// The address and port ranges that the slot's firewall redirects to the gateway.
    pub openings: Arc<Openings>,
    pub is_quarantined: bool,
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "transit")]
    pub migration: Option<Migration>,
    /// Set from when the sandbox is archived until it next runs.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "stowage")]
    pub archive_record: Option<ArchiveRecord>,
    /// The keys of the archive files that this host is to write or read.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub archive_keys: BTreeMap<MigrationId, ArchiveKey>,
}

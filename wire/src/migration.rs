//! Messages about migration: moving a sandbox to another host, or to the archive.
//!
//! A migration is a two-phase commit, so that a sandbox never runs on two hosts:
//!
//! 1. Control adds the migration to the sandbox's definition on both hosts.
//! 2. The source sends the sandbox, and the destination records on disk that it has all of it.
//! 3. The source writes a prepare record to disk, after which it will not run the sandbox until control has decided,
//!    and reports this to control.
//! 4. Control commits the new owner. Until then, control may abort the migration at any time.

use jiff::Timestamp;
use porthole_config::{Name, SandboxId, Secret};
use serde::{Deserialize, Serialize};

/// Identifies one migration. It has the format of a sandbox id, and control tells it only to the hosts involved.
pub type MigrationId = SandboxId;

/// A migration in progress, as control describes it to one of the hosts involved.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Migration {
    #[serde(rename = "ticket")]
    pub migration_id: MigrationId,
    #[serde(rename = "leg")]
    pub side: MigrationSide,
}

/// The receiving host's part in a migration.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum MigrationSide {
    /// It is the source, and sends the sandbox to the named host.
    ToHost(Name),
    /// It is the source, and uploads the sandbox to the archive.
    ToArchive,
    /// It is the destination.
    #[serde(rename = "Arrival")]
    Destination,
}

/// From control to a host that is to restore a sandbox from the archive.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArchiveRecord {
    /// The migration that uploaded the sandbox.
    #[serde(rename = "ticket")]
    pub migration_id: MigrationId,
    pub last_use: Timestamp,
    pub wakes: u64,
    /// False for an archive that release 0.1.0 wrote.
    #[serde(default)]
    pub is_encrypted: bool,
}

/// The key that encrypts and authenticates one file in the archive.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ArchiveKey(#[serde(serialize_with = "Secret::serialize_exposed")] pub Secret);

impl PartialEq for ArchiveKey {
    fn eq(&self, other: &Self) -> bool {
        self.0.expose() == other.0.expose()
    }
}

/// The gateway's files about one sandbox, as text. They move with the sandbox in a migration.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GatewayState {
    #[serde(rename = "stand_ins")]
    pub synthetic_addresses: String,
    pub budgets: String,
}

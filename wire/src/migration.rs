//! How a sandbox passes from one host to another, or to the archive.
//!
//! Control names a transit in the sandbox's definition. The source sends the sandbox, and the destination
//! pledges that it has all of it. The source then pledges, on its disk, not to run it until control has
//! decided. Control gives the sandbox away only on that pledge, and may call the transit off at any time before.

use jiff::Timestamp;
use porthole_config::{Name, SandboxId, Secret};
use serde::{Deserialize, Serialize};

/// Names one transit. It has the form of an id, and only the two hosts are told it.
pub type MigrationId = SandboxId;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Migration {
    #[serde(rename = "ticket")]
    pub migration_id: MigrationId,
    #[serde(rename = "leg")]
    pub side: MigrationSide,
}

/// A host's part in a transit.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum MigrationSide {
    ToHost(Name),
    ToArchive,
    Arrival,
}

/// What is known of a sandbox whose files are in the archive.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArchiveRecord {
    /// Of the transit that put them there.
    #[serde(rename = "ticket")]
    pub migration_id: MigrationId,
    pub last_use: Timestamp,
    pub wakes: u64,
    /// False for what a host of version 0.1.0 has written.
    #[serde(default)]
    pub is_encrypted: bool,
}

/// Encrypts and authenticates one file in the archive.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ArchiveKey(#[serde(serialize_with = "Secret::serialize_exposed")] pub Secret);

impl PartialEq for ArchiveKey {
    fn eq(&self, other: &Self) -> bool {
        self.0.expose() == other.0.expose()
    }
}

/// What a gateway keeps of a sandbox, as the text of its files.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GatewayState {
    #[serde(rename = "stand_ins")]
    pub synthetic_addresses: String,
    pub budgets: String,
}

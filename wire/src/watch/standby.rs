//! What the leader sends to other controls on the watch stream.

use std::collections::BTreeSet;

use porthole_config::Secret;
use serde::{Deserialize, Serialize};

use super::authority::AuthorityPem;

/// From the leader to a standby or draining control: the keys that a standby needs to take over, and the API keys that
/// are still valid, so that calls with a revoked key can be ended.
#[derive(Debug, Serialize, Deserialize)]
pub enum StandbyChange {
    Keys {
        master: MasterKey,
        /// The operator's initial API key.
        #[serde(serialize_with = "Secret::serialize_exposed")]
        api: Secret,
        /// The CA that issues the API's certificate.
        authority: AuthorityPem,
        #[serde(default)]
        backup: Option<BackupKeyFile>,
    },
    /// The leader is about to re-encrypt the store with this master key.
    NextMasterKey(MasterKey),
    /// Since version 2. The fingerprints of all API keys that have not been revoked.
    ValidApiKeys(BTreeSet<String>),
}

/// The contents of the file of keys that encrypt backups, one key on each line.
#[derive(Debug, Serialize, Deserialize)]
pub struct BackupKeyFile(#[serde(serialize_with = "Secret::serialize_exposed")] pub Secret);

/// The key that encrypts the secrets in the store.
#[derive(Serialize, Deserialize, derive_more::Debug)]
#[debug("MasterKey")]
pub struct MasterKey(pub Vec<u8>);

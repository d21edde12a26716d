//! The SSH gateway's own key, and the keys that may log in to sandboxes.

use std::collections::{BTreeSet, HashMap};

use porthole_api::model::SshKey;
use porthole_config::{SandboxId, Secret};
use porthole_runtime::authority::Authority;
use ssh_key::private::Ed25519Keypair;
use ssh_key::{LineEnding, PrivateKey};

use super::Tx;
use super::columns::ordinal;
use crate::error::{Error, Result};
use crate::random;

impl Tx<'_> {
    pub(crate) fn ssh_keys(&self, sandbox: &SandboxId) -> Result<Vec<SshKey>> {
        self.rows("SELECT * FROM ssh_keys WHERE sandbox = ? ORDER BY ordinal", [sandbox.as_str()], |row| {
            Ok(SshKey { fingerprint: row.get("fingerprint")?, key: row.get("key")? })
        })
    }

    pub(crate) fn ssh_fingerprints(
        &self,
        sandboxes: &[SandboxId],
    ) -> Result<HashMap<SandboxId, BTreeSet<String>>> {
        self.texts_by_sandbox("SELECT sandbox, fingerprint AS text FROM ssh_keys WHERE sandbox", sandboxes)
    }

    pub(crate) fn add_ssh_key(
        &self,
        sandbox: &SandboxId,
        SshKey { fingerprint, key }: &SshKey,
    ) -> Result<()> {
        let sql = "INSERT INTO ssh_keys (sandbox, fingerprint, key, ordinal) VALUES (?, ?, ?, ?)
                   ON CONFLICT (sandbox, fingerprint) DO UPDATE SET key = excluded.key";
        self.write(sql, (sandbox.as_str(), fingerprint, key, ordinal())).map(drop)
    }

    pub(crate) fn remove_ssh_key(&self, sandbox: &SandboxId, fingerprint: &str) -> Result<()> {
        let existed = self.write(
            "DELETE FROM ssh_keys WHERE sandbox = ? AND fingerprint = ?",
            [sandbox.as_str(), fingerprint],
        )?;
        existed
            .then_some(())
            .ok_or_else(|| Error::NotFound("the sandbox has no key with that fingerprint".into()))
    }
}

/// Both parts are in OpenSSH's formats.
pub(super) fn generate_host_key() -> ssh_key::Result<Authority> {
    let key = PrivateKey::from(Ed25519Keypair::from_seed(&random::bytes()));
    Ok(Authority {
        certificate: key.public_key().to_openssh()?,
        key: Secret::new(key.to_openssh(LineEnding::LF)?.to_string()),
    })
}

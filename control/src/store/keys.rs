//! Certificate authorities and the keys that sign tokens.

use age::pq::Recipient;
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use porthole_config::{SandboxId, Secret};
use porthole_runtime::authority;
use porthole_runtime::authority::Authority;
use porthole_runtime::token::Signer;
use porthole_wire::migration::{ArchiveKey, MigrationId};

use super::Tx;
use super::columns::ordinal;
use crate::error::Result;
use crate::random;

/// There are several authorities, so that the one that people trust in their browsers never signs for
/// other people's hosts, nor for a role.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Previews,
    Api,
    Interception,
    Cluster,
    /// No authorities, but kept like them: the SSH gateway's key, the secret that signs calls of hooks, the secret
    /// from which the archive's keys are derived, and the public half of the recovery key.
    Ssh,
    Hooks,
    Archive,
    Recovery,
}

impl Purpose {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Previews => "previews",
            Self::Api => "api",
            Self::Interception => "interception",
            Self::Cluster => "cluster",
            Self::Ssh => "ssh",
            Self::Hooks => "hooks",
            Self::Archive => "archive",
            Self::Recovery => "recovery",
        }
    }

    /// What its key is sealed to.
    pub(super) fn place(self) -> String {
        format!("authorities/{}", self.name())
    }

    fn generate(self) -> anyhow::Result<Authority> {
        let secret = || BASE64_STANDARD.encode(random::bytes::<32>());
        Ok(match self {
            Self::Previews | Self::Api => Authority::generate_constrained()?,
            // The random part tells the roots of two installations apart in one trust store.
            Self::Interception | Self::Cluster => {
                Authority::generate(&format!("Porthole {} {}", self.name(), random::text::<6>()))?
            }
            Self::Ssh => super::ssh::generate_host_key()?,
            Self::Hooks => without_certificate(format!("whsec_{}", secret())),
            Self::Archive => without_certificate(secret()),
            Self::Recovery => anyhow::bail!("only the operator makes a recovery key"),
        })
    }
}

pub(super) const PUT_AUTHORITY: &str =
    "INSERT INTO authorities (purpose, certificate, sealed_key) VALUES (?1, ?2, ?3)
     ON CONFLICT (purpose) DO UPDATE SET certificate = ?2, sealed_key = ?3";

impl Tx<'_> {
    /// Makes it when it is first asked for.
    pub(crate) fn authority(&self, purpose: Purpose) -> Result<Authority> {
        self.stored_authority(purpose)?.map_or_else(|| self.replace_authority(purpose), Ok)
    }

    pub(crate) fn replace_authority(&self, purpose: Purpose) -> Result<Authority> {
        let authority = purpose.generate()?;
        self.put_authority(purpose, &authority).map(|()| authority)
    }

    /// Keeps the stored root for as long as it is equivalent, so that its fingerprint stays the same.
    pub(crate) fn reissue_root(
        &self,
        purpose: Purpose,
        reissue: impl FnOnce(&Authority) -> Result<Authority, authority::Error>,
    ) -> Result<Authority> {
        let stored = self.authority(purpose)?;
        match reissue(&stored).map_err(anyhow::Error::new)? {
            wanted if wanted.is_equivalent_to(&stored.certificate) => Ok(stored),
            wanted => self.put_authority(purpose, &wanted).map(|()| wanted),
        }
    }

    /// Each archiving has its own key, so a host that has once had a sandbox cannot read its later files.
    pub(crate) fn archive_key(&self, id: &SandboxId, migration_id: &MigrationId) -> Result<ArchiveKey> {
        let secret =
            hmac::Key::new(hmac::HMAC_SHA256, self.authority(Purpose::Archive)?.key.expose().as_bytes());
        let key = hmac::sign(&secret, format!("{id}/{migration_id}").as_bytes());
        Ok(ArchiveKey(Secret::new(BASE64_STANDARD.encode(key))))
    }

    pub(crate) fn recovery_key(&self) -> Result<Option<Recipient>> {
        let stored = self.stored_authority(Purpose::Recovery)?;
        Ok(stored.map(|stored| stored.key.expose().parse()).transpose().map_err(anyhow::Error::msg)?)
    }

    /// It is public, but sealed all the same: whoever could replace it in the database could read the next backup.
    pub(crate) fn put_recovery_key(&self, key: &Recipient) -> Result<()> {
        self.put_authority(Purpose::Recovery, &without_certificate(key.to_string()))
    }

    pub(super) fn stored_authority(&self, purpose: Purpose) -> Result<Option<Authority>> {
        self.row("SELECT * FROM authorities WHERE purpose = ?", [purpose.name()], |row| {
            Ok(Authority {
                certificate: row.get("certificate")?,
                key: self.key.open(&purpose.place(), row.get("sealed_key")?)?,
            })
        })
    }

    fn put_authority(&self, purpose: Purpose, Authority { certificate, key }: &Authority) -> Result<()> {
        self.write(PUT_AUTHORITY, (purpose.name(), certificate, self.key.seal(&purpose.place(), key)?))
            .map(drop)
    }

    pub(crate) fn has_founded_cluster(&self) -> Result<bool> {
        Ok(self.row("SELECT 1 FROM authorities WHERE purpose = 'cluster'", (), |_| Ok(()))?.is_some())
    }

    /// Adds a key that verifies but does not sign yet, and returns its id.
    pub(crate) fn add_signing_key(&self) -> Result<String> {
        let key = Signer::generate().map_err(anyhow::Error::new)?;
        let id = Signer::new(&key).map_err(anyhow::Error::new)?.public_key().id.clone();
        let sealed = self.key.seal(&format!("signing-keys/{id}"), &key)?;
        self.write(
            "INSERT INTO signing_keys (id, sealed_key, stage, ordinal) VALUES (?, ?, 'next', ?)",
            (&id, sealed, ordinal()),
        )?;
        Ok(id)
    }

    /// Signs with this key from now on, and drops the former ones that no live token needs.
    pub(crate) fn sign_with(&self, id: &str) -> Result<()> {
        self.write("UPDATE signing_keys SET stage = 'former' WHERE stage = 'current'", ())?;
        self.write("UPDATE signing_keys SET stage = 'current' WHERE id = ?", [id])?;
        self.forget_expired_tokens()?;
        self.write(
            "DELETE FROM signing_keys WHERE stage = 'former' AND id NOT IN (SELECT signing_key FROM tokens)",
            (),
        )
        .map(drop)
    }

    /// Each with whether it is the one that signs.
    pub(crate) fn signing_keys(&self) -> Result<Vec<(Signer, bool)>> {
        self.rows("SELECT *, stage = 'current' AS current FROM signing_keys ORDER BY ordinal", (), |row| {
            let key = self
                .key
                .open(&format!("signing-keys/{}", row.get::<String>("id")?), row.get("sealed_key")?)?;
            Ok((Signer::new(&key).map_err(anyhow::Error::new)?, row.get("current")?))
        })
    }
}

fn without_certificate(key: String) -> Authority {
    Authority { certificate: String::new(), key: Secret::new(key) }
}

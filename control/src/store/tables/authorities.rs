//! Certificate authorities, other long-lived keys, and the keys that sign preview tokens.

use age::pq::Recipient;
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use derive_more::Display;
use porthole_config::{SandboxId, Secret};
use porthole_runtime::authority::{self, Authority};
use porthole_runtime::token::Signer;
use porthole_wire::migration::{ArchiveKey, MigrationId};
use ssh_key::private::Ed25519Keypair;
use ssh_key::{LineEnding, PrivateKey};

use crate::error::Result;
use crate::random;
use crate::store::sql::row::ordinal;
use crate::store::transaction::Tx;

/// What a row of `authorities` is for. The certificate authorities are separate, so that the root which people trust
/// in their browsers never signs for an intercepted host or for a role. The last five purposes are plain keys.
///
/// The store holds the displayed name.
#[derive(Clone, Copy, Display)]
#[display(rename_all = "lowercase")]
pub(crate) enum Purpose {
    Previews,
    Api,
    Interception,
    Cluster,
    /// The host key of the edge's SSH server.
    Ssh,
    /// The secret that signs calls of hooks.
    Hooks,
    /// The secret from which the keys of archived sandboxes are derived.
    Archive,
    /// The secret that signs the access tokens of E2B's guest API.
    E2b,
    /// The operator's public key, to which backups are also encrypted.
    Recovery,
}

impl Purpose {
    /// The associated data with which the key is encrypted.
    pub(crate) fn context(self) -> String {
        format!("authorities/{self}")
    }

    fn generate(self) -> anyhow::Result<Authority> {
        let secret = || BASE64_STANDARD.encode(random::bytes::<32>());
        Ok(match self {
            Self::Previews | Self::Api => Authority::generate_constrained()?,
            // The random suffix distinguishes the roots of two installations in one trust store.
            Self::Interception | Self::Cluster => {
                Authority::generate(&format!("Porthole {self} {}", random::text::<6>()))?
            }
            Self::Ssh => generate_host_key()?,
            Self::Hooks => without_certificate(format!("whsec_{}", secret())),
            Self::Archive | Self::E2b => without_certificate(secret()),
            Self::Recovery => anyhow::bail!("only the operator makes a recovery key"),
        })
    }
}

pub(crate) const PUT_AUTHORITY: &str =
    "INSERT INTO authorities (purpose, certificate, sealed_key) VALUES (?1, ?2, ?3)
     ON CONFLICT (purpose) DO UPDATE SET certificate = ?2, sealed_key = ?3";

impl Tx<'_> {
    /// Generates the authority on first use.
    pub(crate) fn authority(&self, purpose: Purpose) -> Result<Authority> {
        self.stored_authority(purpose)?.map_or_else(|| self.replace_authority(purpose), Ok)
    }

    pub(crate) fn replace_authority(&self, purpose: Purpose) -> Result<Authority> {
        let authority = purpose.generate()?;
        self.put_authority(purpose, &authority).map(|()| authority)
    }

    /// Stores the root that `reissue` makes, unless the stored root is equivalent. The fingerprint then stays the
    /// same.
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

    /// Derives the key of one archive. Each archive has its own key, so a sandbox's former host cannot read later
    /// archives.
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

    /// The key is public, but is encrypted to authenticate it: whoever could replace it could read the next backup.
    pub(crate) fn put_recovery_key(&self, key: &Recipient) -> Result<()> {
        self.put_authority(Purpose::Recovery, &without_certificate(key.to_string()))
    }

    pub(crate) fn stored_authority(&self, purpose: Purpose) -> Result<Option<Authority>> {
        self.row("SELECT * FROM authorities WHERE purpose = ?", [purpose.to_string()], |row| {
            let key = self.key.decrypt(&purpose.context(), row.get("sealed_key")?)?;
            Ok(Authority { certificate: row.get("certificate")?, key })
        })
    }

    fn put_authority(&self, purpose: Purpose, Authority { certificate, key }: &Authority) -> Result<()> {
        self.write(
            PUT_AUTHORITY,
            (purpose.to_string(), certificate, self.key.encrypt(&purpose.context(), key)?),
        )
    }

    pub(crate) fn has_founded_cluster(&self) -> Result<bool> {
        self.exists("SELECT 1 FROM authorities WHERE purpose = 'cluster'", ())
    }

    /// Adds a key that verifies but does not sign yet, and returns its id.
    pub(crate) fn add_signing_key(&self) -> Result<String> {
        let key = Signer::generate().map_err(anyhow::Error::new)?;
        let id = Signer::new(&key).map_err(anyhow::Error::new)?.public_key().id.clone();
        let encrypted = self.key.encrypt(&format!("signing-keys/{id}"), &key)?;
        let sql = "INSERT INTO signing_keys (id, sealed_key, stage, ordinal) VALUES (?, ?, 'next', ?)";
        self.write(sql, (&id, encrypted, ordinal()))?;
        Ok(id)
    }

    /// Makes this key the signing key, and deletes the former keys that no unexpired token needs.
    pub(crate) fn sign_with(&self, id: &str) -> Result<()> {
        self.write("UPDATE signing_keys SET stage = 'former' WHERE stage = 'current'", ())?;
        self.write("UPDATE signing_keys SET stage = 'current' WHERE id = ?", [id])?;
        self.delete_expired_tokens()?;
        let sql =
            "DELETE FROM signing_keys WHERE stage = 'former' AND id NOT IN (SELECT signing_key FROM tokens)";
        self.write(sql, ())
    }

    /// Every key that verifies tokens, and whether the key signs new tokens.
    pub(crate) fn signing_keys(&self) -> Result<Vec<(Signer, bool)>> {
        self.rows("SELECT *, stage = 'current' AS current FROM signing_keys ORDER BY ordinal", (), |row| {
            let id: String = row.get("id")?;
            let key = self.key.decrypt(&format!("signing-keys/{id}"), row.get("sealed_key")?)?;
            Ok((Signer::new(&key).map_err(anyhow::Error::new)?, row.get("current")?))
        })
    }
}

fn without_certificate(key: String) -> Authority {
    Authority { certificate: String::new(), key: Secret::new(key) }
}

/// Generates the host key of the edge's SSH server, in OpenSSH's formats.
fn generate_host_key() -> ssh_key::Result<Authority> {
    let key = PrivateKey::from(Ed25519Keypair::from_seed(&random::bytes()));
    let private = Secret::new(key.to_openssh(LineEnding::LF)?.to_string());
    Ok(Authority { certificate: key.public_key().to_openssh()?, key: private })
}

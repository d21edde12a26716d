//! Certificate authorities and the keys that sign tokens.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use porthole_config::Secret;
use porthole_wire::authority::Authority;
use porthole_wire::token::Signer;

use super::Tx;
use super::columns::ordinal;
use crate::error::Result;
use crate::random;

/// There are several authorities, so that the one that people trust in their browsers never signs for
/// other people's hosts, nor for a role.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Previews,
    Interception,
    Cluster,
    /// No authorities, but kept like them: the SSH gateway's key, and the secret that signs calls of hooks.
    Ssh,
    Hooks,
}

impl Tx<'_> {
    /// Makes it when it is first asked for.
    pub(crate) fn authority(&self, purpose: Purpose) -> Result<Authority> {
        let (kind, purpose) = (
            purpose,
            match purpose {
                Purpose::Previews => "previews",
                Purpose::Interception => "interception",
                Purpose::Cluster => "cluster",
                Purpose::Ssh => "ssh",
                Purpose::Hooks => "hooks",
            },
        );
        let place = format!("authorities/{purpose}");
        let stored = self.row("SELECT * FROM authorities WHERE purpose = ?", [purpose], |row| {
            Ok(Authority {
                certificate: row.get("certificate")?,
                key: self.key.open(&place, row.get("sealed_key")?)?,
            })
        })?;
        if let Some(authority) = stored {
            return Ok(authority);
        }
        let authority = match kind {
            Purpose::Hooks => Authority {
                certificate: String::new(),
                key: Secret::new(format!("whsec_{}", BASE64_STANDARD.encode(random::bytes::<32>()))),
            },
            Purpose::Ssh => super::ssh::generate_host_key().map_err(anyhow::Error::new)?,
            // The random part tells the roots of two installations apart in one trust store.
            _ => Authority::generate(&format!("Porthole {purpose} {}", random::text::<6>()))
                .map_err(anyhow::Error::new)?,
        };
        let row = (purpose, &authority.certificate, self.key.seal(&place, &authority.key)?);
        self.write("INSERT INTO authorities (purpose, certificate, sealed_key) VALUES (?, ?, ?)", row)?;
        Ok(authority)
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

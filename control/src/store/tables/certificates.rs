//! ACME accounts and certificates.

use porthole_config::Secret;
use porthole_wire::watch::Certificate;

use crate::error::Result;
use crate::store::transaction::Tx;

impl Tx<'_> {
    pub(crate) fn acme_account(&self, directory: &str) -> Result<Option<Secret>> {
        self.row("SELECT sealed_credentials FROM acme_accounts WHERE directory = ?", [directory], |row| {
            Ok(self.key.decrypt(&format!("acme-accounts/{directory}"), row.get("sealed_credentials")?)?)
        })
    }

    pub(crate) fn put_acme_account(&self, directory: &str, credentials: &Secret) -> Result<()> {
        let encrypted = self.key.encrypt(&format!("acme-accounts/{directory}"), credentials)?;
        let sql = "INSERT INTO acme_accounts (directory, sealed_credentials) VALUES (?1, ?2)
             ON CONFLICT (directory) DO UPDATE SET sealed_credentials = ?2";
        self.write(sql, (directory, encrypted))
    }

    /// Every certificate, with the URL of the ACME directory that issued it.
    pub(crate) fn certificates(&self) -> Result<Vec<(Certificate, String)>> {
        self.rows("SELECT * FROM certificates", (), |row| {
            let name: String = row.get("name")?;
            let key = self.key.decrypt(&format!("certificates/{name}"), row.get("sealed_key")?)?;
            Ok((Certificate { name, chain: row.get("chain")?, key }, row.get("directory")?))
        })
    }

    pub(crate) fn put_certificate(&self, certificate: &Certificate, directory: &str) -> Result<()> {
        let Certificate { name, chain, key } = certificate;
        let row = (name, directory, chain, self.key.encrypt(&format!("certificates/{name}"), key)?);
        let sql = "INSERT INTO certificates (name, directory, chain, sealed_key) VALUES (?1, ?2, ?3, ?4)
             ON CONFLICT (name) DO UPDATE SET directory = ?2, chain = ?3, sealed_key = ?4";
        self.write(sql, row)
    }

    pub(crate) fn delete_certificate(&self, name: &str) -> Result<()> {
        self.write("DELETE FROM certificates WHERE name = ?", [name])
    }

    /// The custom domains of all sandboxes.
    pub(crate) fn domains(&self) -> Result<Vec<String>> {
        self.rows("SELECT name FROM domains ORDER BY name", (), |row| row.get("name"))
    }
}

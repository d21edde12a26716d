//! Writes an NSS certificate database. It is the only trust store that every build of Chromium reads,
//! including Playwright's headless shell and Electron, and few images have `certutil` to add a root to it.

use anyhow::Result;
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rusqlite::{Connection, params};
use x509_parser::certificate::X509Certificate;

/// Each column is a PKCS #11 attribute, named `a` plus its number in hexadecimal. NSS adds missing columns.
const SCHEMA: &str = "
    PRAGMA page_size = 1024;
    PRAGMA synchronous = OFF;
    CREATE TABLE nssPublic (id PRIMARY KEY, a0, a1, a2, a3, a11, a80, a81, a82, a101, ace536358, ace5363b4)";
/// The certificate object. Its attributes: class, token, private, label, value, type, issuer, serial,
/// subject.
const CERTIFICATE: &str = "
    INSERT INTO nssPublic (id, a0, a1, a2, a3, a11, a80, a81, a82, a101)
    VALUES (1, x'00000001', x'01', x'00', CAST('Porthole' AS BLOB), ?1, x'00000000', ?2, ?3, ?2)";
/// The trust object. Its attributes: class, token, private, issuer, serial, trust for server auth, SHA-1.
const TRUST: &str = "
    INSERT INTO nssPublic (id, a0, a1, a2, a81, a82, ace536358, ace5363b4)
    VALUES (2, x'ce534353', x'01', x'00', ?1, ?2, x'ce534352', ?3)";

/// Builds a `cert9.db`, NSS's certificate database, that trusts one self-signed root. The trust object is left
/// unsigned, because NSS signs it when it creates its key database, `key4.db`.
pub(super) fn database(der: &[u8], root: &X509Certificate<'_>) -> Result<Vec<u8>> {
    const INTEGER: u8 = 2;
    let serial = [&[INTEGER, root.raw_serial().len().try_into()?], root.raw_serial()].concat();
    let (name, file) = (root.subject().as_raw(), tempfile::NamedTempFile::new()?);
    let database = Connection::open(file.path())?;
    database.execute_batch(SCHEMA)?;
    database.execute(CERTIFICATE, params![der, name, serial])?;
    database.execute(TRUST, params![name, serial, digest(&SHA1_FOR_LEGACY_USE_ONLY, der).as_ref()])?;
    Ok(std::fs::read(file)?)
}

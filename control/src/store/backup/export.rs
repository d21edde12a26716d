//! Makes a backup.

use std::fs::File;
use std::path::Path;

use rusqlite::{Connection, OpenFlags};
use tempfile::NamedTempFile;

use super::encryption::Protection;
use crate::error::Result;
use crate::store::files::{DATABASE, TEMPORARY_PREFIX};
use crate::store::schema::MIGRATIONS;
use crate::store::sql::{ConnectionKind, Database, PostgresConfig, open_sqlite_file};
use crate::store::transfer::copy_all_rows;

/// A temporary file for a backup that is being made or restored.
pub(crate) fn temporary_file(folder: &Path) -> Result<NamedTempFile> {
    Ok(tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempfile_in(folder)?)
}

/// Copies and encrypts the store. Uses a separate connection, so that it does not block the write queue.
pub(crate) fn export(
    folder: &Path,
    postgres: Option<&PostgresConfig>,
    master_key: Option<&[u8]>,
    protection: &Protection,
) -> Result<File> {
    let (plain, encrypted) = (temporary_file(folder)?, temporary_file(folder)?.into_file());
    if let Some(postgres) = postgres {
        let file = Database::Sqlite(open_sqlite_file(plain.path(), &MIGRATIONS)?);
        copy_all_rows(&Database::postgres(postgres, ConnectionKind::Snapshot)?, &file)?;
        file.run("PRAGMA journal_mode = DELETE")?;
    } else {
        Connection::open_with_flags(folder.join(DATABASE), OpenFlags::SQLITE_OPEN_READ_ONLY)?
            .execute("VACUUM INTO ?", [plain.path().to_string_lossy()])?;
    }
    Connection::open(plain.path())?.execute("CREATE TABLE backup AS SELECT ? AS master_key", [master_key])?;
    protection.encrypt(plain.as_file(), &encrypted).map(|()| encrypted)
}

//! Restores a backup, while control is running or offline.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use age::pq::Identity;
use jiff::Timestamp;
use rusqlite::Connection;
use tempfile::TempPath;

use super::encryption;
use super::export::temporary_file;
use crate::error::{Error, Result};
use crate::store::files::{DATABASE, MASTER_KEY, RESTORED_DATABASE};
use crate::store::master_key::MasterKey;
use crate::store::schema::MIGRATIONS;
use crate::store::sql::{Database, SchemaTooNew, open_sqlite_file};
use crate::store::tables::authorities::{PUT_AUTHORITY, Purpose};
use crate::store::unfinished_restore::master_key_in;
use crate::store::writer::Store;

const MAX_NAMES_IN_ERROR: u32 = 10;

/// Decrypts a backup into a temporary file in `folder`, with one of `keys` or with the master key.
pub(crate) fn decrypt(folder: &Path, backup: impl Read, keys: &[Identity]) -> Result<TempPath> {
    let plain = temporary_file(folder)?;
    let master_key = fs::read(folder.join(MASTER_KEY)).unwrap_or_default();
    encryption::decrypt(keys, &master_key, backup, plain.as_file()).map(|()| plain.into_temp_path())
}

impl Store {
    pub(crate) fn master_key(&self) -> Result<Vec<u8>> {
        Ok(fs::read(&self.key_path)?)
    }

    /// Replaces the store with a decrypted backup, atomically.
    pub(crate) fn restore(&mut self, backup: TempPath, delete_newer: bool) -> Result<()> {
        if matches!(self.database, Database::Postgres(_)) {
            return Err(Error::Conflict(
                "a store in PostgreSQL is restored with Porthole stopped: `porthole restore`, then `porthole move-store` to an empty database".into(),
            ));
        }
        let folder = self.key_path.with_file_name("");
        let (connection, key) = self.open_backup(&backup)?;
        connection.execute("ATTACH ? AS live", [folder.join(DATABASE).to_string_lossy()])?;
        refuse_if_tenant_replaced(&connection)?;
        if !delete_newer {
            refuse_if_newer(&connection)?;
        }
        // The SSH host key is never rotated, so it identifies the installation.
        let (internal_key, own_identity) =
            (self.master_key()?, self.transact(|tx| tx.authority(Purpose::Ssh))?.certificate);
        let sql = "SELECT 1 FROM main.authorities WHERE certificate = ?";
        let is_ours = connection.prepare(sql)?.exists([own_identity])?;
        self.keep_present_keys(&connection, &MasterKey::from_bytes(&key)?, is_ours)?;
        connection.execute("UPDATE backup SET master_key = ?", [&key])?;
        connection.execute_batch(include_str!("restore.sql"))?;
        connection.execute_batch("DETACH live; PRAGMA journal_mode = DELETE")?;
        drop(connection);

        backup.persist(folder.join(RESTORED_DATABASE)).map_err(|failure| failure.error)?;
        // Closes the old database. Every query fails until the restored database is open.
        self.database = Database::Sqlite(Connection::open_in_memory()?);
        self.reopen().unwrap_or_else(|error| {
            tracing::error!("{error:#}; the next start finishes the restore");
            std::process::exit(1)
        });
        // A restore must not bring back a master key that has been rotated.
        if is_ours && key != internal_key { self.rotate_master_key(&internal_key).map(drop) } else { Ok(()) }
    }

    /// Copies the current roots, secrets and recovery key into the backup. A restore must not bring back a key
    /// that has been rotated, and archived sandboxes must still decrypt.
    fn keep_present_keys(&mut self, backup: &Connection, key: &MasterKey, is_ours: bool) -> Result<()> {
        let own =
            [Purpose::Previews, Purpose::Api, Purpose::Archive, Purpose::E2b].into_iter().filter(|_| is_ours);
        for purpose in own.chain([Purpose::Recovery]) {
            if let Some(present) = self.transact(|tx| tx.stored_authority(purpose))? {
                let encrypted = key.encrypt(&purpose.context(), &present.key)?;
                backup.execute(PUT_AUTHORITY, (purpose.to_string(), present.certificate, encrypted))?;
            }
        }
        Ok(())
    }

    fn open_backup(&self, path: &Path) -> Result<(Connection, Vec<u8>)> {
        let check = || {
            let connection = Connection::open(path)?;
            let key = master_key_in(&connection)?;
            let verdict: String = connection.query_row("PRAGMA integrity_check", [], |row| row.get(0))?;
            Ok::<_, rusqlite::Error>((verdict == "ok").then_some(key))
        };
        let key = check().ok().flatten().ok_or_else(encryption::damaged)?;
        let key = key.map_or_else(|| self.master_key(), Ok)?;
        let connection =
            open_sqlite_file(path, &MIGRATIONS).map_err(|error| Error::Invalid(format!("{error:#}")))?;
        let sql = "SELECT sealed_key FROM authorities WHERE purpose = 'previews'";
        let encrypted = connection.query_row(sql, [], |row| row.get(0))?;
        let opened =
            MasterKey::from_bytes(&key).and_then(|key| key.decrypt(&Purpose::Previews.context(), encrypted));
        opened.map_err(|_| encryption::lacks_master_key())?;
        Ok((connection, key))
    }
}

/// Restores while control is not running. A store that cannot be opened is renamed, after the backup has proved
/// valid.
pub(crate) fn restore_offline(
    folder: &Path,
    backup: impl Read,
    keys: &[Identity],
    delete_newer: bool,
) -> anyhow::Result<()> {
    // Opening a store deletes temporary files, so the backup is decrypted only afterwards.
    let restore_into = |mut store: Store| store.restore(decrypt(folder, backup, keys)?, delete_newer);
    match folder.join(DATABASE).exists().then(|| Store::open(folder, None)) {
        Some(Ok(store)) => return Ok(restore_into(store)?),
        Some(Err(error)) if error.is::<SchemaTooNew>() => return Err(error),
        _ => {}
    }
    let fresh = tempfile::tempdir_in(folder)?;
    if MasterKey::load(&folder.join(MASTER_KEY)).is_ok() {
        fs::copy(folder.join(MASTER_KEY), fresh.path().join(MASTER_KEY))?;
    }
    restore_into(Store::open(fresh.path(), None)?)?;
    let aside = |name: &str| folder.join(format!("before-restore-{}-{name}", Timestamp::now().as_second()));
    for name in [DATABASE, &format!("{DATABASE}-wal"), &format!("{DATABASE}-shm"), MASTER_KEY] {
        if folder.join(name).exists() {
            fs::rename(folder.join(name), aside(name))?;
        }
    }
    [MASTER_KEY, DATABASE]
        .iter()
        .try_for_each(|name| fs::rename(fresh.path().join(name), folder.join(name)))?;
    Ok(File::open(folder)?.sync_all()?)
}

/// The current keys are kept, and would open what belonged to an earlier tenant of the same name.
fn refuse_if_tenant_replaced(backup: &Connection) -> Result<()> {
    let sql = "SELECT name FROM live.tenant_deletions WHERE is_done AND id NOT IN (SELECT id FROM main.tenant_deletions WHERE is_done)
               AND name IN (SELECT name FROM live.tenants INTERSECT SELECT name FROM main.tenants)";
    match backup.prepare(sql)?.query_map([], |row| row.get::<_, String>(0))?.next().transpose()? {
        Some(name) => Err(Error::Conflict(format!(
            "the backup's tenant `{name}` has been deleted, and another has its name: use a newer backup, or delete that tenant first"
        ))),
        None => Ok(()),
    }
}

fn refuse_if_newer(backup: &Connection) -> Result<()> {
    let sql = "SELECT tenant || '/' || name FROM live.sandboxes WHERE id NOT IN (SELECT id FROM main.sandboxes) UNION ALL
               SELECT tenant || '/' || name FROM live.snapshots WHERE id NOT IN (SELECT id FROM main.snapshots) AND name NOT NULL LIMIT ?";
    let newer: Vec<String> =
        backup.prepare(sql)?.query_map([MAX_NAMES_IN_ERROR], |row| row.get(0))?.collect::<Result<_, _>>()?;
    if newer.is_empty() {
        return Ok(());
    }
    Err(Error::Conflict(format!(
        "there are sandboxes or snapshots that the backup lacks, such as {}: --delete-newer deletes them, with their disks",
        newer.join(", ")
    )))
}

//! A backup is a copy of the store with one more table, `backup`, which may hold the master key. It leaves
//! control only encrypted.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use age::pq::Identity;
use anyhow::Context;
use jiff::Timestamp;
use porthole_runtime::write_atomically;
use rusqlite::{Connection, OpenFlags};
use tempfile::{NamedTempFile, TempPath};

use super::keys::PUT_AUTHORITY;
use super::{
    Address, DATABASE, Database, MASTER_KEY, MIGRATIONS, Purpose, Server, Store, TooNew, connect, transfer,
};
use crate::backup_keys::{self, Protection};
use crate::error::{Error, Result};
use crate::seal::MasterKey;

/// A backup that has been checked. From the moment that this exists, it is the store.
const RESTORED: &str = "restored.db";
const DRAFT_PREFIX: &str = "draft-";
const NEWER_NAMED: u32 = 10;

/// A file for a backup on its way in or out.
pub(crate) fn draft(folder: &Path) -> Result<NamedTempFile> {
    Ok(tempfile::Builder::new().prefix(DRAFT_PREFIX).tempfile_in(folder)?)
}

/// On a connection of its own, so that it holds up no change.
pub(crate) fn copy(
    folder: &Path,
    address: Option<&Address>,
    master_key: Option<&[u8]>,
    protection: &Protection,
) -> Result<File> {
    let (draft, encrypted) = (draft(folder)?, draft(folder)?.into_file());
    if let Some(address) = address {
        let file = Database::Sqlite(connect(draft.path(), &MIGRATIONS)?);
        transfer::copy(&Database::Postgres(Server::visit(address)?.into()), &file)?;
        file.run("PRAGMA journal_mode = DELETE")?;
    } else {
        Connection::open_with_flags(folder.join(DATABASE), OpenFlags::SQLITE_OPEN_READ_ONLY)?
            .execute("VACUUM INTO ?", [draft.path().to_string_lossy()])?;
    }
    Connection::open(draft.path())?.execute("CREATE TABLE backup AS SELECT ? AS master_key", [master_key])?;
    protection.encrypt(draft.as_file(), &encrypted).map(|()| encrypted)
}

/// Tries the recovery keys and those in `folder`, and leaves the result there.
pub(crate) fn decrypt(folder: &Path, backup: impl Read, keys: &[Identity]) -> Result<TempPath> {
    let draft = draft(folder)?;
    let master_key = fs::read(folder.join(MASTER_KEY)).unwrap_or_default();
    backup_keys::decrypt(keys, &master_key, backup, draft.as_file()).map(|()| draft.into_temp_path())
}

impl Store {
    pub(crate) fn master_key(&self) -> Result<Vec<u8>> {
        Ok(fs::read(&self.key_path)?)
    }

    /// Becomes the backup, or stays as it is.
    pub(crate) fn restore(&mut self, backup: TempPath, delete_newer: bool) -> Result<()> {
        if matches!(self.database, Database::Postgres(_)) {
            return Err(Error::Conflict(
                "a store in PostgreSQL is restored with Porthole stopped: `porthole restore`, then `porthole move-store` to an empty database".into(),
            ));
        }
        let folder = self.key_path.with_file_name("");
        let (connection, key) = self.open_backup(&backup)?;
        connection.execute("ATTACH ? AS live", [folder.join(DATABASE).to_string_lossy()])?;
        if !delete_newer {
            refuse_if_newer(&connection)?;
        }
        // The SSH gateway's key is never replaced, so it tells one installation from another.
        let (own_key, own_identity) =
            (self.master_key()?, self.transact(|tx| tx.authority(Purpose::Ssh))?.certificate);
        let is_ours = connection
            .prepare("SELECT 1 FROM main.authorities WHERE certificate = ?")?
            .exists([own_identity])?;
        self.keep_present_keys(&connection, &MasterKey::from_bytes(&key)?, is_ours)?;
        connection.execute("UPDATE backup SET master_key = ?", [&key])?;
        connection.execute_batch(include_str!("restore.sql"))?;
        connection.execute_batch("DETACH live; PRAGMA journal_mode = DELETE")?;
        drop(connection);

        backup.persist(folder.join(RESTORED)).map_err(|failure| failure.error)?;
        // Until the new one is open, every query fails.
        self.database = Database::Sqlite(Connection::open_in_memory()?);
        *self = Self::open(&folder, None).unwrap_or_else(|error| {
            tracing::error!("{error:#}; the next start finishes the restore");
            std::process::exit(1)
        });
        // A key that has been rotated away must not come back.
        if is_ours && key != own_key { self.reseal(&own_key).map(drop) } else { Ok(()) }
    }

    /// A root or a recovery key that has been replaced must not come back, and what is in the archive must still open.
    fn keep_present_keys(&mut self, backup: &Connection, its_key: &MasterKey, is_ours: bool) -> Result<()> {
        let own = [Purpose::Previews, Purpose::Api, Purpose::Archive].into_iter().filter(|_| is_ours);
        for purpose in own.chain([Purpose::Recovery]) {
            if let Some(present) = self.transact(|tx| tx.stored_authority(purpose))? {
                let sealed = its_key.seal(&purpose.place(), &present.key)?;
                backup.execute(PUT_AUTHORITY, (purpose.name(), present.certificate, sealed))?;
            }
        }
        Ok(())
    }

    fn open_backup(&self, path: &Path) -> Result<(Connection, Vec<u8>)> {
        let check = || {
            let connection = Connection::open(path)?;
            let key = key_in(&connection)?;
            let verdict: String = connection.query_row("PRAGMA integrity_check", [], |row| row.get(0))?;
            Ok::<_, rusqlite::Error>((verdict == "ok").then_some(key))
        };
        let key = check().ok().flatten().ok_or_else(backup_keys::damaged)?;
        let key = key.map_or_else(|| self.master_key(), Ok)?;
        let connection = connect(path, &MIGRATIONS).map_err(|error| Error::Invalid(format!("{error:#}")))?;
        let sql = "SELECT sealed_key FROM authorities WHERE purpose = 'previews'";
        let sealed = connection.query_row(sql, [], |row| row.get(0))?;
        let opened = MasterKey::from_bytes(&key).and_then(|key| key.open(&Purpose::Previews.place(), sealed));
        opened.map_err(|_| backup_keys::lacks_master_key())?;
        Ok((connection, key))
    }
}

/// For when control is not running. A store that cannot be opened is set aside, once the backup has proved good.
pub(crate) fn restore_at_rest(
    folder: &Path,
    backup: impl Read,
    keys: &[Identity],
    delete_newer: bool,
) -> anyhow::Result<()> {
    // Opening a store clears drafts away, so the backup is decrypted after that.
    let restore_into = |mut store: Store| store.restore(decrypt(folder, backup, keys)?, delete_newer);
    match folder.join(DATABASE).exists().then(|| Store::open(folder, None)) {
        Some(Ok(store)) => return Ok(restore_into(store)?),
        Some(Err(error)) if error.is::<TooNew>() => return Err(error),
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

/// Finishes a restore, also after a crash, and clears away drafts.
pub(super) fn settle(folder: &Path) -> anyhow::Result<()> {
    let restored = folder.join(RESTORED);
    if restored.exists() {
        let key = key_in(&Connection::open(&restored)?)?.context("the restored store lacks its key")?;
        write_atomically(&folder.join(MASTER_KEY), &key)?;
        for journal in ["wal", "shm"] {
            let _ = fs::remove_file(folder.join(format!("{DATABASE}-{journal}")));
        }
        fs::rename(restored, folder.join(DATABASE))?;
        File::open(folder)?.sync_all()?;
    }
    let is_draft = |file: &fs::DirEntry| file.file_name().to_string_lossy().starts_with(DRAFT_PREFIX);
    fs::read_dir(folder)?.flatten().filter(is_draft).for_each(|draft| drop(fs::remove_file(draft.path())));
    Ok(())
}

/// The master key has no place in the store.
pub(super) fn drop_key(store: &Connection) -> rusqlite::Result<()> {
    match store.table_exists(None, "backup")? {
        true => store.execute_batch("DROP TABLE backup; PRAGMA wal_checkpoint(TRUNCATE)"),
        false => Ok(()),
    }
}

fn key_in(backup: &Connection) -> rusqlite::Result<Option<Vec<u8>>> {
    backup.query_row("SELECT master_key FROM backup", [], |row| row.get(0))
}

fn refuse_if_newer(backup: &Connection) -> Result<()> {
    let sql = "SELECT tenant || '/' || name FROM live.sandboxes WHERE id NOT IN (SELECT id FROM main.sandboxes) UNION ALL
               SELECT tenant || '/' || name FROM live.snapshots WHERE id NOT IN (SELECT id FROM main.snapshots) AND name NOT NULL LIMIT ?";
    let newer: Vec<String> =
        backup.prepare(sql)?.query_map([NEWER_NAMED], |row| row.get(0))?.collect::<Result<_, _>>()?;
    if newer.is_empty() {
        return Ok(());
    }
    Err(Error::Conflict(format!(
        "there are sandboxes or snapshots that the backup lacks, such as {}: --delete-newer deletes them, with their disks",
        newer.join(", ")
    )))
}

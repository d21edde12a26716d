//! The last steps of a restore. They run whenever the store is opened, so that a crash cannot leave half a restore.

use std::fs::{self, File};
use std::path::Path;

use anyhow::Context;
use porthole_runtime::write_atomically;
use rusqlite::Connection;

use super::files::{DATABASE, MASTER_KEY, RESTORED_DATABASE, TEMPORARY_PREFIX};

/// Puts a restored database and its master key in place, and deletes the temporary files of backups.
pub(super) fn finish(folder: &Path) -> anyhow::Result<()> {
    let restored = folder.join(RESTORED_DATABASE);
    if restored.exists() {
        let key =
            master_key_in(&Connection::open(&restored)?)?.context("the restored store lacks its key")?;
        write_atomically(&folder.join(MASTER_KEY), &key)?;
        for journal in ["wal", "shm"] {
            let _ = fs::remove_file(folder.join(format!("{DATABASE}-{journal}")));
        }
        fs::rename(restored, folder.join(DATABASE))?;
        File::open(folder)?.sync_all()?;
    }
    let is_temporary = |file: &fs::DirEntry| file.file_name().to_string_lossy().starts_with(TEMPORARY_PREFIX);
    fs::read_dir(folder)?.flatten().filter(is_temporary).for_each(|file| drop(fs::remove_file(file.path())));
    Ok(())
}

/// Drops the table in which a backup carried the master key, which must not stay in the store.
pub(super) fn drop_master_key(store: &Connection) -> rusqlite::Result<()> {
    match store.table_exists(None, "backup")? {
        true => store.execute_batch("DROP TABLE backup; PRAGMA wal_checkpoint(TRUNCATE)"),
        false => Ok(()),
    }
}

pub(super) fn master_key_in(backup: &Connection) -> rusqlite::Result<Option<Vec<u8>>> {
    backup.query_row("SELECT master_key FROM backup", [], |row| row.get(0))
}

//! Replaces the master key. The next key is on disk before anything is sealed with it, so a crash at
//! any moment leaves a key that opens the store.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::{Database, NEXT_MASTER_KEY, Purpose, Store};
use crate::backup_key_file;
use crate::error::{Error, Result};
use crate::seal::MasterKey;

/// Each table, its sealed column, the one or two columns of its key, and how the place that is bound in begins.
const SEALED: [(&str, &str, [&str; 2], &str); 5] = [
    ("acme_accounts", "sealed_credentials", ["directory"; 2], "'acme-accounts/'"),
    ("authorities", "sealed_key", ["purpose"; 2], "'authorities/'"),
    ("certificates", "sealed_key", ["name"; 2], "'certificates/'"),
    ("secrets", "sealed_value", ["tenant", "name"], "'secrets/' || tenant || '/'"),
    ("signing_keys", "sealed_key", ["id"; 2], "'signing-keys/'"),
];

impl Store {
    /// Returns how many values were sealed anew.
    pub(crate) fn reseal(&mut self, key: &[u8]) -> Result<u64> {
        self.finish_rotation()?;
        // Whoever has the former master key may have the key for backups too, and a backup holds the new one.
        backup_key_file::rotate(&self.key_path.with_file_name(""))?;
        let path = next(&self.key_path);
        porthole_runtime::write_atomically(&path, key)?;
        let key = MasterKey::load(&path)?;
        let resealed = self.transact(|tx| {
            let mut count = 0;
            for (table, column, [first, last], start) in SEALED {
                let sealed =
                    tx.rows(&format!("SELECT *, {start} || {last} AS place FROM {table}"), (), |row| {
                        let [place, first, last] =
                            ["place", first, last].map(|column| row.get::<String>(column));
                        let place = place?;
                        Ok((key.seal(&place, &tx.key.open(&place, row.get(column)?)?)?, first?, last?))
                    })?;
                for row in sealed {
                    count += u64::from(tx.write(
                        &format!("UPDATE {table} SET {column} = ? WHERE {first} = ? AND {last} = ?"),
                        row,
                    )?);
                }
            }
            Ok(count)
        });
        self.finish_rotation()?;
        resealed
    }

    /// Keeps whichever of two keys the store is sealed with.
    pub(crate) fn finish_rotation(&mut self) -> Result<()> {
        let path = next(&self.key_path);
        if !path.exists() {
            return Ok(());
        }
        let opens = |store: &mut Self| store.rehearse(|tx| tx.authority(Purpose::Previews));
        match opens(self) {
            Ok(_) => return Ok(fs::remove_file(&path).context("cannot remove an unused master key")?),
            Err(error @ Error::StoreUnavailable(_)) => return Err(error),
            Err(_) => {}
        }
        let former = std::mem::replace(&mut self.key, MasterKey::load(&path)?);
        if let Err(error) = opens(self) {
            self.key = former;
            return Err(error);
        }
        let replace = || {
            fs::rename(&path, &self.key_path).and_then(|()| File::open(path.with_file_name(""))?.sync_all())
        };
        replace().context("cannot replace the master key")?;
        // What the former key sealed must not stay behind in the journal.
        match &self.database {
            Database::Sqlite(_) => self.database.run("PRAGMA wal_checkpoint(TRUNCATE)"),
            Database::Postgres(_) => Ok(()),
        }
    }
}

fn next(key: &Path) -> PathBuf {
    key.with_file_name(NEXT_MASTER_KEY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_sealed_column_is_listed() {
        let schema = super::super::MIGRATIONS.concat();
        assert_eq!(schema.matches("    sealed_").count(), SEALED.len());
    }

    #[test]
    fn a_crash_before_or_after_the_commit_leaves_a_store_that_opens() {
        let folder = tempfile::tempdir().unwrap();
        let root = || {
            Store::open(folder.path(), None)
                .unwrap()
                .transact(|tx| tx.authority(Purpose::Previews))
                .unwrap()
                .certificate
        };
        let (before, path) = (root(), folder.path().join("master-key"));
        MasterKey::create(&next(&path)).unwrap();
        assert_eq!(root(), before);

        let former = fs::read(&path).unwrap();
        assert_eq!(Store::open(folder.path(), None).unwrap().reseal(&MasterKey::generate()).unwrap(), 1);
        fs::rename(&path, next(&path)).unwrap();
        fs::write(&path, &former).unwrap();
        assert_eq!(root(), before);
        assert!(fs::read(&path).unwrap() != former && !next(&path).exists());
    }
}

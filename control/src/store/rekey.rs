//! Replaces the master key. The next key is on disk before anything is sealed with it, so a crash at
//! any moment leaves a key that opens the store.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::{Purpose, Store};
use crate::error::Result;
use crate::seal::MasterKey;

/// Each table, its sealed column, and the place that is bound into it.
const SEALED: [(&str, &str, &str); 5] = [
    ("acme_accounts", "sealed_credentials", "'acme-accounts/' || directory"),
    ("authorities", "sealed_key", "'authorities/' || purpose"),
    ("certificates", "sealed_key", "'certificates/' || name"),
    ("secrets", "sealed_value", "'secrets/' || tenant || '/' || name"),
    ("signing_keys", "sealed_key", "'signing-keys/' || id"),
];

impl Store {
    /// Returns how many values were sealed anew.
    pub(crate) fn rotate_master_key(&mut self) -> Result<u64> {
        self.reseal(&MasterKey::generate())
    }

    pub(super) fn reseal(&mut self, key: &[u8]) -> Result<u64> {
        self.finish_rotation()?;
        let path = next(&self.key_path);
        porthole_wire::write_atomically(&path, key)?;
        let key = MasterKey::load(&path)?;
        let resealed = self.transact(|tx| {
            let mut count = 0;
            for (table, column, place) in SEALED {
                let sealed =
                    tx.rows(&format!("SELECT rowid, {place}, {column} FROM {table}"), [], |row| {
                        Ok(<(i64, String, Vec<u8>)>::try_from(row)?)
                    })?;
                for (id, place, value) in sealed {
                    let value = key.seal(&place, &tx.key.open(&place, value)?)?;
                    count += u64::from(
                        tx.write(&format!("UPDATE {table} SET {column} = ? WHERE rowid = ?"), (value, id))?,
                    );
                }
            }
            Ok(count)
        });
        self.finish_rotation()?;
        resealed
    }

    /// Keeps whichever of two keys the store is sealed with.
    pub(super) fn finish_rotation(&mut self) -> Result<()> {
        let path = next(&self.key_path);
        if !path.exists() {
            return Ok(());
        }
        let opens = |store: &mut Self| store.rehearse(|tx| tx.authority(Purpose::Previews));
        if opens(self).is_ok() {
            return Ok(fs::remove_file(&path).context("cannot remove an unused master key")?);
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
        Ok(self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)
    }
}

fn next(key: &Path) -> PathBuf {
    key.with_file_name("master-key-next")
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
            Store::open(folder.path())
                .unwrap()
                .transact(|tx| tx.authority(Purpose::Previews))
                .unwrap()
                .certificate
        };
        let (before, path) = (root(), folder.path().join("master-key"));
        MasterKey::create(&next(&path)).unwrap();
        assert_eq!(root(), before);

        let former = fs::read(&path).unwrap();
        assert_eq!(Store::open(folder.path()).unwrap().rotate_master_key().unwrap(), 1);
        fs::rename(&path, next(&path)).unwrap();
        fs::write(&path, &former).unwrap();
        assert_eq!(root(), before);
        assert!(fs::read(&path).unwrap() != former && !next(&path).exists());
    }
}

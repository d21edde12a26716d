//! Rotates the master key. The new key is on disk before it encrypts anything, so a crash at any moment leaves a key
//! that decrypts the store.

use super::files::NEXT_MASTER_KEY;
use super::master_key::MasterKey;
use super::writer::Store;
use crate::backup_key_file;
use crate::error::Result;

/// For each table: its name, its encrypted column, its one or two key columns, and the prefix of the associated data.
const ENCRYPTED_COLUMNS: [(&str, &str, [&str; 2], &str); 5] = [
    ("acme_accounts", "sealed_credentials", ["directory"; 2], "'acme-accounts/'"),
    ("authorities", "sealed_key", ["purpose"; 2], "'authorities/'"),
    ("certificates", "sealed_key", ["name"; 2], "'certificates/'"),
    ("secrets", "sealed_value", ["tenant", "name"], "'secrets/' || tenant || '/'"),
    ("signing_keys", "sealed_key", ["id"; 2], "'signing-keys/'"),
];

impl Store {
    /// Encrypts every stored secret with a new master key, and returns how many values there were.
    pub(crate) fn rotate_master_key(&mut self, key: &[u8]) -> Result<u64> {
        self.finish_rotation()?;
        // Whoever has the old master key may have the backup key too, and a later backup holds the new master key.
        backup_key_file::rotate(&self.key_path.with_file_name(""))?;
        let path = self.key_path.with_file_name(NEXT_MASTER_KEY);
        porthole_runtime::write_atomically(&path, key)?;
        let key = MasterKey::load(&path)?;
        let count = self.transact(|tx| {
            let mut count = 0;
            for (table, column, [first, last], prefix) in ENCRYPTED_COLUMNS {
                let select = format!("SELECT *, {prefix} || {last} AS context FROM {table}");
                let rows = tx.rows(&select, (), |row| {
                    let context: String = row.get("context")?;
                    let encrypted = key.encrypt(&context, &tx.key.decrypt(&context, row.get(column)?)?)?;
                    Ok((encrypted, row.get::<String>(first)?, row.get::<String>(last)?))
                })?;
                let update = format!("UPDATE {table} SET {column} = ? WHERE {first} = ? AND {last} = ?");
                for row in rows {
                    count += u64::from(tx.write_cached(&update, row)?);
                }
            }
            Ok(count)
        });
        self.finish_rotation()?;
        count
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::store::Purpose;

    #[test]
    fn every_encrypted_column_is_listed() {
        let schema = crate::store::schema::MIGRATIONS.concat();
        assert_eq!(schema.matches("    sealed_").count(), ENCRYPTED_COLUMNS.len());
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
        let next = path.with_file_name(NEXT_MASTER_KEY);
        MasterKey::create(&next).unwrap();
        assert_eq!(root(), before);

        let former = fs::read(&path).unwrap();
        assert_eq!(
            Store::open(folder.path(), None).unwrap().rotate_master_key(&MasterKey::generate()).unwrap(),
            1
        );
        fs::rename(&path, &next).unwrap();
        fs::write(&path, &former).unwrap();
        assert_eq!(root(), before);
        assert!(fs::read(&path).unwrap() != former && !next.exists());
    }
}

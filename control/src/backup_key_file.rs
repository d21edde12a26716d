//! The file of the installation's own backup keys. The newest key encrypts, and every key decrypts.
//!
//! The keys are kept outside the store, so that they outlive a store that is lost or damaged.

use std::fs;
use std::io::{Error, ErrorKind, Result};
use std::path::Path;

use porthole_api::backup_keys::BackupKeys;
use porthole_runtime::write_atomically;

const FILE: &str = "backup-keys";

pub(crate) fn load(folder: &Path) -> Result<BackupKeys> {
    match fs::read(folder.join(FILE)) {
        Ok(lines) => Ok(BackupKeys::from_lines(&lines)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(BackupKeys::default()),
        Err(error) => Err(Error::other(format!("cannot read control/{FILE}: {error}"))),
    }
}

pub(crate) fn load_or_create(folder: &Path) -> Result<BackupKeys> {
    match load(folder)? {
        keys if keys.identities().is_empty() => add(folder, BackupKeys::generate()),
        keys => Ok(keys),
    }
}

/// Adds a new key, to which later backups are encrypted.
pub(crate) fn rotate(folder: &Path) -> Result<()> {
    add(folder, BackupKeys::generate()).map(drop)
}

/// Makes `keys` the installation's newest keys, and returns every key in the file.
pub(crate) fn add(folder: &Path, keys: BackupKeys) -> Result<BackupKeys> {
    let all = load(folder)?.and(keys);
    write_atomically(&folder.join(FILE), format!("{}\n", all.join("\n").expose()).as_bytes())?;
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn added_keys_become_the_newest_and_none_is_lost_or_repeated() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = [(); 2].map(|()| BackupKeys::generate());
        add(folder.path(), first.clone().and(second.clone())).unwrap();
        add(folder.path(), first.clone()).unwrap();
        let kept = load_or_create(folder.path()).unwrap();
        assert_eq!(
            kept.join(" ").expose(),
            format!("{} {}", second.join("").expose(), first.join("").expose())
        );
    }
}

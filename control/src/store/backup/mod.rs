//! Backups. A backup is an SQLite copy of the store with one more table, `backup`, which may hold the master key.
//! A backup leaves control only encrypted.

mod encryption;
mod export;
mod restore;

pub(crate) use self::encryption::Protection;
pub(crate) use self::export::{export, temporary_file};
pub(crate) use self::restore::{decrypt, restore_offline};

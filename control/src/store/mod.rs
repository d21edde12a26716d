//! The store: control's database, in SQLite or PostgreSQL. Every access goes through a transaction, [`Tx`].

pub(crate) mod backup;
pub(crate) mod files;
pub(crate) mod sql;
pub(crate) mod transfer;

mod cache;
mod commit;
mod key_rotation;
mod master_key;
mod plugin_compiler;
mod readers;
mod rows;
mod schema;
mod tables;
mod transaction;
mod unfinished_restore;
mod writer;

pub(crate) use self::cache::SharedCache;
pub(crate) use self::master_key::MasterKey;
pub(crate) use self::plugin_compiler::PluginCompiler;
pub(crate) use self::readers::Readers;
pub(crate) use self::rows::{
    ActiveMigration, ApiKeyRow, KeyDigest, KnownKey, Labels, PreviewDependency, SandboxRow, SandboxSettings,
};
pub(crate) use self::sql::{Durability, PostgresConfig};
pub(crate) use self::tables::api_keys::{FIRST_KEY, new_api_key};
pub(crate) use self::tables::audit::{AuditNote, AuditRow};
pub(crate) use self::tables::authorities::Purpose;
pub(crate) use self::tables::e2b::{E2bCursor, E2bRecord, E2bSandbox, OnTimeout};
pub(crate) use self::tables::images::ImageRow;
pub(crate) use self::tables::machines::{Invitation, MachineRow};
pub(crate) use self::tables::plugins::PluginRow;
pub(crate) use self::tables::policies::RevisionRow;
pub(crate) use self::tables::positions::new_position;
pub(crate) use self::tables::search::Search;
pub(crate) use self::tables::secrets::SecretRow;
pub(crate) use self::tables::snapshots::{SnapshotRow, Upload};
pub(crate) use self::tables::ssh_keys::SshKeyRow;
pub(crate) use self::tables::statuses::StatusReport;
pub(crate) use self::tables::tokens::TokenRow;
pub(crate) use self::transaction::Tx;
pub(crate) use self::writer::Store;

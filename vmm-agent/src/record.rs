//! A sandbox's `record.json`: what a restarted host needs to adopt and wake the sandbox without control.

use std::fs;
use std::path::Path;

use porthole_config::lifecycle::{Lease, State, Status};
use porthole_config::{Name, Port};
use porthole_wire::migration::{ArchiveRecord, MigrationId};
use porthole_wire::watch::Definition;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};

const FILE: &str = "record.json";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) definition: Definition,
    pub(crate) uid: u32,
    /// The name of this host, or `None` on the cluster's first machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    host: Option<Name>,
    /// Whether the last start completed. If not, any processes that adoption finds are killed.
    pub(crate) booted: bool,
    /// The last settled status. Transitional states such as `starting` are not saved.
    pub(crate) status: Status,
    pub(crate) leases: Vec<Lease>,
    /// The ports that the guest was listening on when it last went to sleep.
    pub(crate) listening: Vec<Port>,
    /// The prepare record: the last migration in which this host finished its side. The guest must not run
    /// here until control has decided that migration.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "pledge")]
    pub(crate) prepared: Option<MigrationId>,
    /// The last archive migration whose files this host has fetched back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "unstowed")]
    pub(crate) fetched: Option<MigrationId>,
    /// The last archive migration whose file this host encrypted. Separate from `prepared`, which a release
    /// without encryption may have written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) encrypted: Option<MigrationId>,
}

impl Record {
    pub(crate) fn new(definition: Definition, uid: u32, host: Name) -> Self {
        let status = match &definition.archive_record {
            Some(archived) => Status { state: State::Hibernated, wakes: archived.wakes, ..Status::default() },
            None => Status::default(),
        };
        Self {
            definition,
            uid,
            host: Some(host).filter(|host| *host != Name::first_machine()),
            booted: false,
            status,
            leases: Vec::new(),
            listening: Vec::new(),
            prepared: None,
            fetched: None,
            encrypted: None,
        }
    }

    /// Includes the host's name, because hosts may share a kernel, and two hosts have the sandbox during a
    /// migration.
    pub(crate) fn cgroup_name(&self) -> String {
        let id = &self.definition.id;
        self.host.as_ref().map_or_else(|| id.to_string(), |host| format!("{id}-on-{host}"))
    }

    /// Whether this host has prepared the migration that the definition names.
    pub(crate) fn is_prepared(&self) -> bool {
        let migration = self.definition.migration.as_ref();
        migration.is_some_and(|migration| self.prepared.as_ref() == Some(&migration.migration_id))
    }

    /// The archive record, unless this host has already fetched the sandbox's files from the archive.
    pub(crate) fn unfetched_archive(&self) -> Option<&ArchiveRecord> {
        let archive_record = self.definition.archive_record.as_ref();
        archive_record.filter(|archive_record| self.fetched.as_ref() != Some(&archive_record.migration_id))
    }

    pub(crate) fn load(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let read = || Ok::<_, Error>(serde_json::from_slice(&fs::read(&path)?)?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub(crate) async fn save(&self, folder: &Path) -> Result<()> {
        let (folder, json) = (folder.to_owned(), serde_json::to_vec(self)?);
        let write = move || {
            fs::create_dir_all(&folder)?;
            porthole_runtime::write_atomically(&folder.join(FILE), &json)
        };
        Ok(tokio::task::spawn_blocking(write).await??)
    }
}

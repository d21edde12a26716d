//! What the host keeps on disk of a sandbox, so that it can adopt and wake it without control.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use porthole_config::lifecycle::{Lease, State, Status};
use porthole_config::{Name, Port};
use porthole_wire::migration::{ArchiveRecord, MigrationId};
use porthole_wire::watch::Definition;
use serde::{Deserialize, Serialize};

const FILE: &str = "record.json";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) definition: Definition,
    pub(crate) uid: u32,
    /// Its host, unless that is the first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    host: Option<Name>,
    /// Whether the last start ran to its end. Processes found without it are half made.
    pub(crate) booted: bool,
    /// The last that was no transition.
    pub(crate) status: Status,
    pub(crate) leases: Vec<Lease>,
    /// The guest's ports when it last fell asleep.
    pub(crate) listening: Vec<Port>,
    /// The latest transit in which this host has done its part. While that lasts, the guest must not run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) pledge: Option<MigrationId>,
    /// The latest whose files have been taken out of the archive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) unstowed: Option<MigrationId>,
    /// The latest whose file it has encrypted. A pledge can date from a version that did not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) encrypted: Option<MigrationId>,
}

impl Record {
    pub(crate) fn new(definition: Definition, uid: u32, host: Name) -> Self {
        let status = match &definition.archive_record {
            Some(archive_record) => {
                Status { state: State::Hibernated, wakes: archive_record.wakes, ..Status::default() }
            }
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
            pledge: None,
            unstowed: None,
            encrypted: None,
        }
    }

    /// Hosts may share a kernel, and during a move two of them have the sandbox.
    pub(crate) fn cgroup_name(&self) -> String {
        let id = &self.definition.id;
        self.host.as_ref().map_or_else(|| id.to_string(), |host| format!("{id}-on-{host}"))
    }

    pub(crate) fn is_pledged(&self) -> bool {
        self.definition
            .migration
            .as_ref()
            .is_some_and(|migration| self.pledge.as_ref() == Some(&migration.migration_id))
    }

    /// What is known of its files there, if they have not been taken out.
    pub(crate) fn in_archive(&self) -> Option<&ArchiveRecord> {
        self.definition
            .archive_record
            .as_ref()
            .filter(|archive_record| self.unstowed.as_ref() != Some(&archive_record.migration_id))
    }

    pub(crate) fn load(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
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

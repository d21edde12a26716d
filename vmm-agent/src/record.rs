//! What the host keeps on disk of a sandbox, so that it can adopt and wake it without control.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use porthole_config::Port;
use porthole_config::life::{Lease, Status};
use porthole_wire::watch::Definition;
use serde::{Deserialize, Serialize};

const FILE: &str = "record.json";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) definition: Definition,
    pub(crate) uid: u32,
    /// Whether the last start ran to its end. Processes found without it are half made.
    pub(crate) booted: bool,
    /// The last that was no transition.
    pub(crate) status: Status,
    pub(crate) leases: Vec<Lease>,
    /// The guest's ports when it last fell asleep.
    pub(crate) listening: Vec<Port>,
}

impl Record {
    pub(crate) fn new(definition: Definition, uid: u32) -> Self {
        Self {
            definition,
            uid,
            booted: false,
            status: Status::default(),
            leases: Vec::new(),
            listening: Vec::new(),
        }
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
            porthole_wire::write_atomically(&folder.join(FILE), &json)
        };
        Ok(tokio::task::spawn_blocking(write).await??)
    }
}

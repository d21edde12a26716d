//! What the host keeps on disk of a sandbox, so that it can adopt and wake it without control.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use porthole_wire::watch::Definition;
use serde::{Deserialize, Serialize};

const FILE: &str = "record.json";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) definition: Definition,
    pub(crate) uid: u32,
    /// Whether the last start ran to its end. Processes found without it are half made.
    pub(crate) booted: bool,
    pub(crate) wakes: u64,
    pub(crate) failure: Option<String>,
}

impl Record {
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

//! A VM's `shape.json`: its number of CPUs, the sizes of its memory and disk, and its accelerator.

use std::fs;
use std::path::Path;

use porthole_runtime::write_atomically;
use serde::{Deserialize, Serialize};

use super::kvm;
use crate::error::Result;

pub(super) const SHAPE: &str = "shape.json";

/// What a VM was booted with, which a VMM must match to load its saved state. Sizes are in bytes.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub(crate) cpus: u8,
    pub(crate) memory: u64,
    pub(crate) disk: u64,
    /// Only QEMU can do without KVM.
    #[serde(default = "kvm::was_used_when_unrecorded")]
    pub(crate) uses_kvm: bool,
}

impl Shape {
    pub(crate) fn load(folder: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&fs::read(folder.join(SHAPE))?)?)
    }

    /// Records the accelerator of each VM or snapshot in `folder` that names none, before /dev/kvm's mode can change.
    pub(crate) fn complete_all(folder: &Path) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if let Ok(shape) = Self::load(&entry.path())
                && let Err(error) = shape.save(&entry.path())
            {
                tracing::warn!("{error}");
            }
        }
    }

    pub(crate) fn save(self, folder: &Path) -> Result<()> {
        Ok(write_atomically(&folder.join(SHAPE), &serde_json::to_vec(&self)?)?)
    }
}

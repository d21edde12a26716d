//! A VM's root disk, as a stack of files: `disk.0` is raw, and each higher one is qcow2 and holds what has
//! changed since. Only the highest is written, so snapshots and their children share the others.
//!
//! The names alone say what lies on what. Nothing that QEMU could have written is believed or parsed.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use porthole_config::Size;
use serde_json::{Value, json};

use super::machine::Shape;
use super::qmp::Monitor;
use super::{files, qcow2};
use crate::guest::Guest;

/// A read may pass through each. At this many, all but the lowest are merged.
const MAX_LAYERS: usize = 8;

pub(super) struct Disk {
    folder: PathBuf,
    /// From the lowest up.
    layers: Vec<u32>,
}

impl Disk {
    pub(super) fn in_folder(folder: &Path) -> Result<Self> {
        let names =
            fs::read_dir(folder)?.collect::<Result<Vec<_>, _>>()?.into_iter().map(|entry| entry.file_name());
        let mut layers: Vec<_> =
            names.filter_map(|name| name.to_str()?.strip_prefix("disk.")?.parse().ok()).collect();
        layers.sort();
        Ok(Self { folder: folder.into(), layers })
    }

    /// The lowest layer is always put in place last.
    pub(super) fn exists(&self) -> bool {
        self.layers.first() == Some(&0)
    }

    pub(super) fn size(&self) -> Result<u64> {
        match self.layers[..] {
            [only] => Ok(fs::metadata(self.path(only))?.len()),
            _ => Ok(Shape::load(&self.folder)?.disk),
        }
    }

    /// Returns its size.
    pub(super) async fn copy_from(raw: &Path, guest: &Guest, wanted: Option<Size>) -> Result<u64> {
        let (image, draft) = (fs::metadata(raw)?, guest.folder.join("disk.draft"));
        ensure!(
            wanted.is_none_or(|Size(wanted)| wanted >= image.len()),
            "the disk cannot be smaller than the image's, which has {}",
            Size(image.len())
        );
        files::require_space(&guest.folder, image.blocks() * 512)?;
        files::copy(raw, &draft).await?;
        files::make_writable(&draft, guest.uid)?;
        fs::rename(draft, guest.folder.join(name(0)))?;
        Ok(image.len())
    }

    /// Gives a sandbox these layers, under an empty one of its own.
    pub(super) fn branch(&self, guest: &Guest, size: u64) -> Result<()> {
        let mut branch = Self { folder: guest.folder.clone(), layers: self.layers.clone() };
        branch.add_layer(guest.uid, size)?;
        self.link(&self.layers, &guest.folder)
    }

    pub(super) fn grow(&mut self, uid: u32, size: u64) -> Result<()> {
        match self.layers[..] {
            [only] => Ok(File::options().write(true).open(self.path(only))?.set_len(size)?),
            _ => self.add_layer(uid, size).map(drop),
        }
    }

    /// For `-blockdev`.
    pub(super) fn describe(&self) -> Value {
        self.layers.iter().fold(Value::Null, |below, layer| describe(*layer, below))
    }

    /// The bytes that [`Disk::prepare_to_freeze`] may write.
    pub(super) fn space_to_freeze(&self) -> u64 {
        let merged = self.layers.iter().skip(1).filter(|_| self.layers.len() >= MAX_LAYERS);
        merged.filter_map(|layer| fs::metadata(self.path(*layer)).ok()).map(|file| file.blocks() * 512).sum()
    }

    /// Does all that can be done while the VM runs, and returns the arguments of `blockdev-snapshot`.
    pub(super) async fn prepare_to_freeze(
        &mut self,
        monitor: &mut Monitor,
        uid: u32,
        size: u64,
    ) -> Result<Value> {
        // A freeze that failed has left an empty layer that QEMU does not use.
        let in_use = monitor.order("query-block").await?;
        let is_top = |layer: &u32| in_use[0]["inserted"]["node-name"] == node(*layer);
        let top =
            self.layers.iter().copied().find(is_top).context("QEMU uses a disk that is not the sandbox's")?;
        if self.layers.len() >= MAX_LAYERS && top != 0 {
            self.merge_into(top, monitor).await?;
        }
        let layer = self.add_layer(uid, size)?;
        monitor.execute("blockdev-add", describe(layer, Value::Null)).await?;
        Ok(json!({ "node": node(top), "overlay": node(layer) }))
    }

    /// Once QEMU has moved on to the highest layer.
    pub(super) fn share_frozen(&self, folder: &Path) -> Result<()> {
        let frozen = &self.layers[..self.layers.len() - 1];
        frozen.iter().try_for_each(|layer| files::make_read_only(&self.path(*layer)))?;
        self.link(frozen, folder)
    }

    async fn merge_into(&mut self, top: u32, monitor: &mut Monitor) -> Result<()> {
        let job = format!("merge-{}", jiff::Timestamp::now().as_millisecond());
        let stream =
            json!({ "job-id": job, "device": node(top), "base-node": node(0), "auto-dismiss": false });
        monitor.execute("block-stream", stream).await?;
        let conclude = |jobs: &Value| {
            let found =
                jobs.as_array()?.iter().find(|found| found["id"] == job && found["status"] == "concluded")?;
            Some(
                found["error"]
                    .as_str()
                    .map_or(Ok(()), |reason| Err(anyhow!(porthole_guest::printable(reason)))),
            )
        };
        let merged = monitor.until("query-jobs", conclude).await;
        monitor.execute("job-dismiss", json!({ "id": job })).await?;
        merged.context("cannot merge the disk's layers")?;

        let spent: Vec<_> = self.layers.extract_if(.., |layer| ![0, top].contains(layer)).collect();
        for layer in spent.into_iter().rev() {
            // Those that QEMU opened by itself have gone already.
            let _ = monitor.execute("blockdev-del", json!({ "node-name": node(layer) })).await;
            fs::remove_file(self.path(layer))?;
        }
        Ok(())
    }

    fn add_layer(&mut self, uid: u32, size: u64) -> Result<u32> {
        let (layer, draft) = (self.layers.last().map_or(0, |top| top + 1), self.folder.join("disk.draft"));
        let file = File::create(&draft)?;
        files::make_writable(&draft, uid)?;
        qcow2::format(&file, size)
            .and_then(|()| file.sync_all())
            .context("cannot add a layer to the disk")?;
        fs::rename(draft, self.path(layer))?;
        File::open(&self.folder)?.sync_all()?;
        self.layers.push(layer);
        Ok(layer)
    }

    fn link(&self, layers: &[u32], folder: &Path) -> Result<()> {
        for layer in layers.iter().rev() {
            let _ = fs::remove_file(folder.join(name(*layer)));
            fs::hard_link(self.path(*layer), folder.join(name(*layer))).context("cannot share the disk")?;
        }
        Ok(File::open(folder)?.sync_all()?)
    }

    fn path(&self, layer: u32) -> PathBuf {
        self.folder.join(name(layer))
    }
}

/// For a VMM that never runs its VM.
pub(super) fn blank(size: u64) -> Value {
    json!({ "driver": "null-co", "node-name": "blank", "size": size, "read-zeroes": true })
}

fn describe(layer: u32, below: Value) -> Value {
    // With locks, one QEMU could keep its siblings from the layers that they share.
    let file = json!({ "driver": "file", "filename": name(layer), "locking": "off" });
    match layer {
        0 => json!({ "driver": "raw", "node-name": node(layer), "file": file }),
        _ => json!({ "driver": "qcow2", "node-name": node(layer), "file": file, "backing": below }),
    }
}

fn name(layer: u32) -> String {
    format!("disk.{layer}")
}

fn node(layer: u32) -> String {
    format!("layer{layer}")
}

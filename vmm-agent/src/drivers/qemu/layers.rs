//! Tells QEMU of a disk's layers, and has it move on to a new one while its VM runs.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};

use super::qmp::Monitor;
use crate::drivers::vm::disk::{Disk, name};
use crate::drivers::vm::files;
use crate::storage;

/// A read may pass through each. At this many, all but the lowest are merged.
const MAX_LAYERS: usize = 8;

impl Disk {
    /// For `-blockdev`.
    pub(super) fn describe(&self) -> Value {
        self.layers.iter().fold(Value::Null, |below, layer| describe(*layer, below))
    }

    /// The bytes that [`Disk::prepare_to_freeze`] may write.
    pub(super) fn space_to_freeze(&self) -> u64 {
        let merged = self.layers.iter().skip(1).filter(|_| self.layers.len() >= MAX_LAYERS);
        merged.filter_map(|layer| fs::metadata(self.path(*layer)).ok()).map(|file| file.blocks() * 512).sum()
    }

    /// Does all that can be done while the VM runs, and returns the arguments of `blockdev-snapshot` and the
    /// layers that have been merged away. Those must stay until that command has flushed the merge.
    pub(super) async fn prepare_to_freeze(
        &mut self,
        monitor: &mut Monitor,
        uid: u32,
        size: u64,
    ) -> Result<(Value, Vec<u32>)> {
        // A freeze that failed has left an empty layer that QEMU does not use.
        let in_use = monitor.order("query-block").await?;
        let is_top = |layer: &u32| in_use[0]["inserted"]["node-name"] == node(*layer);
        let top =
            self.layers.iter().copied().find(is_top).context("QEMU uses a disk that is not the sandbox's")?;
        let spent = if self.layers.len() >= MAX_LAYERS && top != 0 {
            self.merge_into(top, monitor).await?
        } else {
            Vec::new()
        };
        let layer = self.add_layer(uid, size)?;
        monitor.execute("blockdev-add", describe(layer, Value::Null)).await?;
        Ok((json!({ "node": node(top), "overlay": node(layer) }), spent))
    }

    pub(super) async fn sync(&self) -> Result<()> {
        for layer in &self.layers {
            storage::sync(&self.path(*layer)).await?;
        }
        Ok(())
    }

    /// Once QEMU has moved on to the highest layer. Returns the others.
    pub(super) fn seal_frozen(&mut self, spent: &[u32]) -> Result<Vec<u32>> {
        spent.iter().try_for_each(|layer| fs::remove_file(self.path(*layer)))?;
        self.layers.retain(|layer| !spent.contains(layer));
        let frozen = &self.layers[..self.layers.len() - 1];
        frozen.iter().try_for_each(|layer| files::make_read_only(&self.path(*layer)))?;
        Ok(frozen.into())
    }

    async fn merge_into(&self, top: u32, monitor: &mut Monitor) -> Result<Vec<u32>> {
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
                    .map_or(Ok(()), |reason| Err(anyhow!(porthole_wire::helper::printable(reason)))),
            )
        };
        let merged = monitor.until("query-jobs", conclude).await;
        monitor.execute("job-dismiss", json!({ "id": job })).await?;
        merged.context("cannot merge the disk's layers")?;

        let spent: Vec<_> = self.layers.iter().copied().filter(|layer| ![0, top].contains(layer)).collect();
        for layer in spent.iter().rev() {
            // Those that QEMU opened by itself have gone already.
            let _ = monitor.execute("blockdev-del", json!({ "node-name": node(*layer) })).await;
        }
        Ok(spent)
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

fn node(layer: u32) -> String {
    format!("layer{layer}")
}

//! Describes a disk's layers to QEMU, and switches a running VM to a new top layer, which freezes those
//! below.

use std::fs;
use std::os::unix::fs::MetadataExt;

use porthole_wire::helper::printable;
use serde_json::{Value, json};

use crate::drivers::qmp::Monitor;
use crate::drivers::vm::disk::{Disk, name};
use crate::drivers::vm::files;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::resources::storage;

/// A read may visit every layer, so at this many, all layers above the base are merged.
const MAX_LAYERS: usize = 8;

/// The value of QEMU's `-blockdev` option.
pub(super) fn describe(disk: &Disk) -> Value {
    disk.layers.iter().fold(Value::Null, |below, layer| describe_layer(*layer, below))
}

/// The disk space that [`prepare_to_freeze`] may need for a merge.
pub(super) fn space_to_freeze(disk: &Disk) -> u64 {
    let merged = disk.layers.iter().skip(1).filter(|_| disk.layers.len() >= MAX_LAYERS);
    merged.filter_map(|layer| fs::metadata(disk.path(*layer)).ok()).map(|file| file.blocks() * 512).sum()
}

/// Adds an empty top layer while the VM runs, after merging layers if there are too many. Returns the
/// arguments for `blockdev-snapshot`, and the merged layers, whose files must stay until that command has
/// flushed the merge.
pub(super) async fn prepare_to_freeze(
    disk: &mut Disk,
    monitor: &mut Monitor,
    uid: u32,
    size: u64,
) -> Result<(Value, Vec<u32>)> {
    // Ask QEMU which layer is on top, since a failed freeze may have left an unused empty layer above it.
    let in_use = monitor.run("query-block").await?;
    let is_top = |layer: &u32| in_use[0]["inserted"]["node-name"] == node(*layer);
    let top =
        disk.layers.iter().copied().find(is_top).context("QEMU uses a disk that is not the sandbox's")?;
    let must_merge = disk.layers.len() >= MAX_LAYERS && top != 0;
    let merged = if must_merge { merge_into(disk, top, monitor).await? } else { Vec::new() };
    let layer = disk.add_layer(uid, size)?;
    monitor.execute("blockdev-add", describe_layer(layer, Value::Null)).await?;
    Ok((json!({ "node": node(top), "overlay": node(layer) }), merged))
}

pub(super) async fn sync(disk: &Disk) -> Result<()> {
    for layer in &disk.layers {
        storage::sync(&disk.path(*layer)).await?;
    }
    Ok(())
}

/// After `blockdev-snapshot`: removes the merged layers, makes the frozen layers read-only, and returns them.
pub(super) fn seal_frozen(disk: &mut Disk, merged: &[u32]) -> Result<Vec<u32>> {
    merged.iter().try_for_each(|layer| fs::remove_file(disk.path(*layer)))?;
    disk.layers.retain(|layer| !merged.contains(layer));
    let frozen = &disk.layers[..disk.layers.len() - 1];
    frozen.iter().try_for_each(|layer| files::make_read_only(&disk.path(*layer)))?;
    Ok(frozen.into())
}

async fn merge_into(disk: &Disk, top: u32, monitor: &mut Monitor) -> Result<Vec<u32>> {
    let job = format!("merge-{}", jiff::Timestamp::now().as_millisecond());
    let stream = json!({ "job-id": job, "device": node(top), "base-node": node(0), "auto-dismiss": false });
    monitor.execute("block-stream", stream).await?;
    let conclude = |jobs: &Value| {
        let found =
            jobs.as_array()?.iter().find(|found| found["id"] == job && found["status"] == "concluded")?;
        let failure = found["error"].as_str().map(|reason| Error::new(ErrorKind::Other, printable(reason)));
        Some(failure.map_or(Ok(()), Err))
    };
    let outcome = monitor.until("query-jobs", conclude).await;
    monitor.execute("job-dismiss", json!({ "id": job })).await?;
    outcome.context("cannot merge the disk's layers")?;

    let merged: Vec<_> = disk.layers.iter().copied().filter(|layer| ![0, top].contains(layer)).collect();
    for layer in merged.iter().rev() {
        // This fails harmlessly for a layer that QEMU opened implicitly, and so has already closed.
        let _ = monitor.execute("blockdev-del", json!({ "node-name": node(*layer) })).await;
    }
    Ok(merged)
}

/// A `-blockdev` value with no storage, for a QEMU that never runs its VM.
pub(super) fn null_disk(size: u64) -> Value {
    json!({ "driver": "null-co", "node-name": "blank", "size": size, "read-zeroes": true })
}

fn describe_layer(layer: u32, below: Value) -> Value {
    // With locking, one QEMU could lock other clones out of the layers that they share.
    let file = json!({ "driver": "file", "filename": name(layer), "locking": "off" });
    match layer {
        0 => json!({ "driver": "raw", "node-name": node(layer), "file": file }),
        _ => json!({ "driver": "qcow2", "node-name": node(layer), "file": file, "backing": below }),
    }
}

fn node(layer: u32) -> String {
    format!("layer{layer}")
}

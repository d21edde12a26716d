//! Writes an empty qcow2 (version 3) image, so that hosts do not need `qemu-img`.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const CLUSTER_BITS: u32 = 16;
const CLUSTER: u64 = 1 << CLUSTER_BITS;
const HEADER_BYTES: u32 = 104;
/// A reference count has two to the power of this many bits.
const REFCOUNT_ORDER: u32 = 4;

/// The first cluster holds the header.
const REFCOUNT_TABLE: u64 = CLUSTER;
const REFCOUNT_BLOCK: u64 = 2 * CLUSTER;
const L1_TABLE: u64 = 3 * CLUSTER;

/// `file` must be empty: every field that is not written here has to be zero.
pub(super) fn format(file: &File, size: u64) -> io::Result<()> {
    // Each L1 entry points to an L2 table: one cluster of 8-byte entries, each of which points to a data
    // cluster.
    let l1_entries = size.div_ceil(CLUSTER / 8 * CLUSTER);
    let clusters = (L1_TABLE + l1_entries * 8).div_ceil(CLUSTER);
    file.set_len(clusters * CLUSTER)?;
    let fields: [(u64, &[u8]); 11] = [
        (0, b"QFI\xfb\0\0\0\x03"),
        (20, &CLUSTER_BITS.to_be_bytes()),
        (24, &size.to_be_bytes()),
        (36, &(l1_entries as u32).to_be_bytes()),
        (40, &L1_TABLE.to_be_bytes()),
        (48, &REFCOUNT_TABLE.to_be_bytes()),
        // The size of the refcount table, in clusters.
        (56, &1_u32.to_be_bytes()),
        (96, &REFCOUNT_ORDER.to_be_bytes()),
        (100, &HEADER_BYTES.to_be_bytes()),
        (REFCOUNT_TABLE, &REFCOUNT_BLOCK.to_be_bytes()),
        (REFCOUNT_BLOCK, &1_u16.to_be_bytes().repeat(clusters as usize)),
    ];
    fields.into_iter().try_for_each(|(offset, bytes)| file.write_all_at(bytes, offset))
}

//! Makes ext4 file systems in sparse files.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tokio::process::Command;

use super::programs::MKE2FS;
use super::storage::run_program;
use crate::error::Result;

pub(crate) const BLOCK_BYTES: u32 = 4096;
pub(crate) const BYTES_PER_INODE: u64 = 8192;
const INODE_BYTES: u64 = 256;

/// Makes an empty file system. The options leave nearly all of the file unwritten, so that takes milliseconds and
/// little space.
pub(crate) async fn format(image: &Path, size: u64) -> Result<()> {
    let mut mke2fs = mke2fs(image, size)?;
    let extended = "nodiscard,lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,packed_meta_blocks=1";
    mke2fs.args(["-e", "remount-ro", "-i", &BYTES_PER_INODE.to_string()]);
    mke2fs.args(["-O", "^resize_inode,sparse_super2", "-E", extended]);
    run_program(mke2fs.arg(image)).await.map(drop)
}

/// Makes a VM's empty disk. Unlike those of [`format`], its file system can grow while it is mounted.
pub(crate) async fn format_growable(image: &Path, size: u64) -> Result<()> {
    let mut mke2fs = mke2fs(image, size)?;
    // The guest's kernel would fill in the inode tables, which take space, unless it is told that they are zeros.
    mke2fs.args(["-E", "discard,lazy_journal_init=1"]);
    run_program(mke2fs.arg(image)).await.map(drop)
}

/// Makes a read-only file system with the contents of `folder`, which has at most this many bytes and entries.
pub(crate) async fn pack(folder: &Path, image: &Path, bytes: u64, entries: u64) -> Result<()> {
    let inodes = entries + 1024;
    let mut mke2fs =
        mke2fs(image, (bytes + bytes / 8 + inodes * INODE_BYTES + (32 << 20)).next_multiple_of(1 << 20))?;
    mke2fs.args(["-N", &inodes.to_string(), "-O", "^has_journal,^resize_inode", "-d"]).args([folder, image]);
    run_program(&mut mke2fs).await?;
    Ok(fs::set_permissions(image, Permissions::from_mode(0o444))?)
}

fn mke2fs(image: &Path, size: u64) -> Result<Command> {
    let _ = fs::remove_file(image);
    File::create_new(image)?.set_len(size)?;
    let mut mke2fs = Command::new(MKE2FS.find()?);
    mke2fs.args([
        "-q",
        "-F",
        "-t",
        "ext4",
        "-m",
        "0",
        "-I",
        &INODE_BYTES.to_string(),
        "-b",
        &BLOCK_BYTES.to_string(),
    ]);
    Ok(mke2fs)
}

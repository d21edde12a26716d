//! The host's disk: room on it, and copying, flushing and removing files.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use porthole_wire::host::Refusal;
use tokio::process::Command;

use crate::guest::Guest;
use crate::memory::Promise;

/// What is left free for the store, and for the VMs that are running.
const RESERVED_BYTES: u64 = 64 << 20;

/// Until the result is dropped, others that are about to write count these bytes as taken.
pub(crate) fn reserve_space(guest: &Guest, bytes: u64) -> Result<Promise> {
    let free = free_space(guest)?.saturating_sub(RESERVED_BYTES);
    guest.site.disk.promise(bytes.max(1), free).map_err(|spare| {
        let (needed, spare) = (bytes.div_ceil(1 << 20).max(1), spare >> 20);
        Refusal::DiskFull(format!(
            "the host's disk is too full: this may take {needed} MiB, and {spare} MiB can be spared"
        ))
        .into()
    })
}

pub(crate) fn free_space(guest: &Guest) -> Result<u64> {
    let disk = rustix::fs::statvfs(&guest.folder)?;
    Ok(disk.f_bavail * disk.f_frsize)
}

/// `cp` shares blocks where the file system can, and keeps holes where it cannot.
pub(crate) async fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut cp = Command::new("cp");
    cp.args(["-rLT", "--reflink=auto", "--"]).arg(from).arg(to);
    output_of(&mut cp).await.map(drop).context("cannot copy the image")
}

/// Runs a tool. Its complaint may hold the names of a guest's files.
pub(crate) async fn output_of(tool: &mut Command) -> Result<String> {
    let output =
        tool.output().await.with_context(|| format!("cannot run {:?}", tool.as_std().get_program()))?;
    ensure!(
        output.status.success(),
        "{}",
        porthole_wire::helper::printable(&String::from_utf8_lossy(&output.stderr))
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// For a file or a folder.
pub(crate) async fn sync(path: &Path) -> Result<()> {
    Ok(tokio::fs::File::open(path).await?.sync_all().await?)
}

/// With all that is in it, if it exists.
pub(crate) async fn remove_folder(folder: &Path) -> std::io::Result<()> {
    match tokio::fs::remove_dir_all(folder).await {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

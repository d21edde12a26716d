//! File operations on the host's disk: measuring free space, copying, flushing and removing.

use std::io;
use std::path::Path;

use porthole_wire::helper::printable;
use tokio::process::Command;

use crate::error::{Context, Result, ensure};

pub(crate) fn free_space(folder: &Path) -> Result<u64> {
    let disk = rustix::fs::statvfs(folder)?;
    Ok(disk.f_bavail * disk.f_frsize)
}

/// Runs `cp`, which makes a reflink where the file system can, and otherwise preserves holes.
pub(crate) async fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut cp = Command::new("cp");
    cp.args(["-rLT", "--reflink=auto", "--"]).arg(from).arg(to);
    run_program(&mut cp).await.map(drop).context("cannot copy the image")
}

/// Runs a program and returns its stdout. Its stderr is sanitised, since it may quote a guest's file names.
pub(crate) async fn run_program(program: &mut Command) -> Result<String> {
    let output =
        program.output().await.with_context(|| format!("cannot run {:?}", program.as_std().get_program()))?;
    ensure!(output.status.success(), "{}", printable(&String::from_utf8_lossy(&output.stderr)));
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Flushes a file or a folder to disk.
pub(crate) async fn sync(path: &Path) -> Result<()> {
    Ok(tokio::fs::File::open(path).await?.sync_all().await?)
}

/// Removes a folder recursively. A missing folder is not an error.
pub(crate) async fn remove_folder(folder: &Path) -> io::Result<()> {
    ignore_not_found(tokio::fs::remove_dir_all(folder).await)
}

pub(crate) fn ignore_not_found(removal: io::Result<()>) -> io::Result<()> {
    removal.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

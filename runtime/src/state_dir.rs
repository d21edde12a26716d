//! The paths inside the state folder, and atomic writes of files.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use porthole_wire::{Role, Version};
use serde::{Deserialize, Serialize};

/// The absolute path of the state folder, which is also every role's working directory.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StateDir(PathBuf);

impl StateDir {
    pub const SOCKETS: &str = "run";

    pub fn new(root: PathBuf) -> Self {
        Self(root)
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    /// The folder that only `role` can read.
    pub fn of(&self, role: Role) -> PathBuf {
        self.0.join(role.name())
    }

    pub fn api_key(&self) -> PathBuf {
        self.of(Role::Control).join("api-key")
    }

    pub fn api_url(&self) -> PathBuf {
        self.of(Role::Control).join("api-url")
    }

    /// The root certificate that verifies the API's certificate, if the API uses TLS.
    pub fn api_root(&self) -> PathBuf {
        self.of(Role::Control).join("api-root.pem")
    }

    /// The path of a role's Unix socket. It is relative to the state folder, because a socket's path is limited to 107
    /// bytes.
    pub fn socket(role: Role, version: Version) -> PathBuf {
        Path::new(Self::SOCKETS).join(match version {
            Version::V1 => format!("{role}.sock"),
            _ => format!("{role}.sock.v{version}"),
        })
    }

    /// The versions for which `role` has a socket file, including versions that this program does not speak.
    pub(crate) fn socket_versions(role: Role) -> Vec<Version> {
        let version_of = |file: fs::DirEntry| match file.file_name().to_str()?.strip_prefix(role.name())? {
            ".sock" => Some(Version::V1),
            rest => rest.strip_prefix(".sock.v")?.parse().ok().map(Version),
        };
        fs::read_dir(Self::SOCKETS).into_iter().flatten().flatten().filter_map(version_of).collect()
    }
}

/// Atomically and durably replaces a file. Only its owner can read the new file.
pub fn write_atomically(path: &Path, contents: &[u8]) -> io::Result<()> {
    // Skipping an unchanged file lets a role start on a full disk.
    if fs::read(path).is_ok_and(|present| present == contents) {
        return Ok(());
    }
    // The name includes the pid, because two processes may write the same file during a reload.
    let temporary = path.with_added_extension(format!("{}.draft", std::process::id()));
    let write = || {
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&temporary, path)?;
        path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
    };
    write().map_err(|error| {
        let _ = fs::remove_file(&temporary);
        io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
    })
}

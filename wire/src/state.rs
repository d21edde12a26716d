//! The roles, and the state folder that they share.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use porthole_config::settings::{Duty, Settings, UidBlock};
use serde::{Deserialize, Serialize};

use crate::Version;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Control,
    Edge,
    Gateway,
    Host,
    /// Only in a cluster: the way to a host from other machines.
    Tunnel,
}

impl Role {
    /// Each needs those before it.
    pub const ALL: [Self; 5] = [Self::Control, Self::Host, Self::Gateway, Self::Tunnel, Self::Edge];

    /// Those that a machine with these settings runs.
    pub fn all_under(settings: &Settings) -> Vec<Self> {
        let runs = |role: &Self| match &settings.cluster {
            Some(cluster) => cluster.roles.contains(&role.duty()),
            None => *role != Self::Tunnel,
        };
        Self::ALL.into_iter().filter(runs).collect()
    }

    pub fn duty(self) -> Duty {
        match self {
            Self::Control => Duty::Control,
            Self::Edge => Duty::Edge,
            Self::Gateway | Self::Host | Self::Tunnel => Duty::Host,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Control => "control",
            Self::Edge => "edge",
            Self::Gateway => "gateway",
            Self::Host => "host",
            Self::Tunnel => "tunnel",
        }
    }

    /// The user and group id that the role runs under.
    pub fn uid(self, block: UidBlock) -> u32 {
        match self {
            _ if has_one_user() => 0,
            Self::Host => 0,
            Self::Control => block.for_roles().start + 1,
            Self::Edge => block.for_roles().start + 2,
            Self::Gateway => block.for_roles().start + 3,
            Self::Tunnel => block.for_roles().start + 4,
        }
    }

    /// The group of all roles, which alone may enter the folder of sockets.
    pub fn shared_gid(block: UidBlock) -> u32 {
        if has_one_user() { 0 } else { block.for_roles().start }
    }

    /// The role whose process this is.
    pub(crate) fn of_process(uid: u32, pid: u32, block: UidBlock) -> Option<Self> {
        let mut possible = Self::ALL.into_iter().filter(|role| role.uid(block) == uid);
        if !has_one_user() {
            return possible.next();
        }
        let command = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        command.split('\0').skip(1).find_map(|word| possible.clone().find(|role| role.name() == word))
    }
}

/// Whether this is a user namespace with one id, as it is when Porthole was started without root. Roles and
/// sandboxes then all share that id.
pub fn has_one_user() -> bool {
    static HAS_ONE: LazyLock<bool> = LazyLock::new(|| {
        fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.split_whitespace().skip(2).eq(["1"]))
    });
    *HAS_ONE
}

impl std::fmt::Display for Role {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(self.name())
    }
}

/// The state folder, by its absolute path. It is also every role's working directory.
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

    /// What vouches for the API's certificate, where it has TLS.
    pub fn api_root(&self) -> PathBuf {
        self.of(Role::Control).join("api-root.pem")
    }

    /// Relative, because a socket's path may have only 107 bytes.
    pub fn socket(role: Role, version: Version) -> PathBuf {
        Path::new(Self::SOCKETS).join(match version {
            Version::V1 => format!("{role}.sock"),
            _ => format!("{role}.sock.v{version}"),
        })
    }

    /// The versions for which `role` has left a socket, whether this program speaks them or not.
    pub(crate) fn socket_versions(role: Role) -> Vec<Version> {
        let version_of = |file: fs::DirEntry| match file.file_name().to_str()?.strip_prefix(role.name())? {
            ".sock" => Some(Version::V1),
            rest => rest.strip_prefix(".sock.v")?.parse().ok().map(Version),
        };
        fs::read_dir(Self::SOCKETS).into_iter().flatten().flatten().filter_map(version_of).collect()
    }
}

/// Replaces a file, whole or not at all, with one that only its owner can read.
pub fn write_atomically(path: &Path, contents: &[u8]) -> io::Result<()> {
    // So that a role can start on a full disk.
    if fs::read(path).is_ok_and(|present| present == contents) {
        return Ok(());
    }
    // In a reload, two processes can write the same file.
    let draft = path.with_added_extension(format!("{}.draft", std::process::id()));
    let write = || {
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
    };
    write().map_err(|error| {
        let _ = fs::remove_file(&draft);
        io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
    })
}

//! Mounts of the host's folders, and where in a guest they can be.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Invalid;

/// The home directory in a `process` sandbox without an image.
pub const HOME: &str = "/home/sandbox";

/// The host's programs and libraries, which a `process` sandbox without an image sees read-only.
pub const SYSTEM_FOLDERS: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"];

/// Name prefixes of the entries in /etc that programs need. The rest of /etc may be private to the host.
pub const SYSTEM_ETC: [&str; 15] = [
    "alternatives",
    "chromium.d",
    "debian_version",
    "fonts",
    "java",
    "ld.so.",
    "localtime",
    "mime.types",
    "os-release",
    "perl",
    "protocols",
    "python3",
    "services",
    "shells",
    "terminfo",
];

/// No guest can have a mount at, above or below these.
pub const ALWAYS_RESERVED: [&str; 3] = ["/dev", "/proc", "/run/porthole"];

/// A host folder or file that a sandbox sees, written `HOST:GUEST[:ro|:protected]`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mount {
    pub host: PathBuf,
    pub guest: PathBuf,
    pub access: Access,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    ReadWrite,
    ReadOnly,
    /// Writable, except for what the host's tools run or obey unasked.
    Protected,
}

written_as_text!(
    Mount,
    "a mount written HOST:GUEST, HOST:GUEST:ro or HOST:GUEST:protected, with absolute paths"
);

/// A change that a guest has tried to make in a mount.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct RefusedChange {
    /// As the guest sees it.
    pub path: String,
    pub reason: RefusalReason,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RefusalReason {
    /// The host's tools run or obey this path.
    Protected,
    /// The file did not get the setuid or setgid bit.
    SetId,
}

impl Mount {
    /// Whether the target is free in a guest of every driver and image.
    pub fn fits_any_guest(&self) -> bool {
        self.check_target(&[], Some(HOME)).is_ok() && !Path::new(HOME).starts_with(&self.guest)
    }

    /// Root creates a mount's parent folders at each start, so the guest must not be able to plant a symlink among
    /// those folders. `home` is given if the guest is a `process` sandbox without an image.
    pub(super) fn check_target(&self, all: &[Self], home: Option<&str>) -> Result<(), Invalid> {
        let target = &self.guest;
        let system = SYSTEM_FOLDERS.iter().chain(&["/run"]).filter(|_| home.is_some());
        let overlaps =
            |reserved: &&&str| target.starts_with(reserved) || Path::new(reserved).starts_with(target);
        if let Some(reserved) = system.chain(&ALWAYS_RESERVED).find(overlaps) {
            bail!(
                "cannot mount at {target:?}: {reserved} is the system's; choose a place such as /app or /opt/app"
            );
        }
        if let Some(home) = home
            && target.ancestors().nth(2).is_some_and(|above| above.starts_with(home))
        {
            bail!("cannot mount at {target:?}: in {home}, a mount can only be one level down");
        }
        match all.iter().find(|other| !std::ptr::eq(*other, self) && target.starts_with(&other.guest)) {
            Some(other) => bail!("cannot mount at {target:?}: it lies in the mount at {:?}", other.guest),
            None => Ok(()),
        }
    }
}

impl FromStr for Mount {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (host, guest, access) = match text.split(':').collect::<Vec<_>>()[..] {
            [host, guest] | [host, guest, "rw"] => (Path::new(host), Path::new(guest), Access::ReadWrite),
            [host, guest, "ro"] => (Path::new(host), Path::new(guest), Access::ReadOnly),
            [host, guest, "protected"] => (Path::new(host), Path::new(guest), Access::Protected),
            _ => bail!("{text:?} is not a mount: write HOST:GUEST, HOST:GUEST:ro or HOST:GUEST:protected"),
        };
        if text.contains('\0') || !host.is_absolute() || !guest.is_absolute() {
            bail!("{text:?} is not a mount: both paths must be absolute");
        }
        if guest.parent().is_none() || guest.components().any(|part| part == Component::ParentDir) {
            bail!("{text:?} is not a mount: the guest's path must lie below /, with no ..");
        }
        Ok(Self { host: host.into(), guest: guest.into(), access })
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let option = match self.access {
            Access::ReadWrite => "",
            Access::ReadOnly => ":ro",
            Access::Protected => ":protected",
        };
        write!(formatter, "{}:{}{option}", self.host.display(), self.guest.display())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mounts_read_back_as_written() {
        for text in ["/srv/app:/app", "/srv/app:/app:ro", "/srv/app:/app:protected"] {
            assert_eq!(text.parse::<Mount>().unwrap().to_string(), text);
        }
        for bad in ["/a", "a:/b", "/a:b", "/a:/", "/a:/b/../..", "/a:/b:rx"] {
            assert!(bad.parse::<Mount>().is_err(), "{bad}");
        }
    }

    #[test]
    fn no_mount_has_parent_folders_that_the_guest_can_write() {
        let check = |targets: &[&str]| {
            let mounts = Vec::<Mount>::from_iter(
                targets.iter().map(|target| format!("/host:{target}").parse().unwrap()),
            );
            mounts.iter().try_for_each(|mount| mount.check_target(&mounts, Some(HOME)))
        };
        assert_eq!(check(&["/home/sandbox/app", "/opt/deep/down", "/user"]), Ok(()));
        for bad in [&["/home/sandbox/a/b"][..], &["/a/b", "/a"], &["/a", "/a"], &["/run"], &["/usr/src/app"]]
        {
            assert!(check(bad).is_err(), "{bad:?}");
        }
    }
}

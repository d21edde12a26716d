//! A sandbox's specification: its driver, image, command, mounts and resources.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::link::Link;
use crate::settings::WebUrl;
use crate::{EnvName, Invalid, Size};

pub const DEFAULT_VM_MEMORY: u64 = 256 << 20;
/// A `process` sandbox's default memory and disk are limits, not reservations.
pub const DEFAULT_PROCESS_MEMORY: Size = Size(4 << 30);
pub const DEFAULT_PROCESS_DISK: Size = Size(10 << 30);
pub const MIN_DISK: Size = Size(32 << 20);
/// The home directory in a `process` sandbox.
pub const HOME: &str = "/home/sandbox";

/// The system folders of a `process` sandbox, at or below which nothing can be mounted.
const RESERVED_PATHS: [&str; 9] =
    ["/bin", "/dev", "/lib", "/lib32", "/lib64", "/proc", "/run", "/sbin", "/usr"];

/// The greatest total size of a command and its environment variables.
const MAX_LAUNCH_BYTES: usize = 96 * 1024;

const MAX_CPUS: u8 = 64;
const MAX_CPUS_OF_FIRECRACKER: u8 = 32;
const MEMORY: RangeInclusive<Size> = Size(32 << 20)..=Size(1 << 40);
const MAX_DISK: Size = Size(1 << 43);

/// What a driver needs to run a sandbox.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Spec {
    #[serde(default)]
    pub driver: Driver,
    /// The folder of a VM's kernel and root disk, on the host.
    #[serde(default)]
    #[schema(value_type = Option<String>)]
    pub image: Option<PathBuf>,
    /// The command to run at each start. The sandbox keeps running when the command exits.
    #[serde(default)]
    pub command: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<EnvName, String>,
    #[serde(default)]
    pub mounts: Vec<Mount>,
    #[serde(flatten)]
    pub resources: Resources,
    /// Only for the `external` driver, like `link` and `helper`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hook: Option<Hook>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub link: Option<Link>,
    /// Whether the guest runs `porthole-guest serve`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub helper: bool,
}

/// A sandbox's CPUs, memory and disk. A change takes effect at the next start.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Resources {
    /// By default a VM has one CPU, and a process sandbox has no limit.
    pub cpus: Option<u8>,
    /// By default a VM has 256MiB, and a process sandbox is limited to 4GiB if its host can enforce a limit.
    pub memory: Option<Size>,
    /// By default a VM's disk has the size of its image, and a process sandbox's home is limited to 10GiB if
    /// its host can enforce a limit.
    pub disk: Option<Size>,
}

impl Resources {
    /// Fills the unset fields from `others`.
    pub fn or(self, others: Self) -> Self {
        Self {
            cpus: self.cpus.or(others.cpus),
            memory: self.memory.or(others.memory),
            disk: self.disk.or(others.disk),
        }
    }

    fn check(self, driver: Driver) -> Result<(), Invalid> {
        let max_cpus = if driver == Driver::Firecracker { MAX_CPUS_OF_FIRECRACKER } else { MAX_CPUS };
        if self.cpus.is_some_and(|cpus| !(1..=max_cpus).contains(&cpus)) {
            bail!("a sandbox can have 1 to {max_cpus} CPUs");
        }
        if self.memory.is_some_and(|memory| !MEMORY.contains(&memory)) {
            bail!("a sandbox can have {} to {} of memory", MEMORY.start(), MEMORY.end());
        }
        match self.disk {
            Some(disk) if driver == Driver::Process && disk < MIN_DISK => {
                bail!("a process sandbox's disk has at least {MIN_DISK}")
            }
            Some(disk) if disk > MAX_DISK => bail!("a disk can have up to {MAX_DISK}"),
            _ => Ok(()),
        }
    }
}

impl Spec {
    /// The bytes of memory that the host reserves to start the sandbox. Without a `memory` setting, only a VM
    /// that Porthole runs reserves any.
    pub fn memory_to_start(&self) -> u64 {
        self.resources.memory.map_or(if self.driver.runs_vm() { DEFAULT_VM_MEMORY } else { 0 }, |size| size.0)
    }

    /// Checks the constraints between fields.
    pub fn check(&self) -> Result<(), Invalid> {
        let driver = self.driver;
        match &self.image {
            Some(_) if !driver.runs_vm() => {
                bail!("the {driver} driver takes no image: choose the qemu driver")
            }
            Some(image) if !image.is_absolute() => bail!("the image {image:?} is not an absolute path"),
            _ if driver != Driver::Process && !self.mounts.is_empty() => {
                bail!("only the process driver has mounts")
            }
            _ => {}
        }
        if driver != Driver::External && (self.hook.is_some() || self.link.is_some() || self.helper) {
            bail!("only the external driver takes a hook, a custom link or `helper`");
        }
        if driver == Driver::External && (!self.command.is_empty() || self.resources != Resources::default())
        {
            bail!("the platform runs an external sandbox, so it has no command, CPUs, memory or disk here");
        }
        self.link.iter().try_for_each(Link::check)?;
        self.resources.check(self.driver)?;
        self.mounts.iter().try_for_each(|mount| mount.check_target(&self.mounts))?;
        check_arguments(self.command.iter().chain(self.env.values()))
    }
}

/// Checks that these strings can be passed to `execve`.
pub fn check_arguments<'a>(arguments: impl IntoIterator<Item = &'a String>) -> Result<(), Invalid> {
    let mut size = 0;
    for argument in arguments {
        if argument.contains('\0') {
            bail!("a command or variable cannot hold a NUL character");
        }
        size += argument.len() + 1;
    }
    if size > MAX_LAUNCH_BYTES {
        bail!("the command and variables take {size} bytes, and the limit is {MAX_LAUNCH_BYTES}");
    }
    Ok(())
}

/// What runs a sandbox.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Driver {
    /// Processes on the host's own kernel.
    #[default]
    Process,
    /// A QEMU microvm.
    Qemu,
    Firecracker,
    CloudHypervisor,
    /// The platform runs the VM or container, in a slot that Porthole sets up.
    External,
}

impl Driver {
    /// Whether Porthole itself runs a VM for this driver.
    pub fn runs_vm(self) -> bool {
        !matches!(self, Self::Process | Self::External)
    }
}

/// How a platform is asked to pause, hibernate, stop or wake its guest.
#[derive(Debug, Clone, PartialEq, Display)]
pub enum Hook {
    #[display("{}", _0.display())]
    Program(PathBuf),
    Url(WebUrl),
}

written_as_text!(Hook, "a program's absolute path, or a URL");

impl FromStr for Hook {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.starts_with('/') {
            true if !text.contains('\0') => Ok(Self::Program(text.into())),
            false if text.contains("://") => match text.parse::<WebUrl>()? {
                url if url.0.authority().is_some_and(|authority| authority.as_str().contains('@')) => {
                    bail!("a hook's URL can hold no password: check the signature of its calls")
                }
                url => Ok(Self::Url(url)),
            },
            _ => bail!("{text:?} is not a hook: write a program's absolute path, or a URL"),
        }
    }
}

/// A host folder or file that a sandbox sees, written `HOST:GUEST[:ro]`.
#[derive(Debug, Clone, PartialEq, Eq, Display)]
#[display("{}:{}{}", host.display(), guest.display(), if *read_only { ":ro" } else { "" })]
pub struct Mount {
    pub host: PathBuf,
    pub guest: PathBuf,
    pub read_only: bool,
}

written_as_text!(Mount, "a mount written HOST:GUEST or HOST:GUEST:ro, with absolute paths");

impl Mount {
    /// Root creates a mount's parent folders at each start, so the guest must not be able to plant a symlink
    /// among those folders.
    fn check_target(&self, all: &[Self]) -> Result<(), Invalid> {
        let target = &self.guest;
        if let Some(reserved) = RESERVED_PATHS.iter().find(|reserved| target.starts_with(reserved)) {
            bail!(
                "cannot mount at {target:?}: {reserved} is the system's; choose a place such as /app or /opt/app"
            );
        }
        if target.starts_with(HOME) && target.ancestors().nth(2).is_some_and(|above| above.starts_with(HOME))
        {
            bail!("cannot mount at {target:?}: in {HOME}, a mount can only be one level down");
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
        let (host, guest, read_only) = match text.split(':').collect::<Vec<_>>()[..] {
            [host, guest] | [host, guest, "rw"] => (Path::new(host), Path::new(guest), false),
            [host, guest, "ro"] => (Path::new(host), Path::new(guest), true),
            _ => bail!("{text:?} is not a mount: write HOST:GUEST or HOST:GUEST:ro"),
        };
        if text.contains('\0') || !host.is_absolute() || !guest.is_absolute() {
            bail!("{text:?} is not a mount: both paths must be absolute");
        }
        if guest.parent().is_none() || guest.components().any(|part| part == Component::ParentDir) {
            bail!("{text:?} is not a mount: the guest's path must lie below /, with no ..");
        }
        Ok(Self { host: host.into(), guest: guest.into(), read_only })
    }
}

displayed_as_serialized!(Driver);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mounts_read_back_as_written() {
        for text in ["/srv/app:/app", "/srv/app:/app:ro"] {
            assert_eq!(text.parse::<Mount>().unwrap().to_string(), text);
        }
        for bad in ["/a", "a:/b", "/a:b", "/a:/", "/a:/b/../..", "/a:/b:rx"] {
            assert!(bad.parse::<Mount>().is_err(), "{bad}");
        }
    }

    #[test]
    fn no_mount_has_parent_folders_that_the_guest_can_write() {
        let check = |targets: &[&str]| {
            Spec {
                mounts: targets.iter().map(|target| format!("/host:{target}").parse().unwrap()).collect(),
                ..Spec::default()
            }
            .check()
        };
        assert_eq!(check(&["/home/sandbox/app", "/opt/deep/down", "/user"]), Ok(()));
        for bad in [&["/home/sandbox/a/b"][..], &["/a/b", "/a"], &["/a", "/a"], &["/run"], &["/usr/src/app"]]
        {
            assert!(check(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_driver_is_given_only_what_it_can_use() {
        let vm = Spec { driver: Driver::Qemu, image: Some("/image".into()), ..Spec::default() };
        assert_eq!(vm.check(), Ok(()));
        assert!(Spec { image: None, ..vm.clone() }.check().is_ok());
        assert!(Spec { driver: Driver::Process, ..vm.clone() }.check().is_err());
        assert!(Spec { mounts: vec!["/a:/b".parse().unwrap()], ..vm.clone() }.check().is_err());
        assert!(Spec { command: vec!["a\0".into()], ..vm }.check().is_err());
    }
}

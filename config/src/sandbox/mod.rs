//! A sandbox's specification: its driver, image, command, mounts and resources.

mod mount;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::mount::*;
pub use crate::driver::Driver;
use crate::link::Link;
use crate::settings::WebUrl;
use crate::{Digest, EnvName, Invalid, Name, Size};

pub const DEFAULT_VM_MEMORY: u64 = 256 << 20;
/// A `process` sandbox's default memory and disk are limits, not reservations.
pub const DEFAULT_PROCESS_MEMORY: Size = Size(4 << 30);
pub const DEFAULT_PROCESS_DISK: Size = Size(10 << 30);
/// The disk of a VM with an OCI image, which holds what the VM writes. It takes only the space that is used.
pub const DEFAULT_OVERLAY_DISK: Size = Size(10 << 30);
pub const MIN_DISK: Size = Size(32 << 20);

/// The greatest total size of a command and its environment variables.
const MAX_LAUNCH_BYTES: usize = 96 * 1024;

const MAX_MOUNTS: usize = 128;
const MAX_CPUS: u8 = 64;
const MAX_CPUS_OF_FIRECRACKER: u8 = 32;
const MEMORY: RangeInclusive<Size> = Size(32 << 20)..=Size(1 << 40);
const MAX_DISK: Size = Size(1 << 43);

/// What a driver needs to run a sandbox.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Spec {
    #[serde(default)]
    pub driver: Driver,
    /// The name or source of an OCI image, or the folder of a VM's kernel and root disk.
    #[serde(default)]
    pub image: Option<String>,
    /// The digest of an OCI image's manifest. The sandbox keeps this image, whatever its name later stands for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_digest: Option<Digest>,
    /// An OCI image's environment variables, which `env` overrides.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub image_env: BTreeMap<String, String>,
    /// `USER[:GROUP]`: who runs the command, and by default every other program.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The working folder of the command, and by default of every other program.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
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

    fn check(self, driver: Driver, has_oci_image: bool) -> Result<(), Invalid> {
        let max_cpus = if driver == Driver::Firecracker { MAX_CPUS_OF_FIRECRACKER } else { MAX_CPUS };
        if self.cpus.is_some_and(|cpus| !(1..=max_cpus).contains(&cpus)) {
            bail!("a sandbox can have 1 to {max_cpus} CPUs");
        }
        if self.memory.is_some_and(|memory| !MEMORY.contains(&memory)) {
            bail!("a sandbox can have {} to {} of memory", MEMORY.start(), MEMORY.end());
        }
        match self.disk {
            Some(disk) if disk < MIN_DISK && (driver == Driver::Process || has_oci_image) => {
                bail!("this sandbox's disk needs at least {MIN_DISK}")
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
            Some(_) if driver == Driver::External => bail!("the external driver takes no image"),
            Some(_) if self.image_digest.is_none() && !driver.runs_vm() => {
                bail!("a folder is the image of a VM: choose the qemu driver, or name an OCI image")
            }
            _ => {}
        }
        if driver == Driver::External && !self.mounts.is_empty() {
            bail!("the platform runs an external sandbox, so it has no mounts here");
        }
        let is_account_name = |user: &String| {
            user.parse::<Name>().is_ok() && user.starts_with(char::is_alphabetic) && user != "root"
        };
        if self.has_host_root() && !self.user.iter().all(is_account_name) {
            bail!(
                "a process sandbox has only one user, unless it has an image; `user` can only give that one a name"
            );
        }
        if self.cwd.as_ref().is_some_and(|cwd| !Path::new(cwd).is_absolute()) {
            bail!("a sandbox's working folder must be an absolute path");
        }
        if self.mounts.len() > MAX_MOUNTS {
            bail!("a sandbox can have {MAX_MOUNTS} mounts");
        }
        if driver != Driver::External && (self.hook.is_some() || self.link.is_some() || self.helper) {
            bail!("only the external driver takes a hook, a custom link or `helper`");
        }
        if driver == Driver::External && (!self.command.is_empty() || self.resources != Resources::default())
        {
            bail!("the platform runs an external sandbox, so it has no command, CPUs, memory or disk here");
        }
        self.link.iter().try_for_each(Link::check)?;
        self.resources.check(self.driver, self.image_digest.is_some())?;
        let home = self.has_host_root().then(|| self.only_account().1);
        self.mounts.iter().try_for_each(|mount| mount.check_target(&self.mounts, home.as_deref()))?;
        let of_image = self.image_env.iter().flat_map(|(name, value)| [name, value]);
        check_arguments(
            self.command
                .iter()
                .chain(self.env.values())
                .chain(of_image)
                .chain(&self.image)
                .chain(&self.user)
                .chain(&self.cwd),
        )
    }

    /// Whether the sandbox is a VM that Porthole can copy or take from its host. A mount ties a VM to the host.
    pub fn is_portable(&self) -> bool {
        self.driver.runs_vm() && self.mounts.is_empty()
    }

    /// Whether a host of release 0.1.0 would misread this specification.
    pub fn needs_version_2(&self) -> bool {
        let is_new = |mount: &Mount| self.driver.runs_vm() || mount.access == Access::Protected;
        self.image_digest.is_some()
            || self.user.is_some()
            || self.cwd.is_some()
            || self.mounts.iter().any(is_new)
    }

    /// The name and home of the one user of a `process` sandbox without an image.
    pub fn only_account(&self) -> (&str, String) {
        self.user.as_deref().map_or(("sandbox", HOME.into()), |user| (user, format!("/home/{user}")))
    }

    fn has_host_root(&self) -> bool {
        self.driver == Driver::Process && self.image_digest.is_none()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_is_given_only_what_it_can_use() {
        let vm = Spec { driver: Driver::Qemu, image: Some("/image".into()), ..Spec::default() };
        assert_eq!(vm.check(), Ok(()));
        assert!(Spec { image: None, ..vm.clone() }.check().is_ok());
        assert!(Spec { driver: Driver::Process, ..vm.clone() }.check().is_err());
        assert!(Spec { mounts: vec!["/a:/usr".parse().unwrap()], ..vm.clone() }.check().is_ok());
        assert!(Spec { user: Some("root".into()), ..Spec::default() }.check().is_err());
        assert!(Spec { command: vec!["a\0".into()], ..vm }.check().is_err());
    }
}

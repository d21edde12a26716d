//! The disk of a `process` sandbox: an ext4 image in a sparse file, whose size is the disk limit. It is the guest's
//! home, or with an OCI image the upper layer of its root.
//!
//! The image is mounted only in the sandbox's mount namespace, so it is unmounted when the last process
//! exits. If the host cannot mount images, the home is a plain folder with no limit.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use porthole_config::Size;
use porthole_config::sandbox::{DEFAULT_PROCESS_DISK, MIN_DISK};
use porthole_runtime::users::is_rootless;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};
use tokio::process::Command;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::loop_device::{self, LoopDevice};
use crate::drivers::guest::Guest;
use crate::error::{Context, Error, Result, ensure};
use crate::resources::ext4::{self, BYTES_PER_INODE};
use crate::resources::programs::MKE2FS;
use crate::resources::storage::{self, remove_folder, run_program};

/// The image's mount point, or the home itself if there is no image.
pub(super) const FOLDER: &str = "home";
const IMAGE: &str = "home.img";
const DRAFT: &str = "home.draft";

const MIB: u64 = 1 << 20;
const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(60);
const UNMOUNT_POLL: Duration = Duration::from_millis(2);

pub(super) struct Home {
    pub(super) folder: PathBuf,
    /// The file system to mount on `folder`.
    pub(super) volume: Option<Volume>,
}

/// An image's file system, as a detached mount.
pub(super) struct Volume {
    pub(super) mount: OwnedFd,
    pub(super) size: u64,
}

impl Home {
    /// Creates or resizes the home as needed. The sandbox must have no processes.
    pub(super) async fn open(guest: &Guest, wanted: Option<Size>) -> Result<Self> {
        let (folder, image) = (guest.folder.join(FOLDER), guest.folder.join(IMAGE));
        let volume = if fs::exists(&image)? { Some(Volume::mount(&image).await?) } else { None };
        let mut home = Self { folder, volume };
        if let Err(error) = home.resize(guest, wanted).await {
            let _ = fs::remove_file(guest.folder.join(DRAFT));
            if wanted.is_some() && home.volume.is_none() {
                return Err(error.context("cannot limit the sandbox's disk"));
            }
            if !is_rootless() {
                tracing::warn!(sandbox = %guest.id, "cannot set the limit on the sandbox's disk: {error}");
            }
        }
        fs::create_dir_all(&home.folder)
            .and_then(|()| chown(home.contents(), Some(guest.uid), Some(guest.uid)))
            .context("cannot make the sandbox's home")?;
        Ok(home)
    }

    /// Copies the contents to a new image of the wanted size. A failure leaves the home unchanged.
    async fn resize(&mut self, guest: &Guest, wanted: Option<Size>) -> Result<()> {
        let present = self.volume.as_ref().map(|volume| volume.size);
        let mut size = wanted.map_or_else(|| default_size(guest), |Size(bytes)| Ok(bytes))? / MIB * MIB;
        // The default size follows the host's free space, so resize to it only when it has doubled.
        if present.is_some_and(|present| if wanted.is_some() { size == present } else { size < 2 * present })
        {
            return Ok(());
        }
        require_support()?;
        let (source, mut _space) = (Some(self.contents()).filter(|source| source.exists()), None);
        if let Some(source) = &source {
            let used = disk_usage(source, "--block-size=1").await?;
            let needed = used.max(disk_usage(source, "--inodes").await? * BYTES_PER_INODE);
            // Never make the image smaller than its contents plus the file system's overhead.
            let fitting = (needed + needed / 4 + MIN_DISK.0 / 2).next_multiple_of(MIB);
            if size < fitting && present.is_some_and(|present| size < present) {
                return Ok(());
            }
            (size, _space) = (size.max(fitting), Some(guest.reserve_disk(used)?));
        }

        let draft = guest.folder.join(DRAFT);
        ext4::format(&draft, size).await?;
        let volume = Volume::mount(&draft).await?;
        // Programs such as `git clone` require an empty folder.
        fs::remove_dir(volume.path().join("lost+found"))?;
        fs::set_permissions(volume.path(), Permissions::from_mode(0o700))?;
        if let Some(source) = &source {
            run_program(Command::new("cp").arg("--archive").arg(source).arg(volume.path())).await?;
            let root = File::open(volume.path())?;
            spawn_blocking(move || rustix::fs::syncfs(root)).await??;
        }
        fs::rename(draft, guest.folder.join(IMAGE))?;
        let was_folder = self.volume.replace(volume).is_none();
        if was_folder && source.is_some() {
            storage::sync(&guest.folder).await?;
            remove_folder(&self.folder).await?;
        }
        Ok(())
    }

    fn contents(&self) -> PathBuf {
        self.volume.as_ref().map_or_else(|| self.folder.join("."), Volume::path)
    }
}

impl Volume {
    async fn mount(image: &Path) -> Result<Self> {
        let file = File::options().read(true).write(true).open(image)?;
        // The loop device keeps the image file open, and so keeps this lock until the image is fully unmounted.
        // Waiting for the lock prevents a second mount while the previous unmount is still in progress.
        let lock = async {
            loop {
                match file.try_lock() {
                    Err(TryLockError::WouldBlock) => sleep(UNMOUNT_POLL).await,
                    locked => return locked.map_err(io::Error::from),
                }
            }
        };
        timeout(UNMOUNT_TIMEOUT, lock).await.context("the sandbox's home is still mounted elsewhere")??;
        let mount = move || {
            let device = LoopDevice::attach(&file).context("there is no loop device")?;
            let context = rustix::mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
            rustix::mount::fsconfig_set_string(&context, "source", &device.path)?;
            // If the host's disk fills up, later writes must fail rather than be lost silently.
            rustix::mount::fsconfig_set_string(&context, "data_err", "abort")?;
            // `discard` returns the space of deleted files to the host, and `noinit_itable` keeps the image
            // sparse.
            for flag in ["discard", "noinit_itable"] {
                rustix::mount::fsconfig_set_flag(&context, flag)?;
            }
            rustix::mount::fsconfig_create(&context)?;
            let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
            let mount = rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
            Ok::<_, Error>(Self { mount, size: file.metadata()?.len() })
        };
        spawn_blocking(mount).await?.context("cannot mount the sandbox's home")
    }

    /// A path to the mount that child processes can use too.
    fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}/.", std::process::id(), self.mount.as_raw_fd()).into()
    }
}

/// Checks that this host can mount images, and so limit the size of a home.
pub(crate) fn require_support() -> Result<()> {
    ensure!(rustix::process::geteuid().is_root() && !is_rootless(), "mounting a file system takes root");
    File::open(loop_device::CONTROL)
        .context("there are no loop devices; load them with: sudo modprobe loop")?;
    MKE2FS.find().map(drop)
}

/// At most half of the free space, so that one sandbox cannot fill the host's disk.
fn default_size(guest: &Guest) -> Result<u64> {
    Ok((storage::free_space(&guest.folder)? / 2).clamp(MIN_DISK.0, DEFAULT_PROCESS_DISK.0))
}

async fn disk_usage(folder: &Path, unit: &str) -> Result<u64> {
    let output = run_program(Command::new("du").args(["--summarize", unit]).arg(folder)).await?;
    Ok(output.split_whitespace().next().unwrap_or_default().parse()?)
}

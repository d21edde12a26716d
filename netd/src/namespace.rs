//! Network namespaces: creating, entering and pinning them, and setting their sysctls.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;

use rustix::fs::{Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, UnmountFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

const THREAD_NAMESPACE: &str = "/proc/thread-self/ns/net";

/// Serialises the mounting and unmounting of the folders that hold pinned namespaces.
static PINNING: Mutex<()> = Mutex::new(());

#[derive(Debug)]
pub struct Namespace(OwnedFd);

impl Namespace {
    /// Creates a namespace, which lasts for as long as a descriptor, socket, process or mount refers to it.
    #[allow(unsafe_code)]
    pub fn new() -> io::Result<Self> {
        let _restore = RestoreNamespace::on_drop()?;
        // SAFETY: `unshare` is unsound only with `CLONE_FILES`, which is not used here.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        Ok(Self(File::open(THREAD_NAMESPACE)?.into()))
    }

    /// Opens a namespace that was pinned at `path`.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let namespace = Self(File::open(path)?.into());
        // After a crash there may be a file with nothing mounted on it.
        namespace.enter(|| Ok(()))?;
        Ok(namespace)
    }

    /// Bind-mounts the namespace at `path`, so that it outlives this process.
    ///
    /// The parent folder is a tmpfs for as long as it holds any pin, so that a new mount namespace can drop all pins
    /// with one unmount.
    pub(crate) fn pin(&self, path: &Path) -> io::Result<()> {
        let (_pinning, folder) = (PINNING.lock(), path.with_file_name(""));
        if !is_mount(&folder) {
            fs::create_dir_all(&folder)?;
            let flags = MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::NOSUID;
            rustix::mount::mount("slots", &folder, "tmpfs", flags, c"mode=700")?;
        }
        File::create(path)?;
        Ok(rustix::mount::mount_bind(format!("/proc/self/fd/{}", self.0.as_raw_fd()), path)?)
    }

    pub(crate) fn unpin(path: &Path) -> io::Result<()> {
        // Unmounting fails if nothing is mounted. If it fails for another reason, removing the file fails too.
        let _ = rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        if let unpinned @ Err(_) = fs::remove_file(path) {
            return ignore_not_found(unpinned);
        }
        let (_pinning, folder) = (PINNING.lock(), path.with_file_name(""));
        if is_mount(&folder) && fs::read_dir(&folder)?.next().is_none() {
            rustix::mount::unmount(&folder, UnmountFlags::DETACH)?;
        }
        Ok(())
    }

    /// Runs `work` on this thread inside the namespace. Sockets and child processes that `work` creates stay in the
    /// namespace.
    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _restore = RestoreNamespace::on_drop()?;
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))?;
        work()
    }

    /// Creates a tap that stays down, for a VMM that needs a network device but must have no network.
    pub fn add_idle_tap(&self) -> io::Result<OwnedFd> {
        self.enter(|| crate::tap::create("idle0", None))
    }

    /// Sets sysctls, each given as (folder under `/proc/sys/net`, name, value). Skips any that this kernel lacks.
    pub(crate) fn set_sysctls(&self, settings: &[(&str, &str, &str)]) -> io::Result<()> {
        // A private mount of procfs is faster. In the shared mount, the dentry cache keeps all namespaces' entries of
        // one name in a single hash chain, which each lookup walks; a private mount's entries are freed with the mount.
        // Mounting needs root, hence the fallback.
        let proc = private_procfs().or_else(|_| File::open("/proc").map(OwnedFd::from))?;
        let write = |group: &[(&str, &str, &str)]| {
            let path = format!("sys/net/{}", group[0].0);
            let folder = rustix::fs::openat(&proc, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            group.iter().try_for_each(|(_, name, value)| {
                let file =
                    rustix::fs::openat(&folder, *name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
                let written = file.and_then(|file| rustix::io::write(file, value.as_bytes()));
                ignore_not_found(written.map(drop).map_err(Into::into))
            })
        };
        self.enter(|| settings.chunk_by(|a, b| a.0 == b.0).map(write).try_for_each(ignore_not_found))
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn private_procfs() -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&context)?;
    Ok(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
}

fn is_mount(folder: &Path) -> bool {
    let [own, above] =
        [folder, &folder.join("..")].map(|folder| fs::metadata(folder).map(|found| found.dev()).ok());
    own != above
}

fn ignore_not_found(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// When dropped, moves the thread back to the network namespace that it was in when the guard was made.
struct RestoreNamespace(File);

impl RestoreNamespace {
    fn on_drop() -> io::Result<Self> {
        File::open(THREAD_NAMESPACE).map(Self)
    }
}

impl Drop for RestoreNamespace {
    fn drop(&mut self) {
        let is_restored = || {
            io::Result::Ok(rustix::fs::fstat(&self.0)?.st_ino == rustix::fs::stat(THREAD_NAMESPACE)?.st_ino)
        };
        if move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).is_err()
            && !is_restored().unwrap_or(false)
        {
            // A thread left in one sandbox's slot would go on to do other sandboxes' work there.
            std::process::abort();
        }
    }
}

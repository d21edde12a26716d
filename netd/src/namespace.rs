//! Network namespaces, held by a descriptor.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;

use rustix::fs::{Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, UnmountFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

const OF_THIS_THREAD: &str = "/proc/thread-self/ns/net";

/// Held while a folder of pins is mounted or unmounted, or may be.
static PINNING: Mutex<()> = Mutex::new(());

#[derive(Debug)]
pub struct Namespace(OwnedFd);

impl Namespace {
    /// A new namespace, which lasts while something holds it.
    #[allow(unsafe_code)]
    pub fn new() -> io::Result<Self> {
        let _home = Home::remember()?;
        // SAFETY: only unsharing the descriptor table can break Rust's rules, and this does not.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        Ok(Self(File::open(OF_THIS_THREAD)?.into()))
    }

    /// Opens a namespace that was pinned at `path`.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let namespace = Self(File::open(path)?.into());
        // After a crash there may be a file with nothing mounted on it.
        namespace.enter(|| Ok(()))?;
        Ok(namespace)
    }

    /// Makes the namespace outlive this process. While its folder has any pin it is a mount of its own, so that a
    /// new mount namespace can be rid of them all in one step.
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
        // It fails where nothing is mounted; where something still is, the removal fails too.
        let _ = rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        if let unpinned @ Err(_) = fs::remove_file(path) {
            return unless_missing(unpinned);
        }
        let (_pinning, folder) = (PINNING.lock(), path.with_file_name(""));
        if is_mount(&folder) && fs::read_dir(&folder)?.next().is_none() {
            rustix::mount::unmount(&folder, UnmountFlags::DETACH)?;
        }
        Ok(())
    }

    /// Runs `work` on this thread inside the namespace. Sockets and children that it makes stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _home = Home::remember()?;
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))?;
        work()
    }

    /// A tap that is down, for a VMM that needs the device and no network.
    pub fn add_idle_tap(&self) -> io::Result<OwnedFd> {
        self.enter(|| crate::tap::create("idle0", None))
    }

    /// Writes settings, each a folder of `/proc/sys/net`, a name and a value, skipping those that this kernel lacks.
    pub(crate) fn tune(&self, settings: &[(&str, &str, &str)]) -> io::Result<()> {
        // The kernel caches every namespace's names there in one chain, which each look-up then walks. Those of a
        // mount of its own go with that mount. Without root, none can be made.
        let proc = own_proc().or_else(|_| File::open("/proc").map(OwnedFd::from))?;
        let write = |group: &[(&str, &str, &str)]| {
            let path = format!("sys/net/{}", group[0].0);
            let folder = rustix::fs::openat(&proc, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            group.iter().try_for_each(|(_, name, value)| {
                let file =
                    rustix::fs::openat(&folder, *name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
                unless_missing(
                    file.and_then(|file| rustix::io::write(file, value.as_bytes()))
                        .map(drop)
                        .map_err(Into::into),
                )
            })
        };
        self.enter(|| settings.chunk_by(|a, b| a.0 == b.0).map(write).try_for_each(unless_missing))
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn own_proc() -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&context)?;
    Ok(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
}

fn is_mount(folder: &Path) -> bool {
    let [own, above] =
        [folder, &folder.join("..")].map(|folder| fs::metadata(folder).map(|found| found.dev()).ok());
    own != above
}

fn unless_missing(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Takes the thread back to the namespace that it came from.
struct Home(File);

impl Home {
    fn remember() -> io::Result<Self> {
        File::open(OF_THIS_THREAD).map(Self)
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        let is_home =
            || io::Result::Ok(rustix::fs::fstat(&self.0)?.st_ino == rustix::fs::stat(OF_THIS_THREAD)?.st_ino);
        if move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).is_err()
            && !is_home().unwrap_or(false)
        {
            // A thread left in one sandbox's slot would go on to do other sandboxes' work there.
            std::process::abort();
        }
    }
}

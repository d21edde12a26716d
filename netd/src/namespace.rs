//! Network namespaces, held by a descriptor.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::mount::UnmountFlags;
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

const OF_THIS_THREAD: &str = "/proc/thread-self/ns/net";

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
        // After a reboot the file is still there, with nothing mounted on it.
        namespace.enter(|| Ok(()))?;
        Ok(namespace)
    }

    /// Makes the namespace outlive this process.
    pub(crate) fn pin(&self, path: &Path) -> io::Result<()> {
        File::create(path)?;
        Ok(rustix::mount::mount_bind(format!("/proc/self/fd/{}", self.0.as_raw_fd()), path)?)
    }

    pub(crate) fn unpin(path: &Path) -> io::Result<()> {
        // It fails where nothing is mounted; where something still is, the removal fails too.
        let _ = rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        match fs::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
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

    /// Writes settings under `/proc/sys/net`, skipping those that this kernel lacks.
    pub(crate) fn tune(&self, settings: &[(&str, &str)]) -> io::Result<()> {
        self.enter(|| {
            settings.iter().try_for_each(|(name, value)| {
                match fs::write(format!("/proc/sys/net/{name}"), value) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                    outcome => outcome,
                }
            })
        })
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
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

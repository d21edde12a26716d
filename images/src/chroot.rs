//! Confines one thread to a folder. The kernel then resolves every path and link inside that folder, so ordinary file
//! operations cannot reach outside it.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::Mode;
use rustix::thread::UnshareFlags;

/// Runs `work` on a new thread that has its own root, working folder and umask. Blocks.
#[allow(unsafe_code)]
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let unshared = || {
        // SAFETY: `unshare` is unsafe only with `CLONE_FILES`, which is not set here.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?;
        rustix::process::umask(Mode::from_raw_mode(0o022));
        work()
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, unshared)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Call this only inside [`on_own_thread`], or it changes the root of the whole process.
pub fn change_root(folder: impl AsFd) -> io::Result<()> {
    rustix::process::fchdir(folder)?;
    Ok(rustix::process::chroot(".")?)
}

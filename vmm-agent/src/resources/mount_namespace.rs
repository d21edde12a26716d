//! Private mount namespaces.

use rustix::mount::MountPropagationFlags;
use rustix::thread::UnshareFlags;

/// Gives the calling thread a mount namespace whose changes do not reach the host's. Safe between fork and exec.
#[allow(unsafe_code)]
pub(crate) fn unshare_mounts() -> rustix::io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsound, and this unshares the mount namespace.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    rustix::mount::mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
}

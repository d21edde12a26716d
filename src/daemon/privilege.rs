//! Drops a role's root privileges.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use porthole_config::settings::UidBlock;
use porthole_runtime::users::{self, is_rootless};
use porthole_wire::Role;
use rustix::fs::Mode;
use rustix::mount::{MountFlags, MountPropagationFlags};
use rustix::thread::{Gid, UnshareFlags, set_no_new_privs};

/// Permanently drops the privileges that `role` does not need. Set-uid programs cannot regain them.
pub(super) fn drop_privileges(role: Role, uids: UidBlock, state: &Path) -> Result<()> {
    // The system calls below affect only the calling thread.
    let threads = fs::read_dir("/proc/self/task")?.count();
    ensure!(threads == 1, "a thread was started before privileges were dropped");
    match (role, is_rootless()) {
        (Role::Host, _) => Ok(()),
        (_, false) => become_user(users::role_uid(role, uids), users::shared_gid(uids), state),
        (_, true) => Ok(users::drop_capabilities().and_then(|()| set_no_new_privs(true))?),
    }
}

fn become_user(id: u32, shared_group: u32, state: &Path) -> Result<()> {
    keep_reachable(state)
        .context("cannot make the state folder reachable without root; move it to /var/lib/porthole")?;
    let advice = || format!("cannot become user {id}; set [host] first_uid to a range that this system has");
    let switched = users::switch_to(id, &[Gid::from_raw(shared_group)]);
    switched.and_then(|()| set_no_new_privs(true)).with_context(advice)
}

/// Keeps the state folder reachable when an ancestor, such as /root, is searchable only by root. In a private
/// mount namespace, this covers that ancestor with a tmpfs, and bind-mounts the state folder back at its path.
#[allow(unsafe_code)]
fn keep_reachable(state: &Path) -> Result<()> {
    let is_closed = |folder: &&Path| fs::metadata(folder).is_ok_and(|folder| folder.mode() & 0o001 == 0);
    let Some(closed) = state.ancestors().skip(1).filter(is_closed).last() else { return Ok(()) };

    // SAFETY: `unshare` is unsafe only with `CLONE_FILES`, which is not set here.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    rustix::mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    let folder = File::open(state)?;
    rustix::mount::mount("tmpfs", closed, "tmpfs", MountFlags::empty(), c"mode=711,size=64k")?;
    let mask = rustix::process::umask(Mode::from_raw_mode(0o066));
    fs::create_dir_all(state)?;
    rustix::process::umask(mask);
    Ok(rustix::mount::mount_bind(format!("/proc/self/fd/{}", folder.as_raw_fd()), state)?)
}

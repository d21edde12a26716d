//! Gives up root.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use porthole_config::settings::UidBlock;
use porthole_runtime::users;
use porthole_runtime::users::has_one_user;
use porthole_wire::Role;
use rustix::fs::Mode;
use rustix::mount::{MountFlags, MountPropagationFlags};
use rustix::thread::{CapabilitySet, CapabilitySets, Gid, Uid, UnshareFlags};

/// Leaves this process what its role needs, for good, and with no way back through a set-uid program.
pub(super) fn give_up(role: Role, uids: UidBlock, state: &Path) -> Result<()> {
    // These calls change one thread only.
    ensure!(
        fs::read_dir("/proc/self/task")?.count() == 1,
        "a thread was started before privileges were given up"
    );
    match (role, has_one_user()) {
        (Role::Host, _) => Ok(()),
        (_, false) => become_user(users::role_uid(role, uids), users::shared_gid(uids), state),
        (_, true) => {
            let none = CapabilitySet::empty();
            rustix::thread::set_capabilities(
                None,
                CapabilitySets { effective: none, permitted: none, inheritable: none },
            )?;
            Ok(rustix::thread::set_no_new_privs(true)?)
        }
    }
}

fn become_user(id: u32, shared_group: u32, state: &Path) -> Result<()> {
    keep_in_reach(state)
        .context("cannot make the state folder reachable without root; move it to /var/lib/porthole")?;
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    let change = || {
        rustix::thread::set_thread_groups(&[Gid::from_raw(shared_group)])?;
        rustix::thread::set_thread_res_gid(gid, gid, gid)?;
        rustix::thread::set_thread_res_uid(uid, uid, uid)?;
        rustix::thread::set_no_new_privs(true)
    };
    change().with_context(|| {
        format!("cannot become user {id}; set [host] first_uid to a range that this system has")
    })
}

/// A state folder may lie inside one that only root can enter, such as /root. For this process alone,
/// that one is then covered by an empty folder that holds just the way down.
#[allow(unsafe_code)]
fn keep_in_reach(state: &Path) -> Result<()> {
    let is_closed = |folder: &&Path| fs::metadata(folder).is_ok_and(|folder| folder.mode() & 0o001 == 0);
    let Some(closed) = state.ancestors().skip(1).filter(is_closed).last() else { return Ok(()) };

    // SAFETY: only unsharing the descriptor table can break Rust's rules, and this does not.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    rustix::mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    let folder = File::open(state)?;
    rustix::mount::mount("tmpfs", closed, "tmpfs", MountFlags::empty(), c"mode=711,size=64k")?;
    let mask = rustix::process::umask(Mode::from_raw_mode(0o066));
    fs::create_dir_all(state)?;
    rustix::process::umask(mask);
    Ok(rustix::mount::mount_bind(format!("/proc/self/fd/{}", folder.as_raw_fd()), state)?)
}

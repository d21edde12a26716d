//! Without root, Porthole runs as root of a user namespace. A keeper process holds that, and the mount
//! namespace in which slots are pinned, so that sandboxes outlive the daemons here too.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use porthole_runtime::users::has_one_user;
use rustix::fs::Access;
use rustix::mount::MountPropagationFlags;
use rustix::process::{Pid, PidfdFlags, Signal};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags};

/// It holds the keeper's process id, and is locked for as long as that runs.
const KEEPER: &str = "keeper.pid";
/// Where the delegated cgroup is mounted.
const CGROUP: &str = "cgroup";

/// Joins the keeper of a state folder, and starts one if there is none. There must be one thread only.
pub(super) fn join(root: &Path) -> Result<()> {
    let join = || {
        let keeper = keeper_of(root)?.map_or_else(|| start_keeper(root), Ok)?;
        let keeper = rustix::process::pidfd_open(keeper, PidfdFlags::empty())?;
        let spaces = ThreadNameSpaceType::USER | ThreadNameSpaceType::MOUNT;
        anyhow::Ok(rustix::thread::move_into_thread_name_spaces(keeper.as_fd(), spaces)?)
    };
    join().context("cannot run without root")
}

/// The slots go with it.
pub(super) fn dismiss(root: &Path) -> Result<()> {
    Ok(keeper_of(root)?.map_or(Ok(()), |keeper| rustix::process::kill_process(keeper, Signal::KILL))?)
}

/// The host's threads go into slots and back, and could not come back to a network that is not this user's.
#[allow(unsafe_code)]
pub(crate) fn leave_network() -> Result<()> {
    if has_one_user() {
        // SAFETY: only unsharing the descriptor table can break Rust's rules, and this does not.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }
            .context("cannot make a network namespace")?;
        // Guests must not inherit the user's keys either. Where this fails, the kernel has none to give them.
        // SAFETY: with no name, it reads no memory.
        unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<u8>()) };
    }
    Ok(())
}

/// The keeper's whole life. Closing its output says that it is ready.
pub(crate) fn keep(root: &Path) -> Result<()> {
    let _ = (rustix::thread::set_name(c"porthole-keeper"), rustix::process::setsid());
    let (mut file, cgroup) =
        (File::options().create(true).append(true).open(root.join(KEEPER))?, delegated_cgroup()?);
    file.try_lock().context("another keeper is starting")?;
    enter_new_namespaces()?;
    fs::create_dir_all(root.join(CGROUP))?;
    rustix::mount::mount_bind(cgroup, root.join(CGROUP)).context("cannot mount the cgroup")?;
    file.set_len(0).and_then(|()| write!(file, "{}", std::process::id()))?;
    std::env::set_current_dir("/")?;
    rustix::stdio::dup2_stderr(File::create("/dev/null")?)?;
    loop {
        std::thread::park();
    }
}

#[allow(unsafe_code)]
pub(crate) fn enter_new_namespaces() -> Result<()> {
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let enter = || -> io::Result<()> {
        // SAFETY: only unsharing the descriptor table can break Rust's rules, and this does not.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS) }?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {gid} 1"))?;
        Ok(rustix::mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
    };
    enter().context(
        "this system lets no ordinary user make a user namespace; use sudo, or see the settings \
         user.max_user_namespaces, kernel.unprivileged_userns_clone and kernel.apparmor_restrict_unprivileged_userns",
    )
}

/// This process's own, if this user may make others below it.
pub(crate) fn delegated_cgroup() -> Result<PathBuf> {
    let [mounts, own] =
        ["mounts", "cgroup"].map(|file| fs::read_to_string(format!("/proc/self/{file}")).unwrap_or_default());
    let own = own.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    let mut cgroups = mounts.lines().filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, place, "cgroup2", ..] => Some(PathBuf::from(format!("{place}{own}"))),
        _ => None,
    });
    cgroups.find(|cgroup| rustix::fs::access(cgroup.join("cgroup.procs"), Access::WRITE_OK).is_ok()).context(
        "no cgroup v2 is delegated to this user; use sudo, or start it with: systemd-run --user --scope --property Delegate=yes porthole up",
    )
}

fn start_keeper(root: &Path) -> Result<Pid> {
    let mut command = Command::new("/proc/self/exe");
    command.arg("keeper").env("PORTHOLE_DIR", root).stdin(Stdio::null()).stdout(Stdio::null());
    let (mut complaints, mut complaint) = (command.stderr(Stdio::piped()).spawn()?.stderr, String::new());
    complaints.iter_mut().try_for_each(|complaints| complaints.read_to_string(&mut complaint).map(drop))?;
    ensure!(complaint.is_empty(), "{}", complaint.trim().trim_start_matches("porthole: "));
    keeper_of(root)?.context("the keeper has ended")
}

fn keeper_of(root: &Path) -> Result<Option<Pid>> {
    let Ok(mut file) = File::open(root.join(KEEPER)) else { return Ok(None) };
    match file.try_lock_shared() {
        Ok(()) => Ok(None),
        Err(TryLockError::WouldBlock) => {
            Ok(io::read_to_string(&mut file)?.parse().ok().and_then(Pid::from_raw))
        }
        Err(TryLockError::Error(error)) => bail!(error),
    }
}

//! Rootless mode, in which Porthole is root only in a user namespace. A *keeper* process holds that namespace open,
//! with the mount namespace in which slots are pinned, so that sandboxes outlive the roles as they do under root.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use porthole_runtime::users::is_rootless;
use rustix::fs::Access;
use rustix::mount::MountPropagationFlags;
use rustix::process::{Pid, PidfdFlags, Signal};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags};

/// The keeper's pid file, which the keeper holds locked while it runs.
const KEEPER_PID_FILE: &str = "keeper.pid";
/// Where in the state folder the keeper mounts the user's delegated cgroup.
const CGROUP: &str = "cgroup";

/// Enters the user and mount namespaces that the state folder's keeper process holds open, starting a keeper if needed.
/// The caller must be single-threaded, or the kernel refuses to change its user namespace.
pub(super) fn join(root: &Path) -> Result<()> {
    let join = || {
        let keeper = keeper_pid(root)?.map_or_else(|| start_keeper(root), Ok)?;
        let keeper = rustix::process::pidfd_open(keeper, PidfdFlags::empty())?;
        let spaces = ThreadNameSpaceType::USER | ThreadNameSpaceType::MOUNT;
        anyhow::Ok(rustix::thread::move_into_thread_name_spaces(keeper.as_fd(), spaces)?)
    };
    join().context("cannot run without root")
}

/// Kills the keeper, which destroys the slots pinned in its mount namespace.
pub(super) fn kill_keeper(root: &Path) -> Result<()> {
    Ok(keeper_pid(root)?.map_or(Ok(()), |keeper| rustix::process::kill_process(keeper, Signal::KILL))?)
}

/// In rootless mode, moves to a new network namespace. The host's threads enter slots and then return, and `setns`
/// cannot return to a network namespace that Porthole's user namespace does not own.
#[allow(unsafe_code)]
pub(crate) fn leave_network() -> Result<()> {
    if is_rootless() {
        // SAFETY: `unshare` is unsafe only with `CLONE_FILES`, which is not set here.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }
            .context("cannot create a network namespace")?;
        // Guests must not inherit the user's session keyring. This call fails only if keyrings are unavailable.
        // SAFETY: with a null name, `keyctl` reads no memory.
        unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<u8>()) };
    }
    Ok(())
}

/// The keeper's main function. The keeper signals that it is ready by closing its standard error.
pub(crate) fn run_keeper(root: &Path) -> Result<()> {
    let _ = (rustix::thread::set_name(c"porthole-keeper"), rustix::process::setsid());
    let (mut file, cgroup) =
        (File::options().create(true).append(true).open(root.join(KEEPER_PID_FILE))?, delegated_cgroup()?);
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
        // SAFETY: `unshare` is unsafe only with `CLONE_FILES`, which is not set here.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS) }?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {gid} 1"))?;
        Ok(rustix::mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
    };
    enter().context(
        "this system does not let ordinary users create a user namespace; use sudo, or see the settings \
         user.max_user_namespaces and kernel.unprivileged_userns_clone. On Ubuntu, install the AppArmor profile \
         /usr/share/doc/porthole/examples/porthole.apparmor",
    )
}

/// Returns this process's cgroup v2 folder, if this user may create cgroups under it.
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
    let (mut stderr, mut error) = (command.stderr(Stdio::piped()).spawn()?.stderr, String::new());
    stderr.iter_mut().try_for_each(|stderr| stderr.read_to_string(&mut error).map(drop))?;
    ensure!(error.is_empty(), "{}", error.trim().trim_start_matches("porthole: "));
    keeper_pid(root)?.context("the keeper process has exited")
}

fn keeper_pid(root: &Path) -> Result<Option<Pid>> {
    let Ok(mut file) = File::open(root.join(KEEPER_PID_FILE)) else { return Ok(None) };
    match file.try_lock_shared() {
        Ok(()) => Ok(None),
        Err(TryLockError::WouldBlock) => {
            Ok(io::read_to_string(&mut file)?.parse().ok().and_then(Pid::from_raw))
        }
        Err(TryLockError::Error(error)) => bail!(error),
    }
}

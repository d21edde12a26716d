//! Carries out a program's `chmod` without the set-id bits. Failing the call would break `tar`, `cp -p` and package
//! managers.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use libc::{c_long, seccomp_notif, seccomp_notif_resp};

/// The calls, with the index of their mode.
pub(super) const CALLS: &[(c_long, usize)] = &[
    (libc::SYS_fchmod, 1),
    (libc::SYS_fchmodat, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, 1),
];

pub(super) fn serve(listener: OwnedFd) -> ! {
    loop {
        // SAFETY: `seccomp_notif` is plain data, which the kernel requires to be zeroed.
        let mut call: seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: this request fills in a `seccomp_notif`.
        if unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) } == 0 {
            let error = perform(&call).err().map_or(0, |error| -error.raw_os_error().unwrap_or(libc::EINVAL));
            let response = seccomp_notif_resp { id: call.id, val: 0, error, flags: 0 };
            // SAFETY: this request reads a `seccomp_notif_resp`.
            unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const response) };
        }
    }
}

fn perform(&seccomp_notif { pid, data, .. }: &seccomp_notif) -> io::Result<()> {
    let (caller, [first, second, third, ..]) = (PathBuf::from(format!("/proc/{pid}")), data.args);
    let descriptor = |number: u64| match number as i32 {
        libc::AT_FDCWD => caller.join("cwd"),
        number => caller.join(format!("fd/{number}")),
    };
    let (path, mode) = match c_long::from(data.nr) {
        libc::SYS_fchmod => (descriptor(first), second),
        libc::SYS_fchmodat => (resolve(&caller, descriptor(first), second)?, third),
        _ => (resolve(&caller, caller.join("cwd"), first)?, second),
    };
    // The file is opened once, so that the checks and the change concern the same file.
    let file = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let metadata = file.metadata()?;
    if !uid_of(&caller).is_some_and(|uid| uid == 0 || uid == metadata.uid()) {
        return Err(io::Error::from_raw_os_error(libc::EPERM));
    }
    let allowed = if metadata.is_dir() { 0o7777 } else { 0o1777 };
    fs::set_permissions(
        format!("/proc/self/fd/{}", file.as_raw_fd()),
        Permissions::from_mode(mode as u32 & allowed),
    )
}

/// The file that the caller means by the path at `address` in its memory.
fn resolve(caller: &Path, start: PathBuf, address: u64) -> io::Result<PathBuf> {
    let mut bytes = [0; libc::PATH_MAX as usize];
    let length = File::open(caller.join("mem"))?.read_at(&mut bytes, address)?;
    let path = CStr::from_bytes_until_nul(&bytes[..length])
        .map_err(|_| io::Error::from_raw_os_error(libc::EFAULT))?;
    let path = Path::new(OsStr::from_bytes(path.to_bytes()));
    Ok(match (path.strip_prefix("/proc/self"), path.strip_prefix("/")) {
        (Ok(own), _) => caller.join(own),
        (_, Ok(absolute)) => caller.join("root").join(absolute),
        _ => start.join(path),
    })
}

/// The user id by which a process accesses files.
fn uid_of(process: &Path) -> Option<u32> {
    let status = String::from_utf8_lossy(&fs::read(process.join("status")).ok()?).into_owned();
    status.lines().find_map(|line| line.strip_prefix("Uid:"))?.split_whitespace().last()?.parse().ok()
}

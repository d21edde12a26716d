//! The system call filter of a `process` sandbox.
//!
//! A file that a guest makes in a mount belongs to the folder's owner on the host. With a set-id bit or a capability,
//! it would give that owner's rights to whoever runs it there. So a guest that has such a mount can set neither.

mod chmod;
mod filter;

use std::sync::mpsc;
use std::{io, thread};

use libc::c_long;

use self::filter::{Rule, errno};

const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;
/// These have the same numbers on every architecture.
const SYS_FCHMODAT2: c_long = 452;
const SYS_SETXATTRAT: c_long = 463;

/// The calls that create a file, with the index of their mode.
const CREATIONS: &[(c_long, usize)] = &[
    (libc::SYS_openat, 3),
    (libc::SYS_mknodat, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_creat, 1),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mknod, 1),
];

const OWNER_CHANGES: &[c_long] = &[
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_setgroups,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
];

/// With `ignores_owners`, changes of owner succeed and do nothing. Package managers need that in a container that has a
/// single id. Call this before any thread starts.
pub(crate) fn install(forbids_set_id: bool, ignores_owners: bool) -> io::Result<()> {
    let always = |action| move |call| Rule { call, only_if: None, action };
    let if_set_id = |action| move |(call, mode)| Rule { call, only_if: Some((mode, SET_ID)), action };
    let mut rules =
        Vec::from_iter(OWNER_CHANGES.iter().copied().filter(|_| ignores_owners).map(always(errno(0))));
    if !forbids_set_id {
        return if ignores_owners {
            filter::install(&rules, libc::SECCOMP_RET_ALLOW).map(drop)
        } else {
            Ok(())
        };
    }
    rules.extend(chmod::CALLS.iter().copied().map(if_set_id(libc::SECCOMP_RET_USER_NOTIF)));
    rules.extend(CREATIONS.iter().copied().map(if_set_id(errno(libc::EPERM))));
    // A filter cannot see these calls' modes. Programs fall back to the older calls.
    rules.extend(
        [libc::SYS_openat2, libc::SYS_io_uring_setup, SYS_FCHMODAT2].map(always(errno(libc::ENOSYS))),
    );
    let set_attribute = [libc::SYS_setxattr, libc::SYS_lsetxattr, libc::SYS_fsetxattr, SYS_SETXATTRAT];
    rules.extend(set_attribute.map(always(errno(libc::EOPNOTSUPP))));
    // An overlay in a nested user namespace would copy a set-id file up into the mount.
    rules.extend([libc::SYS_mount, libc::SYS_fsopen].map(always(errno(libc::EPERM))));

    // This thread starts first, so that it is not filtered itself.
    let (sender, listener) = mpsc::channel();
    thread::Builder::new().spawn(move || listener.recv().map(chmod::serve))?;
    sender.send(filter::install(&rules, errno(libc::ENOSYS))?).map_err(io::Error::other)
}

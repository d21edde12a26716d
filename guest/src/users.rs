//! Finds the user that a program is to run as, and switches a child process to that user.

use std::fs;
use std::io::{self, ErrorKind};
use std::sync::LazyLock;

use porthole_guest::accounts::Account;
use rustix::fs::{Mode, OFlags};
use rustix::thread::{Gid, Uid, UnshareFlags};

/// Whether the guest's user namespace has a single id, as it has when Porthole runs without root.
pub(crate) static HAS_ONE_ID: LazyLock<bool> = LazyLock::new(|| {
    fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.split_whitespace().skip(2).eq(["1"]))
});

/// Resolves `USER[:GROUP]`, or else the helper's own user.
pub(crate) fn look_up(user: Option<&str>) -> io::Result<Account> {
    let own = format!("{}:{}", rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    let [passwd, groups] = ["/etc/passwd", "/etc/group"].map(|file| fs::read(file).unwrap_or_default());
    Account::resolve(
        user.unwrap_or(&own),
        &String::from_utf8_lossy(&passwd),
        &String::from_utf8_lossy(&groups),
    )
}

/// A change of user, prepared before a fork so that the child allocates nothing.
pub(crate) enum Switch {
    Ids {
        uid: Uid,
        gid: Gid,
        extra_gids: Vec<Gid>,
    },
    /// With a single id there is no other user to become. A nested user namespace gives that id the wanted number.
    Renumber {
        uid_map: String,
        gid_map: String,
    },
}

impl Switch {
    /// `None` if the account is the helper's own.
    pub(crate) fn to(account: &Account) -> io::Result<Option<Self>> {
        let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
        if (uid, gid) == (rustix::process::getuid(), rustix::process::getgid()) {
            Ok(None)
        } else if !rustix::process::getuid().is_root() {
            let reason =
                "this sandbox has only one user; one that is created from an image has the image's users";
            Err(io::Error::new(ErrorKind::InvalidInput, reason))
        } else if *HAS_ONE_ID {
            let [uid_map, gid_map] = [account.uid, account.gid].map(|id| format!("{id} 0 1"));
            Ok(Some(Self::Renumber { uid_map, gid_map }))
        } else {
            Ok(Some(Self::Ids {
                uid,
                gid,
                extra_gids: account.extra_gids.iter().copied().map(Gid::from_raw).collect(),
            }))
        }
    }

    /// Only makes system calls, so it is safe between fork and exec.
    #[allow(unsafe_code)]
    pub(crate) fn apply(&self) -> rustix::io::Result<()> {
        match self {
            Self::Ids { uid, gid, extra_gids } => {
                // Programs reopen their streams as /dev/stdout, which takes ownership of the pipe.
                for stream in [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()] {
                    let _ = rustix::fs::fchown(stream, Some(*uid), None);
                }
                rustix::thread::set_thread_groups(extra_gids)?;
                rustix::thread::set_thread_res_gid(*gid, *gid, *gid)?;
                rustix::thread::set_thread_res_uid(*uid, *uid, *uid)
            }
            Self::Renumber { uid_map, gid_map } => {
                // Only a dumpable process owns its files in /proc.
                rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::Dumpable)?;
                // SAFETY: `unshare` is unsafe only with `CLONE_FILES`, which is not set here.
                unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER) }?;
                [(c"/proc/self/uid_map", uid_map), (c"/proc/self/gid_map", gid_map)].into_iter().try_for_each(
                    |(file, map)| {
                        let file = rustix::fs::open(file, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
                        rustix::io::write(file, map.as_bytes()).map(drop)
                    },
                )
            }
        }
    }
}

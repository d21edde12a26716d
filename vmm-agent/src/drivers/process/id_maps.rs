//! User namespaces, and the idmapped mounts that they define.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use porthole_runtime::users;
use porthole_wire::helper::MAX_THREADS;
use rustix::mount::OpenTreeFlags;
use rustix::process::{Resource, Rlimit};
use rustix::thread::{self, CapabilitySets, UnshareFlags};

/// The number of ids that a sandbox with an image has.
pub(super) const CONTAINER_IDS: u32 = 65_536;
/// Inside the range that systemd sets aside for containers, and below the default `[host] first_uid`.
const CONTAINER_RANGES: Range<u32> = 0x1000_0000..0x7000_0000;

/// The host's id for root in the sandbox that has this uid. Two sandboxes may share a range, as they share no file,
/// process or namespace.
pub(super) fn container_root(sandbox_uid: u32) -> u32 {
    let ranges = (CONTAINER_RANGES.end - CONTAINER_RANGES.start) / CONTAINER_IDS;
    CONTAINER_RANGES.start + sandbox_uid % ranges * CONTAINER_IDS
}

/// The lines of a map under which the files of `owner` belong to `guest`, and others keep their ids. The rest of
/// `guest_ids` is left out, so that the guest cannot make a file that the folder's owner does not own.
pub(super) fn mount_map(owner: u32, guest: u32, guest_ids: Range<u32>) -> String {
    let mut holes = [owner..owner + 1, guest_ids];
    holes.sort_by_key(|hole| hole.start);
    let [low, high] = holes;
    let kept = [0..low.start, low.end..high.start, low.end.max(high.end)..u32::MAX];
    let kept = kept
        .into_iter()
        .filter(|ids| !ids.is_empty())
        .map(|ids| format!("{0} {0} {1}\n", ids.start, ids.len()));
    kept.chain([format!("{owner} {guest} 1\n")]).collect()
}

/// Creates a user namespace. Its processes together count against `owner`'s limit on threads. Blocks.
#[allow(unsafe_code)]
pub(super) fn user_namespace(owner: u32, uid_map: &str, gid_map: &str) -> io::Result<OwnedFd> {
    let unshare = move || {
        rustix::process::setrlimit(
            Resource::Nproc,
            Rlimit { current: Some(MAX_THREADS), maximum: Some(MAX_THREADS) },
        )?;
        // Some systems let only a privileged process create a user namespace.
        let capabilities = thread::capabilities(None)?;
        thread::set_keep_capabilities(true)?;
        users::switch_to(owner, &[])?;
        thread::set_capabilities(None, CapabilitySets { effective: capabilities.permitted, ..capabilities })?;
        // SAFETY: `unshare` is unsafe only with `CLONE_FILES`, which is not set here.
        Ok(unsafe { thread::unshare_unsafe(UnshareFlags::NEWUSER) }?)
    };
    // Only a process can create the namespace. This one waits until its input is closed.
    let mut holder = Command::new("cat");
    // SAFETY: between fork and exec, `unshare` only makes system calls.
    let mut holder = unsafe { holder.stdin(Stdio::piped()).pre_exec(unshare) }.spawn()?;
    let file = |name| format!("/proc/{}/{name}", holder.id());
    let mapped = fs::write(file("uid_map"), uid_map).and_then(|()| fs::write(file("gid_map"), gid_map));
    let namespace = mapped.and_then(|()| File::open(file("ns/user")));
    holder.wait().and(namespace).map(OwnedFd::from)
}

/// Returns a detached copy of the mounts at `source`, whose ids on disk are those inside `namespace`.
#[allow(unsafe_code)]
pub(super) fn idmapped(source: impl AsFd, namespace: &OwnedFd) -> io::Result<OwnedFd> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    let tree = rustix::mount::open_tree(source, c"", flags | OpenTreeFlags::AT_RECURSIVE)?;
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_IDMAP,
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: namespace.as_raw_fd() as u64,
    };
    let (flags, size) = (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE, size_of_val(&attributes));
    // SAFETY: `mount_setattr` reads the path and `size` bytes of attributes.
    match unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &raw const attributes,
            size,
        )
    } {
        0 => Ok(tree),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mount_maps_its_owner_to_the_guest_and_no_other_id_of_the_guest() {
        let map = super::mount_map;
        assert_eq!(map(0, 505, 500..600), "1 1 499\n600 600 4294966695\n0 505 1\n");
        assert_eq!(map(700, 500, 500..501), "0 0 500\n501 501 199\n701 701 4294966594\n700 500 1\n");
        assert_eq!(map(550, 500, 500..600), "0 0 500\n600 600 4294966695\n550 500 1\n");
    }
}

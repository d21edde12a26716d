//! The Unix users that roles run as.

use std::fs;
use std::sync::LazyLock;

use porthole_config::settings::UidBlock;
use porthole_wire::Role;
use rustix::thread::{self, CapabilitySet, CapabilitySets, Gid, Uid};

/// The user id, and also the group id, that `role` runs as.
pub fn role_uid(role: Role, block: UidBlock) -> u32 {
    match role {
        _ if is_rootless() => 0,
        Role::Host => 0,
        Role::Control => block.for_roles().start + 1,
        Role::Edge => block.for_roles().start + 2,
        Role::Gateway => block.for_roles().start + 3,
        Role::Tunnel => block.for_roles().start + 4,
    }
}

/// The group that all roles share. Only its members may enter the folder of sockets.
pub fn shared_gid(block: UidBlock) -> u32 {
    if is_rootless() { 0 } else { block.for_roles().start }
}

/// Identifies a process's role by its user id or, where all roles share one user, by its command line.
pub(crate) fn role_of_process(uid: u32, pid: u32, block: UidBlock) -> Option<Role> {
    let mut possible = Role::ALL.into_iter().filter(|role| role_uid(*role, block) == uid);
    if !is_rootless() {
        return possible.next();
    }
    let command = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
    command.split('\0').skip(1).find_map(|word| possible.clone().find(|role| role.name() == word))
}

/// Whether this process is in a user namespace that maps a single user id, as when Porthole was started without root.
/// All roles and sandboxes then share that id.
pub fn is_rootless() -> bool {
    static HAS_ONE: LazyLock<bool> = LazyLock::new(|| {
        fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.split_whitespace().skip(2).eq(["1"]))
    });
    *HAS_ONE
}

/// Makes `id` the calling thread's user and group, and `extra_groups` its other groups. Only makes system calls,
/// so it is safe between fork and exec.
pub fn switch_to(id: u32, extra_groups: &[Gid]) -> rustix::io::Result<()> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_groups(extra_groups)?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)
}

/// Drops the calling thread's capabilities, for rootless mode, which has no other user to switch to. Safe between
/// fork and exec.
pub fn drop_capabilities() -> rustix::io::Result<()> {
    let none = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
}

//! The Unix users that roles run as.

use std::fs;
use std::sync::LazyLock;

use porthole_config::settings::UidBlock;
use porthole_wire::Role;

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

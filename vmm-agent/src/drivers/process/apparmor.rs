//! Ubuntu gives bubblewrap an AppArmor profile that denies its children every capability, so that ordinary users
//! cannot gain any through it. Under that profile, root's helper could not switch to the sandbox's user.

use std::fs;

use porthole_runtime::users::is_rootless;
use rustix::fs::{Mode, OFlags};
use tokio::process::Command;

/// Asks AppArmor to attach no profile to `program`, as `aa-exec` would. The guest then has the restrictions of any
/// ordinary user. Does nothing without root, or if the operator has confined Porthole itself.
#[allow(unsafe_code)]
pub(super) fn exec_unconfined(program: &mut Command) {
    let label = fs::read_to_string("/proc/self/attr/apparmor/current").unwrap_or_default();
    // The profile that lets ordinary users run Porthole has the label `porthole (unconfined)`.
    if is_rootless() || !(label.trim() == "unconfined" || label.trim().ends_with(" (unconfined)")) {
        return;
    }
    let request = || {
        let file = rustix::fs::open(
            c"/proc/thread-self/attr/apparmor/exec",
            OFlags::WRONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        Ok(rustix::io::write(file, b"exec unconfined").map(drop)?)
    };
    // SAFETY: between fork and exec, `request` only makes system calls. It takes no lock and allocates nothing.
    unsafe { program.pre_exec(request) };
}

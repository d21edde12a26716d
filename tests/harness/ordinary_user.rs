//! What a test needs in order to run Porthole without root.

use super::{PORTHOLE, World, eventually, shell};

pub(crate) const USER: u32 = 54_321;

/// A cgroup delegated to the test's user, as systemd would delegate it.
pub(crate) struct Delegated(pub(crate) String);

impl Delegated {
    pub(crate) fn new() -> Self {
        let place = shell("findmnt --noheadings --first-only --types cgroup2 --output TARGET").ok();
        let cgroup = Self(format!("{}/delegated-{}", place.trim(), rustix::thread::gettid().as_raw_pid()));
        shell(&format!(
            "mkdir {0}; cd {0}; chown {USER} . cgroup.procs cgroup.subtree_control cgroup.threads",
            cgroup.0
        ))
        .ok();
        cgroup
    }
}

impl Drop for Delegated {
    fn drop(&mut self) {
        let remove = format!("echo 1 >{0}/cgroup.kill; find {0} -depth -type d -delete", self.0);
        eventually("the cgroup is gone", || shell(&remove).status == 0);
    }
}

/// Gives the test's folder, with a copy of the binary in it, to [`USER`].
pub(crate) fn hand_over(world: &World) {
    shell(&format!("cd {}; cp {PORTHOLE} porthole; chown -R {USER}:{USER} .", world.path("").display())).ok();
}

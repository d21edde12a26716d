//! Freezes every program of a VM, but not the helper, with the cgroup v2 freezer.
//!
//! Unlike SIGSTOP, the freezer is not reported to a program's parent and does not disturb job control.

use std::collections::HashSet;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};

/// The root cgroup cannot be frozen, so its programs are moved into this child cgroup.
const PROGRAMS: &str = "porthole";
/// How long to wait for all processes to freeze. Going on after that is safe: a process that is blocked in the kernel
/// is not reported as frozen, but freezes before it returns to user space.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);
const SETTLE_POLL: Duration = Duration::from_micros(500);

pub(crate) static FREEZER: Freezer = Freezer {
    state: Mutex::new(State { mount: None, frozen: Vec::new(), generation: 0 }),
    thawed: Condvar::new(),
};

pub(crate) struct Freezer {
    state: Mutex<State>,
    thawed: Condvar,
}

struct State {
    /// A detached mount of the cgroup hierarchy, which cannot conflict with the guest's own mounts.
    mount: Option<OwnedFd>,
    /// The cgroups that the helper has frozen. Cgroups that the guest itself has frozen are not listed, and so are
    /// never thawed.
    frozen: Vec<PathBuf>,
    /// Incremented by each freeze.
    generation: u64,
}

/// Thaws the programs when dropped, unless a later freeze has superseded this freeze.
pub(crate) struct Frozen<'a> {
    freezer: &'a Freezer,
    generation: u64,
}

impl Freezer {
    pub(crate) fn freeze(&self) -> io::Result<Frozen<'_>> {
        let mut state = self.lock();
        state.generation += 1;
        if let Err(error) = state.freeze() {
            self.thaw_locked(state);
            return Err(io::Error::other(format!("cannot freeze its programs with cgroup v2: {error}")));
        }
        Ok(Frozen { freezer: self, generation: state.generation })
    }

    pub(crate) fn thaw(&self) {
        self.thaw_locked(self.lock());
    }

    /// Waits until nothing is frozen, and blocks freezes until the result is dropped. Hold it while spawning: a new
    /// child starts in the helper's cgroup, and would escape a freeze.
    pub(crate) fn while_thawed(&self) -> impl Sized {
        self.thawed.wait_while(self.lock(), |state| !state.frozen.is_empty())
    }

    fn thaw_locked(&self, mut state: MutexGuard<'_, State>) {
        for cgroup in state.frozen.drain(..) {
            let _ = fs::write(cgroup.join("cgroup.freeze"), "0");
        }
        self.thawed.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Frozen<'_> {
    pub(crate) fn is_active(&self) -> bool {
        let state = self.freezer.lock();
        state.generation == self.generation && !state.frozen.is_empty()
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let state = self.freezer.lock();
        if state.generation == self.generation {
            self.freezer.thaw_locked(state);
        }
    }
}

impl State {
    fn freeze(&mut self) -> io::Result<()> {
        let mount = self.mount.take().map_or_else(mount_hierarchy, Ok)?;
        let root = PathBuf::from(format!("/proc/self/fd/{}", self.mount.insert(mount).as_raw_fd()));
        fs::create_dir_all(root.join(PROGRAMS))?;
        // Move the processes before freezing, so that they keep running during this slow step.
        let mut seen = HashSet::new();
        move_programs(&root, &mut seen)?;
        for entry in fs::read_dir(&root)? {
            let cgroup = entry?.path();
            if fs::read_to_string(cgroup.join("cgroup.freeze")).is_ok_and(|value| value.trim() == "0") {
                fs::write(cgroup.join("cgroup.freeze"), "1")?;
                self.frozen.push(cgroup);
            }
        }
        // Also move the children that were forked before their parents had been moved.
        let deadline = Instant::now() + SETTLE_TIMEOUT;
        while move_programs(&root, &mut seen)? && Instant::now() < deadline {}

        let is_running = |cgroup: &PathBuf| {
            fs::read_to_string(cgroup.join("cgroup.events")).is_ok_and(|events| events.contains("frozen 0"))
        };
        while self.frozen.iter().any(is_running) && Instant::now() < deadline {
            thread::sleep(SETTLE_POLL);
        }
        Ok(())
    }
}

fn mount_hierarchy() -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen("cgroup2", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&context)?;
    Ok(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
}

/// Moves the root cgroup's programs that are not in `seen` to the `PROGRAMS` cgroup. Returns whether any were moved.
fn move_programs(root: &Path, seen: &mut HashSet<String>) -> io::Result<bool> {
    let mut has_moved = false;
    let pids = fs::read_to_string(root.join("cgroup.procs"))?;
    for pid in pids.lines().filter(|pid| seen.insert(pid.to_string()) && is_program(pid)) {
        match fs::write(root.join(PROGRAMS).join("cgroup.procs"), pid) {
            Ok(()) => has_moved = true,
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(has_moved)
}

/// Whether `pid` is a user process other than the helper. A kernel thread has no `exe` link. A process whose main
/// thread has exited has none either, but is recognised by its other threads.
fn is_program(pid: &str) -> bool {
    let has_threads = || fs::metadata(format!("/proc/{pid}/task")).is_ok_and(|tasks| tasks.nlink() > 3);
    pid != "1" && (fs::read_link(format!("/proc/{pid}/exe")).is_ok() || has_threads())
}

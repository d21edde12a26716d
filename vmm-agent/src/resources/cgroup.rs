//! A sandbox's cgroup (v2). It holds all the guest's processes, and a restarted host finds it again by name.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Access, Mode, OFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::cgroup_v1;
use crate::error::{Context, Result};

const SETTLE_TIMEOUT: Duration = Duration::from_secs(10);
/// Long, because the last process of a `process` sandbox flushes the home's file system as it exits.
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);
/// How often a cgroup's state is polled. Waiting for an event would be slower: the kernel sends at most one event
/// every 10 ms, and a freeze takes far less time.
const SETTLE_POLL: Duration = Duration::from_millis(1);

/// Finds a writable cgroup v2 mount. Without root, that is the delegated subtree.
pub(crate) fn hierarchy() -> Result<PathBuf> {
    // `ip netns exec` gives its children a /sys without the cgroup mount, so look at process 1's mounts too.
    let root = ["self", "1"].into_iter().find_map(writable_mount);
    root.context("no writable cgroup v2 is mounted; mount it with: sudo mount -t cgroup2 none /sys/fs/cgroup")
}

fn writable_mount(process: &str) -> Option<PathBuf> {
    let mounts = fs::read_to_string(format!("/proc/{process}/mounts")).ok()?;
    let mut roots = mounts.lines().filter_map(|line| {
        let [_, path, "cgroup2", options, ..] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
        options.starts_with("rw").then(|| PathBuf::from(format!("/proc/{process}/root{path}")))
    });
    roots.find(|root| rustix::fs::access(root.join("cgroup.procs"), Access::WRITE_OK).is_ok())
}

#[derive(Clone)]
pub(crate) struct Cgroup(PathBuf);

impl Cgroup {
    /// The cgroup is outside the service's own cgroup, so that the sandbox outlives the service.
    pub(crate) fn of(hierarchy: &Path, name: &str) -> Self {
        Self(hierarchy.join(format!("porthole-{name}")))
    }

    pub(crate) fn sibling(&self, purpose: &str) -> Self {
        Self(format!("{}-{purpose}", self.0.display()).into())
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn cpu_time(&self) -> Duration {
        let statistics = fs::read_to_string(self.0.join("cpu.stat")).unwrap_or_default();
        let micros = statistics.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok());
        Duration::from_micros(micros.unwrap_or(0))
    }

    pub(crate) fn create(&self) -> Result<CgroupFd> {
        let folder = fs::create_dir(&self.0).and_then(|()| File::open(&self.0));
        folder.map(CgroupFd).context("cannot make the sandbox's cgroup")
    }

    pub(crate) fn processes(&self) -> Result<Vec<u32>> {
        fs::read_to_string(self.0.join("cgroup.procs"))?.lines().map(|pid| Ok(pid.parse()?)).collect()
    }

    pub(crate) fn is_populated(&self) -> bool {
        self.has_event("populated 1")
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.has_event("frozen 1")
    }

    pub(crate) async fn freeze(&self) -> Result<()> {
        fs::write(self.0.join("cgroup.freeze"), "1").context("cannot freeze the cgroup")?;
        let frozen =
            poll_until(SETTLE_TIMEOUT, || self.is_frozen()).await.context("a process would not freeze");
        if frozen.is_err() {
            self.thaw()?;
        }
        frozen
    }

    pub(crate) fn thaw(&self) -> Result<()> {
        fs::write(self.0.join("cgroup.freeze"), "0").context("cannot thaw the cgroup")
    }

    /// Kills all processes in the cgroup and removes it. A missing cgroup is not an error.
    pub(crate) async fn destroy(&self) -> Result<()> {
        if !self.0.exists() {
            return Ok(());
        }
        fs::write(self.0.join("cgroup.kill"), "1")
            .context("cannot kill the cgroup (this takes Linux 5.14)")?;
        poll_until(EXIT_TIMEOUT, || !self.is_populated()).await.context("a process would not die")?;
        let remove = || cgroup_v1::remove(&self.0) && fs::remove_dir(&self.0).is_ok();
        poll_until(SETTLE_TIMEOUT, remove).await.context("cannot remove the cgroup")
    }

    /// Returns when the cgroup's last process has exited.
    #[allow(unsafe_code)]
    pub(crate) async fn wait_until_empty(&self) -> io::Result<()> {
        let events = File::open(self.0.join("cgroup.events"))?;
        // SAFETY: a `File` keeps its one descriptor open for as long as it is owned.
        let events = unsafe { AsyncFd::register_with_interest(events, Interest::PRIORITY) }?;
        let mut text = [0; 64];
        loop {
            let length = events.get_ref().read_at(&mut text, 0)?;
            if String::from_utf8_lossy(&text[..length]).contains("populated 0") {
                return Ok(());
            }
            events.ready(Interest::PRIORITY).await?.clear_ready();
        }
    }

    fn has_event(&self, line: &str) -> bool {
        fs::read_to_string(self.0.join("cgroup.events")).is_ok_and(|events| events.contains(line))
    }
}

/// An open cgroup folder, through which a new process joins the cgroup.
pub(crate) struct CgroupFd(File);

impl CgroupFd {
    /// Puts the calling process in the cgroup. Moving a process takes up to tens of milliseconds, so where
    /// the kernel supports `CLONE_INTO_CGROUP` the caller exits, and this returns in a child created inside
    /// the cgroup.
    ///
    /// # Safety
    ///
    /// Must be called between fork and exec.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn enter(&self) -> io::Result<()> {
        const INTO_CGROUP: u64 = 1 << 33;
        // SAFETY: `clone_args` is plain data, for which all zeroes is valid.
        let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
        (arguments.flags, arguments.exit_signal, arguments.cgroup) =
            (INTO_CGROUP, libc::SIGCHLD as u64, self.0.as_raw_fd() as u64);
        // SAFETY: with these flags `clone3` is a fork, and the process has only one thread.
        match unsafe { libc::syscall(libc::SYS_clone3, &raw const arguments, size_of_val(&arguments)) } {
            0 => Ok(()),
            // SAFETY: `_exit` runs none of the exit handlers that were inherited through the fork.
            1.. => unsafe { libc::_exit(0) },
            _ => {
                let flags = OFlags::WRONLY | OFlags::CLOEXEC;
                let procs = rustix::fs::openat(&self.0, c"cgroup.procs", flags, Mode::empty())?;
                Ok(rustix::io::write(procs, b"0").map(drop)?)
            }
        }
    }
}

async fn poll_until(limit: Duration, condition: impl Fn() -> bool) -> Result<()> {
    let wait = async {
        while !condition() {
            tokio::time::sleep(SETTLE_POLL).await;
        }
    };
    Ok(tokio::time::timeout(limit, wait).await?)
}

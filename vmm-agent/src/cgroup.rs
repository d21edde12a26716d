//! A sandbox's cgroup: the one handle on all its processes, which any later host process can find.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{Access, Mode, OFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const SETTLE_TIMEOUT: Duration = Duration::from_secs(10);
/// The last process of a `process` sandbox writes out what is cached of its home.
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);
/// The kernel sends at most one notice in 10 ms, and a freeze takes far less.
const SETTLE_POLL: Duration = Duration::from_millis(1);

/// Where cgroup v2 is mounted. Without root, that is the part of it which has been delegated.
pub(crate) fn hierarchy() -> Result<PathBuf> {
    // `ip netns exec` gives its children a bare /sys, but init still has the mount.
    ["self", "1"]
        .into_iter()
        .find_map(|process| {
            let mounts = fs::read_to_string(format!("/proc/{process}/mounts")).ok()?;
            mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
                [_, place, "cgroup2", options, ..] if options.starts_with("rw") => {
                    Some(PathBuf::from(format!("/proc/{process}/root{place}"))).filter(|root| {
                        rustix::fs::access(root.join("cgroup.procs"), Access::WRITE_OK).is_ok()
                    })
                }
                _ => None,
            })
        })
        .context("no writable cgroup v2 is mounted; mount it with: sudo mount -t cgroup2 none /sys/fs/cgroup")
}

#[derive(Clone)]
pub(crate) struct Cgroup(PathBuf);

impl Cgroup {
    /// Beside the service's own cgroup and not inside it, so that the sandbox outlives the service.
    pub(crate) fn of(hierarchy: &Path, name: &str) -> Self {
        Self(hierarchy.join(format!("porthole-{name}")))
    }

    pub(crate) fn beside(&self, purpose: &str) -> Self {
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

    pub(crate) fn create(&self) -> Result<Entrance> {
        fs::create_dir(&self.0)
            .and_then(|()| File::open(&self.0))
            .map(Entrance)
            .context("cannot make the sandbox's cgroup")
    }

    pub(crate) fn processes(&self) -> Result<Vec<u32>> {
        fs::read_to_string(self.0.join("cgroup.procs"))?.lines().map(|pid| Ok(pid.parse()?)).collect()
    }

    pub(crate) fn is_populated(&self) -> bool {
        self.reports("populated 1")
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.reports("frozen 1")
    }

    pub(crate) async fn freeze(&self) -> Result<()> {
        fs::write(self.0.join("cgroup.freeze"), "1").context("cannot freeze the cgroup")?;
        let frozen = settle(SETTLE_TIMEOUT, || self.is_frozen()).await.context("a process would not freeze");
        if frozen.is_err() {
            self.thaw()?;
        }
        frozen
    }

    pub(crate) fn thaw(&self) -> Result<()> {
        fs::write(self.0.join("cgroup.freeze"), "0").context("cannot thaw the cgroup")
    }

    /// Kills whatever is in it and removes it, if it exists.
    pub(crate) async fn destroy(&self) -> Result<()> {
        if !self.0.exists() {
            return Ok(());
        }
        fs::write(self.0.join("cgroup.kill"), "1")
            .context("cannot kill the cgroup (this takes Linux 5.14)")?;
        settle(EXIT_TIMEOUT, || !self.is_populated()).await.context("a process would not die")?;
        settle(SETTLE_TIMEOUT, || crate::limits::remove(self) && fs::remove_dir(&self.0).is_ok())
            .await
            .context("cannot remove the cgroup")
    }

    /// Returns when the last process has gone.
    #[allow(unsafe_code)]
    pub(crate) async fn emptied(&self) -> io::Result<()> {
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

    fn reports(&self, line: &str) -> bool {
        fs::read_to_string(self.0.join("cgroup.events")).is_ok_and(|events| events.contains(line))
    }
}

pub(crate) struct Entrance(File);

impl Entrance {
    /// Returns in a process that is in the cgroup. Moving one there takes up to tens of milliseconds, so where
    /// the kernel lets it the caller ends, and a copy of it that was born there goes on.
    ///
    /// # Safety
    ///
    /// The caller is between fork and exec.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn enter(&self) -> io::Result<()> {
        const INTO_CGROUP: u64 = 1 << 33;
        // SAFETY: `clone_args` is plain data, for which all zeroes is a value.
        let mut wish: libc::clone_args = unsafe { std::mem::zeroed() };
        (wish.flags, wish.exit_signal, wish.cgroup) =
            (INTO_CGROUP, libc::SIGCHLD as u64, self.0.as_raw_fd() as u64);
        // SAFETY: with these flags it is a fork, of a process that has one thread.
        match unsafe { libc::syscall(libc::SYS_clone3, &raw const wish, size_of_val(&wish)) } {
            0 => Ok(()),
            // SAFETY: it runs no handler, and so none of those that the fork has inherited.
            1.. => unsafe { libc::_exit(0) },
            _ => {
                let members = rustix::fs::openat(
                    &self.0,
                    c"cgroup.procs",
                    OFlags::WRONLY | OFlags::CLOEXEC,
                    Mode::empty(),
                )?;
                Ok(rustix::io::write(members, b"0").map(drop)?)
            }
        }
    }
}

async fn settle(limit: Duration, is_settled: impl Fn() -> bool) -> Result<()> {
    let wait = async {
        while !is_settled() {
            tokio::time::sleep(SETTLE_POLL).await;
        }
    };
    Ok(tokio::time::timeout(limit, wait).await?)
}

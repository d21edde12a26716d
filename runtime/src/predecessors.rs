//! Tracks this role's predecessors: the processes that reloads have replaced, and that are still draining.
//!
//! Control must wait for their acknowledgements too, but cannot see a predecessor that has lost its watch stream. So
//! the current process reports them.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use futures_util::future::join_all;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

static RUNNING: LazyLock<watch::Sender<BTreeSet<u32>>> = LazyLock::new(watch::Sender::default);

/// Records these processes as running, without needing a Tokio runtime. The returned future removes each as it exits.
#[allow(unsafe_code)]
pub fn track(pids: Vec<u32>) -> io::Result<impl Future<Output = ()>> {
    let mut processes = Vec::new();
    for pid in pids {
        let process = Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::InvalidInput)?;
        match pidfd_open(process, PidfdFlags::empty()) {
            Err(Errno::SRCH) => {}
            opened => processes.push((pid, opened?)),
        }
    }
    RUNNING.send_replace(processes.iter().map(|(pid, _)| *pid).collect());
    let await_end = async |(pid, pidfd)| {
        // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it is owned.
        let pidfd = unsafe { AsyncFd::<OwnedFd>::register_with_interest(pidfd, Interest::READABLE) }?;
        let _ = pidfd.readable().await?;
        RUNNING.send_modify(|running| _ = running.remove(&pid));
        io::Result::Ok(())
    };
    Ok(async move { drop(join_all(processes.into_iter().map(await_end)).await) })
}

/// The pids of the predecessors that are still running.
pub fn running() -> watch::Receiver<BTreeSet<u32>> {
    RUNNING.subscribe()
}

//! Spawns a guest's first process in its cgroup, network namespace and own session, detached from the host
//! role so that the guest outlives it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use porthole_config::sandbox::Resources;
use porthole_netd::Namespace;
use porthole_runtime::users;
use rustix::fs::{Mode, OFlags};
use rustix::io::FdFlags;
use rustix::thread::{Gid, LinkNameSpaceType};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio::sync::watch;

use crate::error::{Context, Result};
use crate::resources::cgroup::Cgroup;
use crate::resources::limits;

const CONSOLE_TAIL: usize = 4096;

pub(super) struct Confinement<'a> {
    /// Must not exist yet: [`spawn`] creates it.
    pub(super) cgroup: &'a Cgroup,
    pub(super) limits: Resources,
    pub(super) network: &'a Namespace,
    /// If `None`, the process starts as root and must drop its privileges itself.
    pub(super) user: Option<User>,
    /// The process inherits these descriptors, with the same numbers.
    pub(super) descriptors: Vec<OwnedFd>,
    pub(super) after_console: AfterConsole,
}

/// What happens to the process's output once its [`Console`] is dropped.
#[derive(PartialEq, Eq)]
pub(super) enum AfterConsole {
    BreaksPipe,
    /// For Firecracker, which exits on a broken pipe.
    FillsPipe,
}

pub(super) struct User {
    pub(super) id: u32,
    pub(super) extra_groups: Vec<Gid>,
}

#[allow(unsafe_code)]
pub(super) async fn spawn(
    mut command: Command,
    folder: &Path,
    confinement: Confinement<'_>,
) -> Result<Console> {
    let Confinement { cgroup, limits, network, user, descriptors, after_console } = confinement;
    let (cgroup_fd, limits) = (cgroup.create()?, limits::apply(cgroup, limits)?);
    let (network, folder) = (network.as_fd().try_clone_to_owned()?, File::open(folder)?);
    let is_rootless = users::is_rootless();
    let confine = move || {
        // SAFETY: this runs between fork and exec.
        unsafe { cgroup_fd.enter() }?;
        for cgroup in &limits {
            rustix::io::write(cgroup, b"0")?;
        }
        rustix::process::setsid()?;
        rustix::thread::move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
        rustix::process::fchdir(&folder)?;
        for descriptor in &descriptors {
            rustix::io::fcntl_setfd(descriptor, FdFlags::empty())?;
        }
        if user.is_some() && is_rootless {
            users::drop_capabilities()?;
        } else if let Some(User { id, extra_groups }) = &user {
            users::switch_to(*id, extra_groups)?;
        }
        Ok(rustix::thread::set_no_new_privs(true)?)
    };
    // SAFETY: between fork and exec, `confine` only makes system calls. It takes no lock and allocates nothing.
    unsafe { command.pre_exec(confine) };

    let (output, stdout) = io::pipe()?;
    let mut stdout = OwnedFd::from(stdout);
    if after_console == AfterConsole::FillsPipe {
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        stdout = rustix::fs::open(format!("/proc/self/fd/{}", stdout.as_raw_fd()), flags, Mode::empty())?;
    }
    command.env_clear().stdin(Stdio::null()).stderr(stdout.try_clone()?).stdout(stdout);
    // Joining a v1 cgroup can block for tens of milliseconds. Tokio reaps a child whose handle is dropped.
    let spawned = tokio::task::spawn_blocking(move || command.spawn().map(drop)).await?;
    spawned.context("cannot start the sandbox's process")?;
    Ok(Console::listen(pipe::Receiver::from_owned_fd(output.into())?))
}

/// The tail of a guest's boot output. Reading stops when this is dropped, so that a guest cannot fill the
/// host's disk or memory through its console.
pub(crate) struct Console(watch::Receiver<Vec<u8>>);

impl Console {
    fn listen(mut output: pipe::Receiver) -> Self {
        let (tail, console) = watch::channel(Vec::new());
        tokio::spawn(async move {
            let mut chunk = [0; CONSOLE_TAIL];
            loop {
                let length = tokio::select! {
                    Ok(length @ 1..) = output.read(&mut chunk) => length,
                    () = tail.closed() => return,
                };
                tail.send_modify(|tail| {
                    tail.extend_from_slice(&chunk[..length]);
                    tail.drain(..tail.len().saturating_sub(CONSOLE_TAIL));
                });
            }
        });
        Self(console)
    }

    /// Waits for the output to stop, and returns the line that most likely explains a failure.
    pub(crate) async fn failure_line(mut self) -> String {
        for _ in 0..CONSOLE_TAIL {
            if !matches!(tokio::time::timeout(Duration::from_millis(50), self.0.changed()).await, Ok(Ok(())))
            {
                break;
            }
        }
        let tail = String::from_utf8_lossy(&self.0.borrow()).into_owned();
        let line_with = |marker| tail.lines().find(|line| line.contains(marker));
        let line = line_with("porthole-guest:").or(line_with("Kernel panic")).or(tail.trim().lines().last());
        porthole_wire::helper::printable(line.unwrap_or("it printed nothing"))
    }
}

//! The supervisor's handle on a role's process, and the messages that the supervisor sends to the role.
//! Unlike `std::process::Child`, the handle can be serialised for the next supervisor.

use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Result, bail};
use porthole_runtime::StateDir;
use porthole_runtime::drain::RoleReport;
use porthole_wire::{Role, Version};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitOptions};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

use super::generation::Generation;
use super::inherited_fd::{HANDOVER_VARIABLE, InheritedFd, set_inheritable};
use super::ports::Ports;

const MAX_REPORT_BYTES: usize = 64 << 10;

/// The first line of JSON on a supervised role's standard input.
#[derive(Serialize, Deserialize)]
pub(super) struct Startup<S> {
    pub(super) settings: S,
    pub(super) ports: Ports,
    /// Whether the process replaces another in a reload.
    pub(super) is_successor: bool,
}

/// Each line that follows the [`Startup`] on a supervised role's standard input.
#[derive(Serialize, Deserialize)]
pub(super) enum Instruction {
    /// Take the role's lock and start serving.
    #[serde(rename = "Begin")]
    Start,
    /// Replaces `Start` from protocol version 2 on. Lists the pids of the role's old processes that are still draining.
    #[serde(rename = "BeginAfter")]
    StartAfter(Vec<u32>),
    /// Stop accepting work, release the role's lock, and exit after the last connection.
    #[serde(rename = "Retire")]
    Drain,
}

#[derive(Debug, thiserror::Error)]
#[error("the {0} role ended ({1})")]
pub(super) struct Exited(Role, ExitStatus);

impl Exited {
    pub(super) fn is_sigkill(error: &anyhow::Error) -> bool {
        error.downcast_ref().is_some_and(|Self(_, status)| status.signal() == Some(Signal::KILL.as_raw()))
    }
}

/// Dropping the handle kills the process, which is safe because every role tolerates SIGKILL at any moment.
#[derive(Serialize, Deserialize)]
pub(super) struct Child {
    pub(super) role: Role,
    /// `None` once the process has been reaped.
    pid: Option<i32>,
    /// The socket that is the process's standard input. The process exits when this socket is closed.
    #[serde(rename = "lifeline")]
    pub(super) socket: InheritedFd,
}

impl Child {
    #[allow(unsafe_code)]
    pub(super) fn spawn(
        role: Role,
        state: &StateDir,
        generation: &Generation,
        quic_index: u8,
        is_successor: bool,
    ) -> Result<Self> {
        let ports = generation.ports.duplicate_for(role, quic_index)?;
        let mut settings = generation.settings.clone();
        // Only control gets the `[store]` table, whose URL may contain a password.
        if let Some(tables) = settings.as_object_mut().filter(|_| role != Role::Control) {
            tables.remove("store");
        }
        let startup = Startup { settings, ports, is_successor };
        let (line, ports) = (serde_json::to_string(&startup)?, startup.ports);
        let (mut socket, child_end) = UnixStream::pair()?;

        let mut command = Command::new(format!("/proc/self/fd/{}", generation.program.0.as_raw_fd()));
        command.arg0("porthole").args([role.name(), "--supervised"]).env("PORTHOLE_DIR", state.root());
        // The demo logs nothing itself, and its roles should not interrupt it either.
        if !tracing::enabled!(tracing::Level::INFO) && std::env::var_os("PORTHOLE_LOG").is_none() {
            command.env("PORTHOLE_LOG", "error,porthole=warn");
        }
        // A separate process group, so that Ctrl-C reaches only the supervisor.
        command.process_group(0).stdin(OwnedFd::from(child_end)).stdout(Stdio::null());
        for variable in ["PORTHOLE_API_KEY", "NOTIFY_SOCKET", HANDOVER_VARIABLE] {
            command.env_remove(variable);
        }
        // SAFETY: the closure only calls `fcntl`, which is safe between fork and exec.
        unsafe { command.pre_exec(move || set_inheritable(ports.descriptors(), true)) };
        let pid = command.spawn()?.id().try_into().ok();
        drop(command);
        // The write fails only if the process has exited, which the caller learns by waiting for the process.
        let _ = writeln!(socket, "{line}");
        Ok(Self { role, pid, socket: InheritedFd(socket.into()) })
    }

    /// Tells the role to start serving. `predecessors` are pids of the supervisor's children, which may have exited.
    pub(super) fn send_start(&self, generation: &Generation, predecessors: &[u32]) {
        let is_running = |pid: &u32| {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            let status = Pid::from_raw(pid.cast_signed())
                .map(|pid| rustix::process::waitid(WaitId::Pid(pid), options));
            matches!(status, Some(Ok(None)))
        };
        self.send(match generation.version {
            Version::V1 => Instruction::Start,
            _ => Instruction::StartAfter(predecessors.iter().copied().filter(is_running).collect()),
        });
    }

    pub(super) fn send(&self, instruction: Instruction) {
        let _ = rustix::io::write(&self.socket, format!("{}\n", serde_json::json!(instruction)).as_bytes());
    }

    /// Waits for the role to send `awaited`. If the role fails or exits first, the error gives the reason.
    pub(super) async fn wait_for_report(&mut self, awaited: RoleReport) -> Result<()> {
        let socket = UnixStream::from(self.socket.duplicate()?.0);
        socket.set_nonblocking(true)?;
        let (mut socket, mut line) = (tokio::net::UnixStream::from_std(socket)?, Vec::new());
        // Reads a byte at a time, so that later reports stay in the socket for the next call.
        while let (Ok(byte), ..MAX_REPORT_BYTES) = (socket.read_u8().await, line.len()) {
            line.push(byte);
            match (byte == b'\n').then(|| serde_json::from_slice(&std::mem::take(&mut line))) {
                Some(Ok(RoleReport::Failed(reason))) => bail!("{reason}"),
                Some(Ok(report)) if report == awaited => return Ok(()),
                _ => {}
            }
        }
        Err(self.wait_for_exit().await.into())
    }

    /// Waits until the role reports a failure or exits, and returns the reason.
    pub(super) async fn wait_for_failure(&mut self) -> anyhow::Error {
        loop {
            if let Err(reason) = self.wait_for_report(RoleReport::Ready).await {
                return reason;
            }
        }
    }

    /// Waits for the process to exit, and reaps it. Cancel-safe.
    pub(super) async fn wait_for_exit(&mut self) -> Exited {
        let mut children = signal(SignalKind::child()).expect("the runtime handles signals");
        let mut status = None;
        while let Some(pid) = self.pid.and_then(Pid::from_raw) {
            match rustix::process::waitpid(Some(pid), WaitOptions::NOHANG) {
                Ok(None) => _ = children.recv().await,
                reaped => (self.pid, status) = (None, reaped.ok().flatten()),
            }
        }
        Exited(self.role, status.map(|(_, status)| ExitStatus::from_raw(status.as_raw())).unwrap_or_default())
    }

    /// The pid, or `None` once the process has been reaped.
    pub(super) fn id(&self) -> Option<u32> {
        self.pid.map(i32::unsigned_abs)
    }

    pub(super) fn has_exited(&self) -> bool {
        self.pid.is_none()
    }

    pub(super) fn kill(&mut self) {
        if let Some(pid) = self.pid.take().and_then(Pid::from_raw) {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
            let _ = rustix::process::waitpid(Some(pid), WaitOptions::empty());
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

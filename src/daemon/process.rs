//! A role's process, as the supervisor sees it. It can be handed on, which `Child` cannot.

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

use super::descriptor::{Descriptor, bequeath};
use super::generation::Generation;
use super::ports::Ports;

const MAX_WORD_BYTES: usize = 64 << 10;

/// The first line that a role reads.
#[derive(Serialize, Deserialize)]
pub(super) struct Briefing<S> {
    pub(super) settings: S,
    pub(super) ports: Ports,
    pub(super) is_successor: bool,
}

/// The further lines.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Begin,
    /// Since version 2: the same, with the ids of the role's replaced processes that still run.
    BeginAfter(Vec<u32>),
    Retire,
}

#[derive(Debug, thiserror::Error)]
#[error("the {0} role ended ({1})")]
pub(super) struct Ended(Role, ExitStatus);

impl Ended {
    pub(super) fn is_a_kill(error: &anyhow::Error) -> bool {
        error.downcast_ref().is_some_and(|Self(_, status)| status.signal() == Some(Signal::KILL.as_raw()))
    }
}

/// Dropping it kills it: every role is built to be killed at any moment.
#[derive(Serialize, Deserialize)]
pub(super) struct Process {
    pub(super) role: Role,
    /// Until it has been reaped.
    pid: Option<i32>,
    /// Its standard input. It ends when this is closed.
    pub(super) lifeline: Descriptor,
}

impl Process {
    #[allow(unsafe_code)]
    pub(super) fn spawn(
        role: Role,
        state: &StateDir,
        generation: &Generation,
        lane: u8,
        is_successor: bool,
    ) -> Result<Self> {
        let ports = generation.ports.share_of(role, lane)?;
        let mut settings = generation.settings.clone();
        // It may hold the store's password.
        if let Some(tables) = settings.as_object_mut().filter(|_| role != Role::Control) {
            tables.remove("store");
        }
        let briefing = Briefing { settings, ports, is_successor };
        let (line, ports) = (serde_json::to_string(&briefing)?, briefing.ports);
        let (mut lifeline, theirs) = UnixStream::pair()?;

        let mut command = Command::new(format!("/proc/self/fd/{}", generation.program.0.as_raw_fd()));
        command.arg0("porthole").args([role.name(), "--supervised"]).env("PORTHOLE_DIR", state.root());
        // In a group of its own, so that Ctrl-C reaches the supervisor alone.
        command.process_group(0).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        for variable in ["PORTHOLE_API_KEY", "NOTIFY_SOCKET", super::reload::HANDOVER] {
            command.env_remove(variable);
        }
        // SAFETY: between fork and exec, this only makes system calls.
        unsafe { command.pre_exec(move || bequeath(ports.descriptors(), true)) };
        let pid = command.spawn()?.id().try_into().ok();
        drop(command);
        // One that has ended already is found out by waiting for it.
        let _ = writeln!(lifeline, "{line}");
        Ok(Self { role, pid, lifeline: Descriptor(lifeline.into()) })
    }

    /// `predecessors` are children of this process, of which some may have ended.
    pub(super) fn begin(&self, generation: &Generation, predecessors: &[u32]) {
        let is_running = |pid: &u32| {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            let status = Pid::from_raw(pid.cast_signed())
                .map(|pid| rustix::process::waitid(WaitId::Pid(pid), options));
            matches!(status, Some(Ok(None)))
        };
        self.order(match generation.version {
            Version::V1 => Order::Begin,
            _ => Order::BeginAfter(predecessors.iter().copied().filter(is_running).collect()),
        });
    }

    pub(super) fn order(&self, order: Order) {
        let _ = rustix::io::write(&self.lifeline, format!("{}\n", serde_json::json!(order)).as_bytes());
    }

    /// Fails if it ends first, with its reason.
    pub(super) async fn says(&mut self, awaited: RoleReport) -> Result<()> {
        let lifeline = UnixStream::from(self.lifeline.duplicate()?.0);
        lifeline.set_nonblocking(true)?;
        let (mut lifeline, mut line) = (tokio::net::UnixStream::from_std(lifeline)?, Vec::new());
        // A byte at a time, so that a later word stays where it is.
        while let (Ok(byte), ..MAX_WORD_BYTES) = (lifeline.read_u8().await, line.len()) {
            line.push(byte);
            match (byte == b'\n').then(|| serde_json::from_slice(&std::mem::take(&mut line))) {
                Some(Ok(RoleReport::Failed(reason))) => bail!("{reason}"),
                Some(Ok(word)) if word == awaited => return Ok(()),
                _ => {}
            }
        }
        Err(self.ending().await.into())
    }

    /// Why it has ended, or is about to.
    pub(super) async fn downfall(&mut self) -> anyhow::Error {
        loop {
            if let Err(reason) = self.says(RoleReport::Ready).await {
                return reason;
            }
        }
    }

    /// How it has ended. Safe to cancel.
    pub(super) async fn ending(&mut self) -> Ended {
        let mut children = signal(SignalKind::child()).expect("the runtime handles signals");
        let mut status = None;
        while let Some(pid) = self.pid.and_then(Pid::from_raw) {
            match rustix::process::waitpid(Some(pid), WaitOptions::NOHANG) {
                Ok(None) => _ = children.recv().await,
                reaped => (self.pid, status) = (None, reaped.ok().flatten()),
            }
        }
        Ended(self.role, status.map(|(_, status)| ExitStatus::from_raw(status.as_raw())).unwrap_or_default())
    }

    /// `None` once it has ended.
    pub(super) fn id(&self) -> Option<u32> {
        self.pid.map(i32::unsigned_abs)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.pid.is_none()
    }

    pub(super) fn kill(&mut self) {
        if let Some(pid) = self.pid.take().and_then(Pid::from_raw) {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
            let _ = rustix::process::waitpid(Some(pid), WaitOptions::empty());
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

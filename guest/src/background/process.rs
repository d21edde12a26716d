//! One background process: its input, its exit, and the connections that read its output.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use porthole_helper_protocol::{
    Followed, Frame, ProcessInfo, ProcessSelector, Program, Reply, Terminal, WindowSize,
};
use rustix::process::{Pid, Signal};

use super::output::{FollowerId, Output};
use crate::children::Children;
use crate::frames::{send, send_json};
use crate::running::{Running, forward_input};
use crate::terminal;

/// How long a signal's sender waits for the process to exit, so that the response can show the exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a process waits for a follower that reads nothing, before that follower is cut off.
const FOLLOWER_TIMEOUT: Duration = Duration::from_secs(60);

/// What a job says about any program that it starts.
pub(crate) struct Launcher<'a> {
    pub(crate) children: &'a Children,
    /// Has no command yet.
    pub(crate) program: Program,
    pub(crate) own_env: BTreeMap<String, String>,
    pub(crate) terminal: Option<Terminal>,
    pub(crate) timeout_seconds: Option<u64>,
}

pub(super) struct NewProcess {
    pub(super) id: String,
    pub(super) command: Vec<String>,
    pub(super) tag: Option<String>,
    pub(super) has_input: bool,
    /// Whether the caller goes on to [`Process::follow_from_start`].
    pub(super) is_followed: bool,
}

pub(super) struct Process {
    id: String,
    pid: Pid,
    command: Vec<String>,
    env: BTreeMap<String, String>,
    cwd: Option<String>,
    tag: Option<String>,
    has_terminal: bool,
    started_millis: i64,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// Stays open when a client detaches, so that detaching is not an end of input.
    input: Option<Arc<File>>,
    output: Output,
    exit_status: Option<u8>,
}

impl Process {
    pub(super) fn start(new: NewProcess, launcher: Launcher<'_>) -> io::Result<Arc<Self>> {
        let NewProcess { id, command, tag, has_input, is_followed } = new;
        let Launcher { children, program, own_env, terminal, timeout_seconds } = launcher;
        let (cwd, program) = (program.cwd.clone(), Program { command: command.clone(), ..program });
        let (mut running, input) = Running::start(children, program, terminal, timeout_seconds)?;
        let input = (has_input || running.has_terminal).then(|| Arc::new(input));
        let mut output = Output::default();
        if is_followed {
            output.add_follower();
        }
        let process = Arc::new(Self {
            id,
            pid: running.pid,
            command,
            env: own_env,
            cwd,
            tag,
            has_terminal: running.has_terminal,
            started_millis: SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .map_or(0, |time| time.as_millis() as i64),
            state: Mutex::new(State { input, output, exit_status: None }),
            changed: Condvar::new(),
        });
        let own = Arc::clone(&process);
        let collect = move || {
            let keep = |frame| {
                own.keep(frame);
                Ok(())
            };
            let status = running.read_until_exit(None, keep).unwrap_or(u8::MAX);
            own.change(|state| (state.exit_status, state.input) = (Some(status), None));
            running.discard_output()
        };
        let kill = |_: &io::Error| _ = rustix::process::kill_process_group(process.pid, Signal::KILL);
        thread::Builder::new().spawn(collect).inspect_err(kill)?;
        Ok(process)
    }

    pub(super) fn has_exited(&self) -> bool {
        self.lock().exit_status.is_some()
    }

    pub(super) fn matches(&self, selector: &ProcessSelector) -> bool {
        match selector {
            ProcessSelector::Id(id) => self.id == *id,
            ProcessSelector::Pid(pid) => self.pid() == *pid && !self.has_exited(),
            ProcessSelector::Tag(tag) => self.tag.as_ref() == Some(tag) && !self.has_exited(),
        }
    }

    pub(super) fn info(&self) -> ProcessInfo {
        let state = self.lock();
        ProcessInfo {
            id: self.id.clone(),
            pid: self.pid(),
            command: self.command.clone(),
            env: self.env.clone(),
            cwd: self.cwd.clone(),
            tag: self.tag.clone(),
            has_terminal: self.has_terminal,
            started_millis: self.started_millis,
            exit_status: state.exit_status,
            dropped_bytes: state.output.start(),
        }
    }

    pub(super) fn signal(&self, signal: i32) -> io::Result<()> {
        let (signal, state) = (Signal::from_named_raw(signal).ok_or(ErrorKind::InvalidInput)?, self.lock());
        // After the exit, the number may belong to another process.
        if state.exit_status.is_none() {
            let _ = rustix::process::kill_process_group(self.pid, signal);
        }
        if matches!(signal, Signal::KILL | Signal::TERM) {
            drop(self.changed.wait_timeout_while(state, EXIT_TIMEOUT, |state| state.exit_status.is_none()));
        }
        Ok(())
    }

    pub(super) fn write(&self, mut bytes: impl Read) -> io::Result<()> {
        io::copy(&mut bytes, &mut &*self.input()?).map(drop)
    }

    pub(super) fn close_input(&self) -> io::Result<()> {
        if self.has_terminal {
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                "a terminal's input cannot be closed: send Ctrl-D",
            ));
        }
        self.lock().input = None;
        Ok(())
    }

    pub(super) fn resize(&self, size: WindowSize) -> io::Result<()> {
        if !self.has_terminal {
            return Err(io::Error::new(ErrorKind::InvalidInput, "the process has no terminal"));
        }
        self.input().map(|input| terminal::resize(&input, size))
    }

    pub(super) fn follow_from_start(self: Arc<Self>, host: &TcpStream) -> io::Result<()> {
        self.follow(host, FollowerId::default())
    }

    pub(super) fn follow_from_now(self: Arc<Self>, host: &TcpStream) -> io::Result<()> {
        let follower = self.lock().output.add_follower();
        self.follow(host, follower)
    }

    /// Sends the kept output and what follows, and passes on input, until the process exits or the host hangs up.
    pub(super) fn attach(self: Arc<Self>, host: &TcpStream) -> io::Result<()> {
        let (is_detached, from_host) = (Arc::<AtomicBool>::default(), host.try_clone()?);
        let (own, detach, input) = (Arc::clone(&self), Arc::clone(&is_detached), self.input());
        thread::Builder::new().spawn(move || {
            input.into_iter().for_each(|input| forward_input(&from_host, &input, own.has_terminal));
            let _ = io::copy(&mut &from_host, &mut io::sink());
            own.change(|_| detach.store(true, Ordering::SeqCst));
        })?;
        send(host, &self.send_kept_output(host, Some(&is_detached))?)
    }

    /// Returns the last frame to send. With `is_detached`, waits for more output until that is set. A reader that falls
    /// behind misses the output that is no longer kept, and never slows the process.
    pub(super) fn send_kept_output(
        &self,
        host: &TcpStream,
        is_detached: Option<&AtomicBool>,
    ) -> io::Result<Frame> {
        send(host, &Frame::Stdout(Vec::new()))?;
        let (mut position, end) =
            (0, if is_detached.is_some() { u64::MAX } else { self.lock().output.end() });
        let is_following = || is_detached.is_some_and(|is_detached| !is_detached.load(Ordering::SeqCst));
        loop {
            let state = self.wait_while(|state| {
                position == state.output.end() && state.exit_status.is_none() && is_following()
            });
            let Some((frame, next)) = state.output.read_at(position).filter(|_| position < end) else {
                let exit_status = state.exit_status.filter(|_| position == state.output.end());
                return Ok(exit_status.map_or(Frame::Reply(Reply::Done), Frame::Exit));
            };
            drop(state);
            send(host, &frame)?;
            position = next;
        }
    }

    fn follow(self: Arc<Self>, host: &TcpStream, follower: FollowerId) -> io::Result<()> {
        let own = Arc::clone(&self);
        let remove_on_hang_up = host.try_clone().and_then(|mut from_host| {
            thread::Builder::new().spawn(move || {
                let _ = io::copy(&mut from_host, &mut io::sink());
                own.change(|state| state.output.remove_follower(follower));
            })
        });
        let outcome = remove_on_hang_up.and_then(|_| self.send_all_output(host, follower));
        self.change(|state| state.output.remove_follower(follower));
        outcome
    }

    fn send_all_output(&self, host: &TcpStream, follower: FollowerId) -> io::Result<()> {
        send_json(host, &Followed { pid: self.pid(), has_terminal: self.has_terminal })?;
        loop {
            let mut state = self.wait_while(|state| {
                state.output.position_of(follower) == Some(state.output.end()) && state.exit_status.is_none()
            });
            let frame = state.output.read_next(follower);
            let exit_status = state.exit_status.filter(|_| state.output.position_of(follower).is_some());
            drop(state);
            match (frame, exit_status) {
                (Some(frame), _) => {
                    self.changed.notify_all();
                    send(host, &frame)?
                }
                (None, Some(status)) => return send(host, &Frame::Exit(status)),
                (None, None) => {
                    let reason = "the output was not read for a minute, and the process has gone on without its reader";
                    return send(
                        host,
                        &Frame::Failure(io::Error::new(ErrorKind::ResourceBusy, reason).into()),
                    );
                }
            }
        }
    }

    fn keep(&self, frame: Frame) {
        self.change(|state| state.output.push(frame));
        let trimmed =
            self.changed.wait_timeout_while(self.lock(), FOLLOWER_TIMEOUT, |state| !state.output.trim());
        trimmed.unwrap_or_else(PoisonError::into_inner).0.output.force_trim();
    }

    fn pid(&self) -> u32 {
        self.pid.as_raw_pid().unsigned_abs()
    }

    fn input(&self) -> io::Result<Arc<File>> {
        let closed = || io::Error::new(ErrorKind::InvalidInput, "the process's stdin is not open");
        self.lock().input.clone().ok_or_else(closed)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    fn wait_while(&self, condition: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        self.changed.wait_while(self.lock(), condition).unwrap_or_else(PoisonError::into_inner)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

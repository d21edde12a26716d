//! Background processes: programs that outlive the connection that started them, and whose latest output is kept.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use porthole_helper_protocol::{Frame, MAX_FROM_GUEST, ProcessInfo, ProcessOperation, Reply};
use rustix::process::{Pid, Signal};

use crate::frames::{finish, finish_operation, send, send_json};
use crate::running::{Running, forward_input};

/// The output that is kept for each process.
const MAX_KEPT_BYTES: usize = 1 << 20;
/// Output that alternates between the two streams takes a chunk for each write.
const MAX_KEPT_CHUNKS: usize = 16 * 1024;
const MAX_RUNNING: usize = 256;
/// Beyond this many, the processes that started first are forgotten.
const MAX_EXITED: usize = 64;
/// How long a signal's sender waits for the process to exit, so that the response can show the exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

static PROCESSES: Mutex<Vec<Arc<Process>>> = Mutex::new(Vec::new());

struct Process {
    id: String,
    pid: Pid,
    command: Vec<String>,
    has_terminal: bool,
    started_millis: i64,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Open until the process exits, so that detaching is not an end of input.
    input: Option<Arc<File>>,
    chunks: VecDeque<Chunk>,
    /// The number of bytes that the process has written.
    written: u64,
    exit_status: Option<u8>,
}

struct Chunk {
    /// The position of the first byte in the process's whole output.
    offset: u64,
    is_stderr: bool,
    bytes: Vec<u8>,
}

pub(crate) fn serve(
    host: &TcpStream,
    operation: ProcessOperation,
    start: impl FnOnce(Vec<String>) -> io::Result<(Running, File)>,
) -> io::Result<()> {
    let outcome = match operation {
        ProcessOperation::Start { id, command } => {
            Process::start(id, command, start).and_then(|process| send_json(host, &process.info()))
        }
        ProcessOperation::List => {
            let all = Vec::from_iter(lock(&PROCESSES).iter().map(|process| process.info()));
            send_json(host, &all)
        }
        ProcessOperation::Show { id } => find(&id).and_then(|process| send_json(host, &process.info())),
        ProcessOperation::Signal { id, signal } => find(&id)
            .and_then(|process| process.signal(signal).and_then(|()| send_json(host, &process.info()))),
        ProcessOperation::Output { id, follow } => match find(&id) {
            Ok(process) if follow => return process.attach(host),
            Ok(process) => return finish(host, &process.send_output(host, None)?),
            Err(error) => Err(error),
        },
    };
    finish_operation(host, outcome)
}

fn find(id: &str) -> io::Result<Arc<Process>> {
    let found = lock(&PROCESSES).iter().find(|process| process.id == id).cloned();
    found.ok_or_else(|| io::Error::new(ErrorKind::NotFound, format!("the sandbox has no process {id:?}")))
}

impl Process {
    fn start(
        id: String,
        command: Vec<String>,
        start: impl FnOnce(Vec<String>) -> io::Result<(Running, File)>,
    ) -> io::Result<Arc<Self>> {
        let mut all = lock(&PROCESSES);
        let has_exited = |process: &Arc<Self>| lock(&process.state).exit_status.is_some();
        let exited = all.iter().filter(|process| has_exited(process)).count();
        if all.len() - exited >= MAX_RUNNING {
            let message = format!("the sandbox runs {MAX_RUNNING} background processes, which is the limit");
            return Err(io::Error::new(ErrorKind::ResourceBusy, message));
        }
        all.extract_if(.., |process| has_exited(process))
            .take(exited.saturating_sub(MAX_EXITED))
            .for_each(drop);

        // A missing program is a fault in the request, and not a missing resource.
        let (mut running, input) =
            start(command.clone()).map_err(|error| io::Error::new(ErrorKind::InvalidInput, error))?;
        let process = Arc::new(Self {
            id,
            pid: running.pid,
            command,
            has_terminal: running.has_terminal,
            started_millis: SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .map_or(0, |time| time.as_millis() as i64),
            state: Mutex::new(State { input: Some(Arc::new(input)), ..State::default() }),
            changed: Condvar::new(),
        });
        let own = Arc::clone(&process);
        let collect = move || {
            let keep = |frame| {
                own.change(|state| state.keep(frame));
                Ok(())
            };
            let status = running.read_until_exit(None, keep).unwrap_or(u8::MAX);
            own.change(|state| (state.exit_status, state.input) = (Some(status), None));
            running.discard_output()
        };
        let kill = |_: &io::Error| _ = rustix::process::kill_process_group(process.pid, Signal::KILL);
        thread::Builder::new().spawn(collect).inspect_err(kill)?;
        all.push(Arc::clone(&process));
        Ok(process)
    }

    fn info(&self) -> ProcessInfo {
        let state = lock(&self.state);
        ProcessInfo {
            id: self.id.clone(),
            pid: self.pid.as_raw_pid().unsigned_abs(),
            command: self.command.clone(),
            has_terminal: self.has_terminal,
            started_millis: self.started_millis,
            exit_status: state.exit_status,
            dropped_bytes: state.chunks.front().map_or(0, |chunk| chunk.offset),
        }
    }

    fn signal(&self, signal: i32) -> io::Result<()> {
        let (signal, state) =
            (Signal::from_named_raw(signal).ok_or(ErrorKind::InvalidInput)?, lock(&self.state));
        // After the exit, the number may belong to another process.
        if state.exit_status.is_none() {
            let _ = rustix::process::kill_process_group(self.pid, signal);
        }
        if matches!(signal, Signal::KILL | Signal::TERM) {
            drop(self.changed.wait_timeout_while(state, EXIT_TIMEOUT, |state| state.exit_status.is_none()));
        }
        Ok(())
    }

    /// Follows the output and passes on input, until the process exits or the host hangs up.
    fn attach(self: Arc<Self>, host: &TcpStream) -> io::Result<()> {
        let (is_detached, from_host) = (Arc::<AtomicBool>::default(), host.try_clone()?);
        let (own, detach, input) =
            (Arc::clone(&self), Arc::clone(&is_detached), lock(&self.state).input.clone());
        thread::Builder::new().spawn(move || {
            input.into_iter().for_each(|input| forward_input(&from_host, &input, own.has_terminal));
            let _ = io::copy(&mut &from_host, &mut io::sink());
            own.change(|_| detach.store(true, Ordering::SeqCst));
        })?;
        send(host, &self.send_output(host, Some(&is_detached))?)
    }

    /// Returns the last frame to send. With `is_detached`, waits for more output until that is set. A reader that falls
    /// behind misses the output that is no longer kept, and never slows the process.
    fn send_output(&self, host: &TcpStream, is_detached: Option<&AtomicBool>) -> io::Result<Frame> {
        send(host, &Frame::Stdout(Vec::new()))?;
        let (mut position, end) =
            (0, if is_detached.is_some() { u64::MAX } else { lock(&self.state).written });
        let is_following = || is_detached.is_some_and(|is_detached| !is_detached.load(Ordering::SeqCst));
        loop {
            let must_wait = |state: &mut State| {
                position == state.written && state.exit_status.is_none() && is_following()
            };
            let state =
                self.changed.wait_while(lock(&self.state), must_wait).unwrap_or_else(PoisonError::into_inner);
            let Some((frame, next)) = state.read_at(position).filter(|_| position < end) else {
                let exit_status = state.exit_status.filter(|_| position == state.written);
                return Ok(exit_status.map_or(Frame::Reply(Reply::Done), Frame::Exit));
            };
            drop(state);
            send(host, &frame)?;
            position = next;
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.changed.notify_all();
    }
}

impl State {
    fn keep(&mut self, frame: Frame) {
        let is_stderr = matches!(frame, Frame::Stderr(_));
        let (Frame::Stdout(bytes) | Frame::Stderr(bytes)) = &frame else { return };
        match self.chunks.back_mut() {
            Some(last) if last.is_stderr == is_stderr && last.bytes.len() + bytes.len() <= MAX_FROM_GUEST => {
                last.bytes.extend(bytes)
            }
            _ => self.chunks.push_back(Chunk { offset: self.written, is_stderr, bytes: bytes.clone() }),
        }
        self.written += bytes.len() as u64;
        while self.chunks.len() > MAX_KEPT_CHUNKS
            || self.written - self.chunks[0].offset > MAX_KEPT_BYTES as u64
        {
            self.chunks.pop_front();
        }
    }

    /// The first output that is kept at or after `position`, and the position after it.
    fn read_at(&self, position: u64) -> Option<(Frame, u64)> {
        let end = |chunk: &Chunk| chunk.offset + chunk.bytes.len() as u64;
        let chunk = self.chunks.get(self.chunks.partition_point(|chunk| end(chunk) <= position))?;
        let bytes = chunk.bytes[position.saturating_sub(chunk.offset) as usize..].to_vec();
        Some((if chunk.is_stderr { Frame::Stderr(bytes) } else { Frame::Stdout(bytes) }, end(chunk)))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

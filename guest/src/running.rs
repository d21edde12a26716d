//! A program that a job has started: its pipes or terminal, its timeout, and the reading of its output.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use porthole_helper_protocol::{Frame, MAX_FROM_GUEST, MAX_TO_GUEST, Program, TIMED_OUT, Terminal};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal};

use crate::children::Children;
use crate::terminal;

/// An upper bound on the output that a pseudo-terminal can still hold when its program exits.
const TERMINAL_BUFFER: usize = 128 * 1024;

/// An open output of the program, and the constructor of the frames that carry its data.
type Output = (File, fn(Vec<u8>) -> Frame);

pub(crate) struct Running {
    /// Also the id of the program's process group.
    pub(crate) pid: Pid,
    pub(crate) has_terminal: bool,
    outputs: Vec<Output>,
    exit: PipeReader,
    has_timed_out: Arc<AtomicBool>,
    /// Dropping this cancels the timeout.
    _timer: mpsc::Sender<()>,
}

impl Running {
    /// Also returns the helper's end of the program's input.
    pub(crate) fn start(
        children: &Children,
        mut program: Program,
        terminal: Option<Terminal>,
        timeout_seconds: Option<u64>,
    ) -> io::Result<(Self, File)> {
        let (input, outputs, stdio) = open_streams(terminal.as_ref())?;
        let has_terminal = terminal.is_some();
        program.env.extend(terminal.map(|terminal| ("TERM".into(), terminal.kind)));
        let (pid, exit) = children.spawn(&program, stdio)?;

        let (has_timed_out, (timer, cancelled)) = (Arc::<AtomicBool>::default(), mpsc::channel());
        if let Some(timeout) = timeout_seconds.map(Duration::from_secs) {
            let has_timed_out = Arc::clone(&has_timed_out);
            let kill = move || _ = rustix::process::kill_process_group(pid, Signal::KILL);
            let expire = move || {
                if cancelled.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
                    has_timed_out.store(true, Ordering::SeqCst);
                    kill();
                }
            };
            thread::Builder::new().spawn(expire).inspect_err(|_| kill())?;
        }
        Ok((Self { pid, has_terminal, outputs, exit, has_timed_out, _timer: timer }, input))
    }

    /// Passes the program's output to `sink`, and returns its exit status. This ends when the program exits and not
    /// when its pipes close, since a background process may hold them open for ever. Fails if `host` hangs up.
    pub(crate) fn read_until_exit(
        &mut self,
        host: Option<&TcpStream>,
        mut sink: impl FnMut(Frame) -> io::Result<()>,
    ) -> io::Result<u8> {
        loop {
            let mut watched = Vec::from_iter(host.map(|host| PollFd::new(host, PollFlags::RDHUP)));
            let exit = watched.len();
            watched.push(PollFd::new(&self.exit, PollFlags::IN));
            watched.extend(self.outputs.iter().map(|(pipe, _)| PollFd::new(pipe, PollFlags::IN)));
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
            match watched.iter().position(|watched| !watched.revents().is_empty()) {
                Some(ready) if ready < exit => return Err(io::ErrorKind::ConnectionAborted.into()),
                Some(ready) if ready == exit => break,
                Some(ready) => {
                    if read_chunk(&mut self.outputs[ready - exit - 1], &mut sink)? == 0 {
                        self.outputs.remove(ready - exit - 1);
                    } else {
                        // Round robin, so that a flood on one stream does not starve the other.
                        self.outputs.rotate_left(1);
                    }
                }
                None => {}
            }
        }
        let has_timed_out = self.has_timed_out.load(Ordering::SeqCst);
        for output in &mut self.outputs {
            // Pass on what the program wrote before it exited. `FIONREAD` on a terminal misses data that is still in
            // the kernel's buffers, so a fixed bound is used there.
            let mut waiting = if self.has_terminal {
                TERMINAL_BUFFER
            } else {
                rustix::io::ioctl_fionread(&output.0)? as usize
            };
            while waiting > 0 && is_readable(&output.0) {
                waiting = match read_chunk(output, &mut sink)? {
                    0 => 0,
                    length => waiting.saturating_sub(length),
                };
            }
        }
        let mut status = [0];
        self.exit.read_exact(&mut status)?;
        Ok(if has_timed_out && i32::from(status[0]) == 128 + libc::SIGKILL { TIMED_OUT } else { status[0] })
    }

    /// Keeps reading the pipes, so that processes left in the background do not die of SIGPIPE.
    pub(crate) fn discard_output(self) -> io::Result<()> {
        for (mut pipe, _) in self.outputs.into_iter().filter(|_| !self.has_terminal) {
            thread::Builder::new().spawn(move || io::copy(&mut pipe, &mut io::sink()))?;
        }
        Ok(())
    }
}

/// Forwards the host's input and window sizes to a program. Returns when the connection ends, or at the end of the
/// input if the program has no terminal.
pub(crate) fn forward_input(mut host: &TcpStream, mut input: &File, has_terminal: bool) {
    loop {
        match Frame::read(&mut host, MAX_TO_GUEST) {
            Ok(Frame::Stdin(bytes)) if bytes.is_empty() && !has_terminal => return,
            Ok(Frame::Stdin(bytes)) => _ = input.write_all(&bytes),
            Ok(Frame::Resize(size)) => terminal::resize(input, size),
            _ => return,
        }
    }
}

/// Opens a pseudo-terminal or three pipes. Returns the helper's ends, and the program's stdin, stdout and stderr.
fn open_streams(terminal: Option<&Terminal>) -> io::Result<(File, Vec<Output>, [OwnedFd; 3])> {
    if let Some(terminal) = terminal {
        let (master, slave) = terminal::open(terminal.size)?;
        let stdio = [slave.try_clone()?.into(), slave.try_clone()?.into(), slave.into()];
        return Ok((master.try_clone()?, vec![(master, Frame::Stdout)], stdio));
    }
    let pipe = || io::pipe().map(|(reader, writer)| (OwnedFd::from(reader), OwnedFd::from(writer)));
    let ((stdin, input), (output, stdout), (errors, stderr)) = (pipe()?, pipe()?, pipe()?);
    let outputs: Vec<Output> = vec![(output.into(), Frame::Stdout), (errors.into(), Frame::Stderr)];
    Ok((input.into(), outputs, [stdin, stdout, stderr]))
}

fn is_readable(pipe: &File) -> bool {
    rustix::event::poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&Default::default())) == Ok(1)
}

fn read_chunk(
    (pipe, frame): &mut Output,
    sink: &mut impl FnMut(Frame) -> io::Result<()>,
) -> io::Result<usize> {
    let mut bytes = vec![0; MAX_FROM_GUEST];
    // When its other end is closed, a terminal returns an error where a pipe returns end of file.
    let length = pipe.read(&mut bytes).unwrap_or(0);
    bytes.truncate(length);
    if length > 0 {
        sink(frame(bytes))?;
    }
    Ok(length)
}

//! Runs one job for `exec` or SSH, and streams its input, output and exit status over the host's connection.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::thread;

use porthole_helper_protocol::{Frame, Job, MAX_FROM_GUEST, MAX_TO_GUEST, Program, Reply, Task, Terminal};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal};

use crate::children::Children;
use crate::frames::{reply, send};
use crate::{sftp, terminal};

/// An upper bound on the output that a pseudo-terminal can still hold when its program exits.
const TERMINAL_BUFFER: usize = 128 * 1024;

/// An open output of the program, and the constructor of the frames that carry its data.
type Output = (File, fn(Vec<u8>) -> Frame);

/// The helper's ends of a program's standard streams.
struct Pipes {
    input: File,
    outputs: Vec<Output>,
}

pub(crate) fn serve(
    host: &TcpStream,
    job: Job,
    env: BTreeMap<String, String>,
    children: &Children,
) -> io::Result<()> {
    reply(host, Reply::Done)?;
    let has_terminal = job.terminal.is_some();
    let spawned = open_streams(job.terminal.as_ref()).and_then(|(pipes, [stdin, stdout, stderr])| {
        let program = program_of(job, env);
        Ok((pipes, children.spawn(&program, |command| command.stdin(stdin).stdout(stdout).stderr(stderr))?))
    });
    let (Pipes { input, mut outputs }, (child, exit)) = match spawned {
        Ok(running) => running,
        Err(error) => {
            send(host, &Frame::Stderr(format!("porthole: {error}\n").into()))?;
            send(host, &Frame::Exit(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }))?;
            // Closing with unread input would reset the connection, and the host would lose the frames above.
            return io::copy(&mut &*host, &mut io::sink()).map(drop);
        }
    };

    let from_host = host.try_clone()?;
    let outcome = thread::Builder::new()
        .spawn(move || forward_input(from_host, input, has_terminal))
        .and_then(|_| forward_output(host, &mut outputs, exit, has_terminal));
    if outcome.is_err() {
        let signal = if has_terminal { Signal::HUP } else { Signal::KILL };
        let _ = rustix::process::kill_process_group(Pid::from_child(&child), signal);
    }
    let _ = host.shutdown(Shutdown::Write);
    // Keep reading the pipes, so that processes left in the background do not die of SIGPIPE.
    for (mut pipe, _) in outputs.into_iter().filter(|_| !has_terminal) {
        thread::Builder::new().spawn(move || io::copy(&mut pipe, &mut io::sink()))?;
    }
    outcome
}

fn program_of(Job { task, terminal }: Job, mut env: BTreeMap<String, String>) -> Program {
    env.extend(terminal.map(|terminal| ("TERM".into(), terminal.kind)));
    let command = match task {
        Task::Program(command) => command,
        Task::Sftp => vec!["/proc/self/exe".into(), sftp::ARGUMENT.into()],
        Task::Shell(line) => {
            let (user, shell) = terminal::account();
            for (name, value) in [("USER", &user), ("LOGNAME", &user), ("SHELL", &shell)] {
                env.entry(name.into()).or_insert_with(|| value.clone());
            }
            match line {
                Some(line) => vec![shell, "-c".into(), line],
                None => vec![shell, "-l".into()],
            }
        }
    };
    Program { command, env }
}

/// Opens a pseudo-terminal or three pipes. Returns the helper's ends, and the program's stdin, stdout and stderr.
fn open_streams(terminal: Option<&Terminal>) -> io::Result<(Pipes, [OwnedFd; 3])> {
    if let Some(terminal) = terminal {
        let (master, slave) = terminal::open(terminal.size)?;
        let pipes = Pipes { input: master.try_clone()?, outputs: vec![(master, Frame::Stdout)] };
        return Ok((pipes, [slave.try_clone()?.into(), slave.try_clone()?.into(), slave.into()]));
    }
    let pipe = || io::pipe().map(|(reader, writer)| (OwnedFd::from(reader), OwnedFd::from(writer)));
    let ((stdin, input), (output, stdout), (errors, stderr)) = (pipe()?, pipe()?, pipe()?);
    let outputs: Vec<Output> = vec![(output.into(), Frame::Stdout), (errors.into(), Frame::Stderr)];
    Ok((Pipes { input: input.into(), outputs }, [stdin, stdout, stderr]))
}

/// Forwards the host's input and window sizes to the program. End of file closes a pipe, but never a terminal.
fn forward_input(mut host: TcpStream, input: File, has_terminal: bool) {
    let mut input = Some(input);
    loop {
        match Frame::read(&mut host, MAX_TO_GUEST) {
            Ok(Frame::Stdin(bytes)) => {
                input
                    .take_if(|input| (bytes.is_empty() && !has_terminal) || input.write_all(&bytes).is_err());
            }
            Ok(Frame::Resize(size)) => input.iter().for_each(|input| terminal::resize(input, size)),
            _ => return,
        }
    }
}

/// Forwards the program's output, and then its exit status. This ends when the program exits and not when its pipes
/// close, since a background process may hold them open for ever.
fn forward_output(
    host: &TcpStream,
    outputs: &mut Vec<Output>,
    mut exit: PipeReader,
    has_terminal: bool,
) -> io::Result<()> {
    loop {
        let mut watched = vec![PollFd::new(host, PollFlags::RDHUP), PollFd::new(&exit, PollFlags::IN)];
        watched.extend(outputs.iter().map(|(pipe, _)| PollFd::new(pipe, PollFlags::IN)));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
        match watched.iter().position(|watched| !watched.revents().is_empty()) {
            Some(0) => return Err(io::ErrorKind::ConnectionAborted.into()),
            Some(1) => break,
            Some(ready) => {
                if forward_chunk(host, &mut outputs[ready - 2])? == 0 {
                    outputs.remove(ready - 2);
                } else {
                    // Round robin, so that a flood on one stream does not starve the other.
                    outputs.rotate_left(1);
                }
            }
            None => {}
        }
    }
    for output in outputs {
        // Send what the program wrote before it exited. `FIONREAD` on a terminal misses data that is still in the
        // kernel's buffers, so a fixed bound is used there.
        let mut waiting =
            if has_terminal { TERMINAL_BUFFER } else { rustix::io::ioctl_fionread(&output.0)? as usize };
        while waiting > 0 && is_readable(&output.0) {
            waiting = match forward_chunk(host, output)? {
                0 => 0,
                length => waiting.saturating_sub(length),
            };
        }
    }
    let mut status = [0];
    exit.read_exact(&mut status)?;
    send(host, &Frame::Exit(status[0]))
}

fn is_readable(pipe: &File) -> bool {
    rustix::event::poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&Default::default())) == Ok(1)
}

fn forward_chunk(host: &TcpStream, (pipe, frame): &mut Output) -> io::Result<usize> {
    let mut bytes = vec![0; MAX_FROM_GUEST];
    // When its other end is closed, a terminal returns an error where a pipe returns end of file.
    let length = pipe.read(&mut bytes).unwrap_or(0);
    bytes.truncate(length);
    if length > 0 {
        send(host, &frame(bytes))?;
    }
    Ok(length)
}

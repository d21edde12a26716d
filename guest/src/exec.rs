//! Runs one program for the host, and streams its input, output and exit status.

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
use crate::{sftp, terminal};

/// What a terminal can hold of a program's last output.
const TERMINAL_BUFFER: usize = 128 * 1024;

/// A pipe that is still open, and the frame that carries what comes out of it.
type Output = (File, fn(Vec<u8>) -> Frame);

/// The helper's ends of a program's streams.
struct Ends {
    input: File,
    outputs: Vec<Output>,
}

pub(crate) fn serve(
    host: &TcpStream,
    job: Job,
    env: BTreeMap<String, String>,
    children: &Children,
) -> io::Result<()> {
    crate::reply(host, Reply::Done)?;
    let has_terminal = job.terminal.is_some();
    let spawned = streams(job.terminal.as_ref()).and_then(|(ends, [stdin, stdout, stderr])| {
        let program = program_of(job, env);
        Ok((ends, children.spawn(&program, |command| command.stdin(stdin).stdout(stdout).stderr(stderr))?))
    });
    let (Ends { input, mut outputs }, (child, exit)) = match spawned {
        Ok(running) => running,
        Err(error) => {
            send(host, &Frame::Stderr(format!("porthole: {error}\n").into()))?;
            send(host, &Frame::Exit(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }))?;
            // Closing with input unread would reset the connection, and lose what was just sent.
            return io::copy(&mut &*host, &mut io::sink()).map(drop);
        }
    };

    let from_host = host.try_clone()?;
    let outcome = thread::Builder::new()
        .spawn(move || feed(from_host, input, has_terminal))
        .and_then(|_| stream(host, &mut outputs, exit, has_terminal));
    if outcome.is_err() {
        let signal = if has_terminal { Signal::HUP } else { Signal::KILL };
        let _ = rustix::process::kill_process_group(Pid::from_child(&child), signal);
    }
    let _ = host.shutdown(Shutdown::Write);
    // What the program left running in the background must not die of a closed pipe.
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

/// The helper's ends, and the program's three.
fn streams(terminal: Option<&Terminal>) -> io::Result<(Ends, [OwnedFd; 3])> {
    if let Some(terminal) = terminal {
        let (ours, theirs) = terminal::open(terminal.size)?;
        let ends = Ends { input: ours.try_clone()?, outputs: vec![(ours, Frame::Stdout)] };
        return Ok((ends, [theirs.try_clone()?.into(), theirs.try_clone()?.into(), theirs.into()]));
    }
    let pipe = || io::pipe().map(|(reader, writer)| (OwnedFd::from(reader), OwnedFd::from(writer)));
    let ((stdin, input), (output, stdout), (errors, stderr)) = (pipe()?, pipe()?, pipe()?);
    let outputs: Vec<Output> = vec![(output.into(), Frame::Stdout), (errors.into(), Frame::Stderr)];
    Ok((Ends { input: input.into(), outputs }, [stdin, stdout, stderr]))
}

/// A terminal's input has no end.
fn feed(mut host: TcpStream, input: File, has_terminal: bool) {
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

/// Ends with the program, not with its pipes, which a process in the background may hold for ever.
fn stream(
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
                if pass(host, &mut outputs[ready - 2])? == 0 {
                    outputs.remove(ready - 2);
                } else {
                    // Takes turns, so that a flood on one stream does not starve the other.
                    outputs.rotate_left(1);
                }
            }
            None => {}
        }
    }
    for output in outputs {
        // A terminal does not count what is still on its way through the kernel.
        let mut waiting =
            if has_terminal { TERMINAL_BUFFER } else { rustix::io::ioctl_fionread(&output.0)? as usize };
        while waiting > 0 && is_readable(&output.0) {
            waiting = match pass(host, output)? {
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

fn pass(host: &TcpStream, (pipe, frame): &mut Output) -> io::Result<usize> {
    let mut bytes = vec![0; MAX_FROM_GUEST];
    // A terminal that nobody has open any more gives an error, where a pipe gives its end.
    let length = pipe.read(&mut bytes).unwrap_or(0);
    bytes.truncate(length);
    if length > 0 {
        send(host, &frame(bytes))?;
    }
    Ok(length)
}

fn send(mut host: &TcpStream, frame: &Frame) -> io::Result<()> {
    host.write_all(&frame.encode())
}

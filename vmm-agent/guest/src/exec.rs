//! Runs one program for the host, and streams its input, output and exit status.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::process::{ChildStdin, Stdio};
use std::thread;

use porthole_guest::{Frame, MAX_FROM_GUEST, MAX_TO_GUEST, Program, Reply};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal};

use crate::children::Children;

/// A pipe that is still open, and the frame that carries what comes out of it.
type Output = (File, fn(Vec<u8>) -> Frame);

pub(crate) fn serve(host: &TcpStream, program: &Program, children: &Children) -> io::Result<()> {
    crate::reply(host, Reply::Done)?;
    let spawned = children.spawn(program, |command| {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped())
    });
    let (mut child, exit) = match spawned {
        Ok(running) => running,
        Err(error) => {
            send(host, &Frame::Stderr(format!("porthole: {error}\n").into()))?;
            send(host, &Frame::Exit(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }))?;
            // Closing with input unread would reset the connection, and lose what was just sent.
            return io::copy(&mut &*host, &mut io::sink()).map(drop);
        }
    };
    let mut outputs: Vec<Output> = Vec::new();
    outputs.extend(child.stdout.take().map(|pipe| (OwnedFd::from(pipe).into(), Frame::Stdout as fn(_) -> _)));
    outputs.extend(child.stderr.take().map(|pipe| (OwnedFd::from(pipe).into(), Frame::Stderr as fn(_) -> _)));

    let (from_host, stdin) = (host.try_clone()?, child.stdin.take());
    let outcome = thread::Builder::new()
        .spawn(move || feed(from_host, stdin))
        .and_then(|_| stream(host, &mut outputs, exit));
    if outcome.is_err() {
        let _ = rustix::process::kill_process_group(Pid::from_child(&child), Signal::KILL);
    }
    let _ = host.shutdown(Shutdown::Write);
    // What the program left running in the background must not die of a closed pipe.
    for (mut pipe, _) in outputs {
        thread::Builder::new().spawn(move || io::copy(&mut pipe, &mut io::sink()))?;
    }
    outcome
}

fn feed(mut host: TcpStream, mut stdin: Option<ChildStdin>) {
    while let Ok(Frame::Stdin(bytes)) = Frame::read(&mut host, MAX_TO_GUEST) {
        stdin.take_if(|stdin| bytes.is_empty() || stdin.write_all(&bytes).is_err());
    }
}

/// Ends with the program, not with its pipes, which a process in the background may hold for ever.
fn stream(host: &TcpStream, outputs: &mut Vec<Output>, mut exit: PipeReader) -> io::Result<()> {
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
        let mut waiting = rustix::io::ioctl_fionread(&output.0)?;
        while waiting > 0 {
            waiting = waiting.saturating_sub(pass(host, output)?.max(1) as u64);
        }
    }
    let mut status = [0];
    exit.read_exact(&mut status)?;
    send(host, &Frame::Exit(status[0]))
}

fn pass(host: &TcpStream, (pipe, frame): &mut Output) -> io::Result<usize> {
    let mut bytes = vec![0; MAX_FROM_GUEST];
    let length = pipe.read(&mut bytes)?;
    bytes.truncate(length);
    if length > 0 {
        send(host, &frame(bytes))?;
    }
    Ok(length)
}

fn send(mut host: &TcpStream, frame: &Frame) -> io::Result<()> {
    host.write_all(&frame.encode())
}

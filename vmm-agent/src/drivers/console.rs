//! Reads what a guest prints. For a VM that is its serial console, on which the kernel announces a reboot, a
//! power-off or a panic. The VMMs' own signals do not tell those three apart.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use porthole_wire::helper::printable;
use rustix::fs::{CWD, FileType, Mode, OFlags};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::lifecycle::Exit;
use crate::resources::storage::ignore_not_found;

const FIFO: &str = "console";
const TAIL_BYTES: usize = 4096;
/// The pause after each read, so that a guest that floods its console costs the host little CPU.
const READ_INTERVAL: Duration = Duration::from_millis(10);

/// The end of a guest's output. Reading stops when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Console(watch::Receiver<Output>);

#[derive(Default)]
struct Output {
    tail: Vec<u8>,
    exit: Option<Exit>,
}

impl Console {
    /// Also returns the end to write to, which breaks once the console is dropped.
    pub(super) fn pipe() -> io::Result<(Self, OwnedFd)> {
        let (reader, writer) = io::pipe()?;
        Ok((Self::read(pipe::Receiver::from_owned_fd(reader.into())?), writer.into()))
    }

    /// Like [`Self::pipe`], but on a FIFO in `folder`, which a restarted host can [reopen](Self::reopen).
    pub(super) fn fifo(folder: &Path) -> io::Result<(Self, OwnedFd)> {
        let path = folder.join(FIFO);
        ignore_not_found(fs::remove_file(&path))?;
        rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
        // While no host reads, the VMM must neither block nor get the broken pipe on which Firecracker exits.
        let writer =
            rustix::fs::open(&path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
        Ok((Self::reopen(folder)?, writer))
    }

    pub(super) fn reopen(folder: &Path) -> io::Result<Self> {
        pipe::OpenOptions::new().open_receiver(folder.join(FIFO)).map(Self::read)
    }

    fn read(mut pipe: pipe::Receiver) -> Self {
        let (output, console) = watch::channel(Output::default());
        tokio::spawn(async move {
            let mut chunk = [0; TAIL_BYTES];
            loop {
                tokio::select! {
                    read = pipe.read(&mut chunk) => match read {
                        Ok(length @ 1..) => output.send_modify(|output| output.append(&chunk[..length])),
                        _ => return,
                    },
                    () = output.closed() => return,
                }
                sleep(READ_INTERVAL).await;
            }
        });
        Self(console)
    }

    pub(super) fn has_announced_exit(&self) -> bool {
        self.0.borrow().exit.is_some()
    }

    /// Waits for the guest's kernel to announce its end. Returns `None` if the output ends first.
    pub(super) async fn announced_exit(&mut self) -> Option<Exit> {
        self.0.wait_for(|output| output.exit.is_some()).await.ok()?.exit.clone()
    }

    /// Waits for the output to stop, and returns the line that most likely explains a failure.
    pub(crate) async fn failure_line(mut self) -> String {
        for _ in 0..TAIL_BYTES {
            if !matches!(timeout(Duration::from_millis(50), self.0.changed()).await, Ok(Ok(()))) {
                break;
            }
        }
        let tail = String::from_utf8_lossy(&self.0.borrow().tail).into_owned();
        let line_with = |marker| tail.lines().find(|line| line.contains(marker));
        let line = line_with("porthole-guest:").or(line_with("Kernel panic")).or(tail.trim().lines().last());
        printable(line.unwrap_or("it printed nothing"))
    }
}

impl Output {
    /// Keeps nothing that follows an announcement, since a panic's stack trace would push its cause out of the tail.
    fn append(&mut self, chunk: &[u8]) {
        if self.exit.is_none() {
            let unfinished = memchr::memrchr(b'\n', &self.tail).map_or(0, |end| end + 1);
            self.tail.extend_from_slice(chunk);
            self.exit = String::from_utf8_lossy(&self.tail[unfinished..])
                .split_inclusive('\n')
                .find_map(announcement);
            self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        }
    }
}

/// A guest can forge these lines, but gains nothing that it could not do by rebooting or panicking.
fn announcement(line: &str) -> Option<Exit> {
    let line = line.strip_suffix('\n')?.trim_end();
    // The kernel's timestamp may follow a line that a program has left unfinished.
    line.match_indices("] ").find_map(|(start, _)| exit_in(&line[start + 2..]))
}

fn exit_in(message: &str) -> Option<Exit> {
    match message.split_once(": ")? {
        ("reboot", action) if action.starts_with("Restarting system") => Some(Exit::Reboot),
        // A kernel halts instead of powering off if the VMM has no device for that, as Firecracker has not.
        ("reboot", action) if action == "Power down" || action.contains("System halted") => {
            Some(Exit::PowerOff)
        }
        ("Kernel panic - not syncing", reason) => Some(Exit::Panic(printable(reason))),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_announcement_counts_however_the_output_is_split() {
        for (printed, exit) in [
            ("[  3.1] reboot: Restarting system\r\n[  3.2] reboot: Power down\r\n", Some(Exit::Reboot)),
            ("[###] 50%\r[  3.1] reboot: Power down\r\n", Some(Exit::PowerOff)),
            ("reboot: Power down\n", None),
            ("[  3.1] reboot: Power off not available: System halted instead\r\n", Some(Exit::PowerOff)),
            (
                "[  3.1] Kernel panic - not syncing: no \x07init\r\n",
                Some(Exit::Panic(printable("no \x07init"))),
            ),
            ("[  3.1] EXT4-fs error: cannot read \"reboot: Power down\"\r\n", None),
        ] {
            for size in [1, 7, TAIL_BYTES] {
                let mut output = Output::default();
                format!("{}{printed}", "noise\n".repeat(1000))
                    .as_bytes()
                    .chunks(size)
                    .for_each(|chunk| output.append(chunk));
                assert_eq!(output.exit, exit, "{printed:?} in chunks of {size}");
            }
        }
    }
}

//! Runs a program on a pseudo-terminal, as a person at a keyboard would.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustix::process::Signal;
use rustix::pty::OpenptFlags;
use rustix::termios::{LocalModes, Winsize};

use super::{TIMEOUT, eventually, signal};

pub(crate) struct Terminal {
    master: File,
    child: Child,
    screen: Arc<Mutex<Vec<u8>>>,
    /// How much of the output earlier expectations have consumed.
    seen: usize,
}

impl Terminal {
    pub(crate) fn run(command: &mut Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(rustix::pty::openpt(flags).unwrap());
        rustix::pty::unlockpt(&master).unwrap();
        set_size(&master, 200, 40);
        let slave = || File::from(rustix::pty::ioctl_tiocgptpeer(&master, flags).unwrap());
        let mut setsid = Command::new("setsid");
        setsid.arg("--ctty").arg(command.get_program()).args(command.get_args());
        setsid.current_dir(command.get_current_dir().unwrap());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => setsid.env(name, value),
                None => setsid.env_remove(name),
            };
        }
        let child = setsid.stdin(slave()).stdout(slave()).stderr(slave()).spawn().unwrap();

        let (screen, mut reader) = (Arc::<Mutex<Vec<u8>>>::default(), master.try_clone().unwrap());
        let written = Arc::clone(&screen);
        std::thread::spawn(move || {
            let mut chunk = [0; 4096];
            while let Ok(length @ 1..) = reader.read(&mut chunk) {
                written.lock().unwrap().extend(&chunk[..length]);
            }
        });
        Self { master, child, screen, seen: 0 }
    }

    /// All output so far, with a space in place of each escape sequence that moves the cursor, and without the others.
    pub(crate) fn text(&self) -> String {
        let output = String::from_utf8_lossy(&self.screen.lock().unwrap()).into_owned();
        let mut parts = output.split("\x1b[");
        let first = parts.next().unwrap().to_owned();
        parts.fold(first, |text, part| match part.find(|char: char| char.is_ascii_alphabetic()) {
            Some(end) => {
                text + if part[end..].starts_with(['C', 'G', 'H']) { " " } else { "" } + &part[end + 1..]
            }
            None => text,
        })
    }

    /// Waits for `part` in the output after that of the last expectation.
    #[track_caller]
    pub(crate) fn expect(&mut self, part: &str) {
        let started = Instant::now();
        eventually(part, || {
            let text = self.text();
            assert!(started.elapsed() < TIMEOUT / 2, "expected {part:?} in:\n{text}");
            let found = text.get(self.seen..).and_then(|rest| rest.find(part));
            found.inspect(|position| self.seen += position + part.len()).is_some()
        });
    }

    pub(crate) fn type_keys(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Types a line. Agents take keys that arrive together for pasted text, in which Enter submits nothing.
    #[track_caller]
    pub(crate) fn submit(&mut self, line: &str) {
        self.type_keys(&format!("\x1b[200~{line}\x1b[201~"));
        self.expect(line.rsplit(' ').next().unwrap());
        self.type_keys("\r");
    }

    pub(crate) fn resize(&self, columns: u16, rows: u16) {
        set_size(&self.master, columns, rows);
    }

    /// False in raw mode.
    pub(crate) fn echoes(&self) -> bool {
        rustix::termios::tcgetattr(&self.master).unwrap().local_modes.contains(LocalModes::ECHO)
    }

    #[track_caller]
    pub(crate) fn wait(&mut self) -> Option<i32> {
        eventually("the program ends", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            signal(self.child.id(), Signal::TERM);
        }
        let _ = self.child.wait();
    }
}

fn set_size(terminal: &File, ws_col: u16, ws_row: u16) {
    rustix::termios::tcsetwinsize(terminal, Winsize { ws_col, ws_row, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}

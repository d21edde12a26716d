//! Pseudo-terminals, and the lookup of the user's login shell.

use std::fs::{self, File};
use std::io;

use porthole_helper_protocol::WindowSize;
use rustix::pty::OpenptFlags;
use rustix::termios::{InputModes, OptionalActions, Winsize};

/// Opens a pseudo-terminal. Returns the master, for the helper, and the slave, for the program.
pub(crate) fn open(size: WindowSize) -> io::Result<(File, File)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = File::from(rustix::pty::openpt(flags)?);
    rustix::pty::unlockpt(&master)?;
    let slave = File::from(rustix::pty::ioctl_tiocgptpeer(&master, flags)?);
    let mut modes = rustix::termios::tcgetattr(&slave)?;
    modes.input_modes |= InputModes::IUTF8;
    rustix::termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
    resize(&master, size);
    Ok((master, slave))
}

pub(crate) fn resize(terminal: &File, WindowSize { columns, rows }: WindowSize) {
    let size = Winsize { ws_col: columns, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 };
    let _ = rustix::termios::tcsetwinsize(terminal, size);
}

/// The current user's name and shell from /etc/passwd, or else root and /bin/sh.
pub(crate) fn account() -> (String, String) {
    let (uid, accounts) = (rustix::process::getuid().as_raw().to_string(), fs::read_to_string("/etc/passwd"));
    let found = accounts.iter().flat_map(|accounts| accounts.lines()).find_map(|line| {
        let [name, _, id, _, _, _, shell] = line.split(':').collect::<Vec<_>>()[..] else { return None };
        (id == uid && fs::exists(shell).unwrap_or(false)).then(|| (name.into(), shell.into()))
    });
    found.unwrap_or(("root".into(), "/bin/sh".into()))
}

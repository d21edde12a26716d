//! Pseudo-terminals.

use std::fs::File;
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

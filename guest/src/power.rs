//! Reboots or powers off a VM when a program signals process 1, as busybox's `reboot`, `poweroff` and `halt` do.

use std::io::{self, Read};
use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::thread;

use rustix::system::RebootCommand;

use crate::children::Children;

/// The pipe through which the signal handler passes on a signal's number.
static PIPE: AtomicI32 = AtomicI32::new(-1);

#[allow(unsafe_code)]
pub(crate) fn serve_signals(children: Arc<Children>) -> io::Result<()> {
    extern "C" fn forward(signal: libc::c_int) {
        // SAFETY: `write` may be called in a signal handler, and reads one byte.
        unsafe { libc::write(PIPE.load(Ordering::Relaxed), [signal as u8].as_ptr().cast(), 1) };
    }

    let (mut signals, writer) = io::pipe()?;
    PIPE.store(writer.into_raw_fd(), Ordering::Relaxed);
    thread::Builder::new().spawn(move || -> io::Result<()> {
        let mut signal = [0];
        signals.read_exact(&mut signal)?;
        children.terminate_all();
        rustix::fs::sync();
        let is_reboot = i32::from(signal[0]) == libc::SIGTERM;
        Ok(rustix::system::reboot(if is_reboot { RebootCommand::Restart } else { RebootCommand::PowerOff })?)
    })?;
    for signal in [libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2] {
        // SAFETY: the handler only writes to a pipe.
        unsafe { libc::signal(signal, forward as extern "C" fn(libc::c_int) as libc::sighandler_t) };
    }
    Ok(())
}

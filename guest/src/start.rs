//! Sets up a guest that has just booted, and launches the sandbox's command.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::path::Path;
use std::thread;
use std::time::Duration;

use porthole_helper_protocol::{COMMAND_LOG as LOG, Program, Trust};
use rustix::time::{ClockId, Timespec};

use crate::children::Children;
use crate::network::GATEWAY;
use crate::trust_store;

const ROTATED_LOG: &str = "/run/porthole/command.log.1";
const LOG_SIZE: u64 = 1 << 20;

pub(crate) fn set_up(hostname: &str, trust: &Trust, unix_millis: u64, home: &Path) -> io::Result<()> {
    trust_store::install(trust)?;
    // The helper is root only in a VM. For other guests the driver has set up the rest, and the clock is the host's.
    if rustix::process::getuid().is_root() {
        set_clock(unix_millis)?;
        fs::create_dir_all("/etc")?;
        replace("/etc/resolv.conf", &format!("nameserver {GATEWAY}\n"))?;
        replace("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n")?;
        set_hostname(hostname)?;
        trust.gateway_root.iter().for_each(trust_store::add_to_system);
    }
    // The guest must still start if its home folder is full or read-only.
    let _ = trust.gateway_root.as_ref().map(|root| trust_store::add_to_home(root, home));
    Ok(())
}

pub(crate) fn set_clock(unix_millis: u64) -> io::Result<()> {
    let now = Timespec::try_from(Duration::from_millis(unix_millis)).map_err(io::Error::other)?;
    Ok(rustix::time::clock_settime(ClockId::Realtime, now)?)
}

/// Sets the host name, and adds it to /etc/hosts. Earlier names stay there, since running programs may still use them.
pub(crate) fn set_hostname(hostname: &str) -> io::Result<()> {
    rustix::system::sethostname(hostname.as_bytes())?;
    // The guest must still run if its disk is full or read-only.
    let hosts = File::options().append(true).open("/etc/hosts");
    let _ = hosts.and_then(|mut hosts| writeln!(hosts, "127.0.0.1 {hostname}"));
    Ok(())
}

/// Removes the file first, because in some images it is a dangling symbolic link.
fn replace(path: &str, contents: &str) -> io::Result<()> {
    let _ = fs::remove_file(path);
    fs::write(path, contents)
}

pub(crate) fn launch(program: &Program, children: &Children) -> io::Result<()> {
    if program.command.is_empty() {
        return Ok(());
    }
    let log = File::create(LOG)?;
    let (output, stdout) = io::pipe()?;
    let stderr = stdout.try_clone()?;
    // Standard input is a pipe that stays open while the command runs, because some development servers quit at end of
    // input.
    let (stdin, input) = io::pipe()?;
    let (_, mut exit) = children.spawn(program, [stdin.into(), stdout.into(), stderr.into()])?;
    thread::Builder::new().spawn(move || {
        // If the log cannot be written, keep reading, so that the command neither blocks nor dies of SIGPIPE.
        if write_log(&output, log).is_err() {
            let _ = io::copy(&mut &output, &mut io::sink());
        }
        let mut status = [0];
        if let (Ok(()), Ok(mut log)) = (exit.read_exact(&mut status), File::options().append(true).open(LOG))
        {
            let _ = writeln!(log, "porthole: the command ended with status {}", status[0]);
        }
        drop(input);
    })?;
    Ok(())
}

/// Copies the command's output to the log, and rotates the log each `LOG_SIZE` bytes.
fn write_log(output: &PipeReader, mut log: File) -> io::Result<()> {
    let mut chunk = [0; 8192];
    loop {
        let mut part = output.take(LOG_SIZE);
        while part.limit() > 0 {
            match part.read(&mut chunk)? {
                0 => return Ok(()),
                length => log.write_all(&chunk[..length])?,
            }
        }
        fs::rename(LOG, ROTATED_LOG)?;
        log = File::create(LOG)?;
    }
}

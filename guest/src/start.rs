//! Sets up a guest that has just booted, and launches the sandbox's command.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::os::unix::fs::lchown;
use std::path::Path;
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use porthole_helper_protocol::{COMMAND_LOG as LOG, GatewayRoot, Program, Trust};
use rustix::time::{ClockId, Timespec};

use crate::children::Children;
use crate::kind::Kind;
use crate::network::GATEWAY;
use crate::{restore, trust_store, users};

const ROTATED_LOG: &str = "/run/porthole/command.log.1";
const LOG_SIZE: u64 = 1 << 20;

/// apt refuses to work if it cannot switch to its own user.
const APT_SETTINGS: (&str, &str) = ("/etc/apt/apt.conf.d/99porthole", "APT::Sandbox::User \"root\";\n");

/// Kept from [`set_up`] for [`prepare_user`], since a mount may cover a home folder in between.
static GATEWAY_ROOT: OnceLock<GatewayRoot> = OnceLock::new();

pub(crate) fn set_up(kind: Kind, trust: Trust) -> io::Result<()> {
    trust_store::install(&trust)?;
    // For an unprivileged guest the driver has set up /etc.
    if matches!(kind, Kind::Vm | Kind::Container) {
        fs::create_dir_all("/etc")?;
        replace("/etc/resolv.conf", &format!("nameserver {GATEWAY}\n"))?;
        replace("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n")?;
        trust.gateway_root.iter().for_each(trust_store::add_to_system);
    }
    if kind == Kind::Container && *users::HAS_ONE_ID {
        let _ = fs::write(APT_SETTINGS.0, APT_SETTINGS.1);
    }
    let _ = trust.gateway_root.map(|root| GATEWAY_ROOT.set(root));
    Ok(())
}

/// A VM may have started from a boot snapshot that others share. Its kernel draws the boot id when that is first
/// read, which is after this.
pub(crate) fn set_identity(
    kind: Kind,
    hostname: &str,
    unix_millis: u64,
    entropy: [u8; 32],
) -> io::Result<()> {
    match kind {
        Kind::Vm => {
            restore::reseed(entropy)?;
            set_clock(unix_millis)?;
            set_hostname(hostname)?;
        }
        Kind::Container => add_to_hosts(hostname),
        Kind::Unprivileged | Kind::External => {}
    }
    Ok(())
}

/// Checks the sandbox's user, so that a wrong user fails the start and not every later program. Like other container
/// runtimes, creates a missing working folder. `own_home` is the helper's home folder.
pub(crate) fn prepare_user(kind: Kind, program: &Program, own_home: &Path) -> io::Result<()> {
    // The guest must still start if its home folder is full or read-only.
    let _ = GATEWAY_ROOT.get().map(|root| trust_store::add_to_home(root, own_home));
    let account = users::look_up(program.user.as_deref())?;
    let give = |path: &Path| lchown(path, Some(account.uid), Some(account.gid));
    if let Some(cwd) = program.cwd.as_deref().map(Path::new).filter(|cwd| !cwd.exists()) {
        let created = fs::create_dir_all(cwd).and_then(|()| give(cwd));
        created.map_err(|error| {
            io::Error::other(format!("cannot create the working folder {cwd:?}: {error}"))
        })?;
    }
    let home = account.home.as_deref().map(Path::new).filter(|home| {
        kind != Kind::Unprivileged && account.uid != 0 && home.starts_with("/home") && home.is_dir()
    });
    if let Some((root, home)) = GATEWAY_ROOT.get().zip(home).filter(|(_, home)| !home.join(".pki").exists()) {
        let _ = trust_store::add_to_home(root, home);
        walkdir::WalkDir::new(home.join(".pki"))
            .into_iter()
            .flatten()
            .for_each(|entry| drop(give(entry.path())));
    }
    Ok(())
}

pub(crate) fn set_clock(unix_millis: u64) -> io::Result<()> {
    let now = Timespec::try_from(Duration::from_millis(unix_millis)).map_err(io::Error::other)?;
    Ok(rustix::time::clock_settime(ClockId::Realtime, now)?)
}

/// Sets the host name, and adds it to /etc/hosts. Earlier names stay there, since running programs may still use them.
pub(crate) fn set_hostname(hostname: &str) -> io::Result<()> {
    rustix::system::sethostname(hostname.as_bytes())?;
    add_to_hosts(hostname);
    Ok(())
}

fn add_to_hosts(hostname: &str) {
    // The guest must still run if its disk is full or read-only.
    let hosts = File::options().append(true).open("/etc/hosts");
    let _ = hosts.and_then(|mut hosts| writeln!(hosts, "127.0.0.1 {hostname}"));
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

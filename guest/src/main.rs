//! The helper: process 1 of every guest that Porthole starts. It runs the sandbox's command, serves `exec`, and relays to
//! servers on the guest's loopback.
//!
//! With no argument it is a VM's init. As `porthole-guest UID HOME` it is started by bubblewrap, and
//! its first act is to become that user. As `porthole-guest serve` it is one more service in a
//! platform's own guest, and as `porthole-guest sftp` it serves SFTP on its standard streams.

mod boot;
mod children;
mod exec;
mod freezer;
mod network;
mod relay;
mod renew;
mod sftp;
mod start;
mod terminal;
mod trust;

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use porthole_helper_protocol::{Frame, MAX_TO_GUEST, PORT, Reply, Request, VERSIONS};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit};
use rustix::thread::{Gid, Uid};

use crate::children::Children;
use crate::freezer::FREEZER;

/// For a guest on the host's kernel, where a fork bomb would take the host with it.
const MAX_THREADS: u64 = 4096;
/// A freeze ends by itself after this many seconds, in case the host that asked for it has died.
const MAX_FROZEN_SECONDS: u32 = 60;

fn main() -> ExitCode {
    let outcome = if std::env::args().skip(1).eq([sftp::ARGUMENT]) { sftp::serve() } else { run() };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "porthole-guest: {error}");
    ExitCode::FAILURE
}

fn run() -> io::Result<()> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (home, address) = match &arguments[..] {
        [mode] if mode == "serve" => (std::env::var("HOME").unwrap_or("/".into()), Ipv4Addr::UNSPECIFIED),
        _ if !rustix::process::getpid().is_init() => {
            return Err(io::Error::other("inside a sandbox, run: porthole-guest serve"));
        }
        [uid, home] => (become_user(uid).map(|()| home.clone())?, network::GUEST),
        _ => (boot::bring_up().map(|()| "/root".to_owned())?, network::GUEST),
    };

    let children = Children::start_reaping(home);
    let listener = TcpListener::bind((address, PORT))?;
    loop {
        match listener.accept() {
            Ok((stream, peer)) if peer.ip() == network::GATEWAY => {
                let children = Arc::clone(&children);
                // With no thread to be had, the host sees the connection close.
                let _ =
                    thread::Builder::new().spawn(move || while let Ok(true) = serve(&stream, &children) {});
            }
            Ok(_) => {}
            Err(_) => thread::sleep(Duration::from_millis(50)),
        }
    }
}

/// There is one thread so far, so these calls cover the whole process.
fn become_user(uid: &str) -> io::Result<()> {
    let id = uid.parse().map_err(io::Error::other)?;
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    let most =
        rustix::process::getrlimit(Resource::Nproc).maximum.map_or(MAX_THREADS, |most| most.min(MAX_THREADS));
    rustix::process::setrlimit(Resource::Nproc, Rlimit { current: Some(most), maximum: Some(most) })?;
    if rustix::process::getuid() != uid {
        rustix::thread::set_thread_groups(&[])?;
        rustix::thread::set_thread_res_gid(gid, gid, gid)?;
        rustix::thread::set_thread_res_uid(uid, uid, uid)?;
    }
    // The kernel leaves these two sets as they were, and children would inherit them.
    rustix::thread::clear_ambient_capability_set()?;
    let none = rustix::thread::CapabilitySet::empty();
    let sets = rustix::thread::CapabilitySets { effective: none, permitted: none, inheritable: none };
    Ok(rustix::thread::set_capabilities(None, sets)?)
}

/// Returns whether a further request may follow.
fn serve(mut host: &TcpStream, children: &Children) -> io::Result<bool> {
    host.set_nodelay(true)?;
    let request = match Frame::read(&mut host, MAX_TO_GUEST) {
        Ok(Frame::Request(request)) => request,
        Ok(Frame::Hello(_)) => return host.write_all(&Frame::Hello(VERSIONS).encode()).map(|()| true),
        Err(error) if error.kind() != ErrorKind::InvalidData => return Err(error),
        _ => {
            let reason = format!("the guest's helper does not understand the request: it speaks {VERSIONS}");
            return reply(host, Reply::Failed(reason)).map(|()| false);
        }
    };
    let done = match request {
        Request::Relay { port } => return relay::serve(host, port).map(|()| false),
        Request::Exec { job, env } => return exec::serve(host, job, env, children).map(|()| false),
        Request::ListPorts => return reply(host, relay::listening()).map(|()| true),
        Request::Freeze { sync } => return freeze(host, sync, children),
        Request::Start { hostname, trust, unix_millis, program } => {
            start::furnish(&hostname, &trust, unix_millis, children.home())
                .and_then(|()| start::launch(&program, children))
        }
        Request::Trust(trust) => trust::install(&trust),
        Request::SetClock { unix_millis } => {
            let set = start::set_clock(unix_millis);
            FREEZER.thaw();
            set
        }
        Request::Renew { hostname, unix_millis, entropy, is_copy } => renew::reseed(entropy)
            .and_then(|()| if is_copy { renew::replace_boot_id() } else { Ok(()) })
            .and_then(|()| start::set_clock(unix_millis))
            .and_then(|()| start::rename(&hostname))
            .and_then(|()| renew::reset_connections(host))
            .map(|()| FREEZER.thaw()),
        Request::Shutdown => {
            FREEZER.thaw();
            children.end_all();
            if rustix::process::getuid().is_root() {
                rustix::fs::sync();
            }
            Ok(())
        }
    };
    reply(host, done.map_or_else(|error| Reply::Failed(error.to_string()), |()| Reply::Done)).map(|()| false)
}

/// Holds the freeze until the host closes the connection, or a request on any connection ends it.
fn freeze(host: &TcpStream, sync: bool, children: &Children) -> io::Result<bool> {
    let frozen = FREEZER.freeze();
    if sync {
        // The root disk comes first, since another file system may wait for a program that is frozen.
        let _ = File::open("/").map(rustix::fs::syncfs);
        rustix::fs::sync();
    }
    let frozen = match frozen {
        Ok(frozen) => frozen,
        Err(error) => return reply(host, Reply::Failed(error.to_string())).map(|()| false),
    };
    reply(host, Reply::Done)?;
    // The seconds are counted one by one, since the clock may jump when the VM is restored.
    let second = Duration::from_secs(1);
    host.set_read_timeout(Some(second))?;
    let mut is_reset = false;
    for _ in (0..MAX_FROZEN_SECONDS).take_while(|_| frozen.is_in_force()) {
        if is_reset {
            thread::sleep(second);
            continue;
        }
        match host.peek(&mut [0]) {
            Ok(0) => break,
            Ok(_) => return serve(host, children),
            Err(error) => is_reset = !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        }
    }
    Ok(false)
}

fn reply(mut host: &TcpStream, reply: Reply) -> io::Result<()> {
    host.write_all(&Frame::Reply(reply).encode())
}

//! The helper: process 1 of every guest that Porthole starts. It runs the sandbox's command, serves `exec`, and relays
//! to servers on the guest's loopback.
//!
//! With no argument, it is a VM's init. As `porthole-guest UID HOME`, it runs under bubblewrap and first switches to
//! that user. As `porthole-guest serve`, it is an ordinary service in an `external` guest. It also runs itself, to serve
//! SFTP or an operation on files.

mod background;
mod boot;
mod children;
mod exec;
mod files;
mod frames;
mod freezer;
mod network;
mod power;
mod relay;
mod requests;
mod restore;
mod running;
mod sftp;
mod start;
mod terminal;
mod trust_store;
mod users;

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use porthole_helper_protocol::PORT;
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit};
use rustix::thread::{Gid, Uid};

use crate::children::Children;

/// `RLIMIT_NPROC` for a guest that shares the host's kernel, where a fork bomb would bring the host down.
const MAX_THREADS: u64 = 4096;

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let outcome = match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [sftp::ARGUMENT] => sftp::serve(),
        [files::ARGUMENT, operation] => files::serve(operation),
        arguments => run(arguments),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "porthole-guest: {error}");
    ExitCode::FAILURE
}

fn run(arguments: &[&str]) -> io::Result<()> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let (home, address) = match arguments {
        ["serve"] => (std::env::var("HOME").unwrap_or("/".into()), Ipv4Addr::UNSPECIFIED),
        _ if !rustix::process::getpid().is_init() => {
            return Err(io::Error::other("inside a sandbox, run: porthole-guest serve"));
        }
        [uid, home] => (become_user(uid).map(|()| home.to_string())?, network::GUEST),
        _ => (boot::bring_up().map(|()| "/root".to_owned())?, network::GUEST),
    };

    let children = Children::start_reaping(home);
    if arguments.is_empty() {
        power::serve_signals(Arc::clone(&children))?;
    }
    let listener = TcpListener::bind((address, PORT))?;
    loop {
        match listener.accept() {
            Ok((stream, peer)) if peer.ip() == network::GATEWAY => {
                let children = Arc::clone(&children);
                // If no thread can be spawned, the connection is dropped, and the host sees it close.
                let _ = thread::Builder::new()
                    .spawn(move || while let Ok(true) = requests::serve(&stream, &children) {});
            }
            Ok(_) => {}
            Err(_) => thread::sleep(Duration::from_millis(50)),
        }
    }
}

/// Drops all privileges. These system calls affect only the calling thread, so no other thread may exist yet.
fn become_user(uid: &str) -> io::Result<()> {
    let id = uid.parse().map_err(io::Error::other)?;
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    let limit = rustix::process::getrlimit(Resource::Nproc).maximum.unwrap_or(u64::MAX).min(MAX_THREADS);
    rustix::process::setrlimit(Resource::Nproc, Rlimit { current: Some(limit), maximum: Some(limit) })?;
    if rustix::process::getuid() != uid {
        rustix::thread::set_thread_groups(&[])?;
        rustix::thread::set_thread_res_gid(gid, gid, gid)?;
        rustix::thread::set_thread_res_uid(uid, uid, uid)?;
    }
    // Changing the user id does not clear the ambient and inheritable capabilities, which children would inherit.
    rustix::thread::clear_ambient_capability_set()?;
    let none = rustix::thread::CapabilitySet::empty();
    let sets = rustix::thread::CapabilitySets { effective: none, permitted: none, inheritable: none };
    Ok(rustix::thread::set_capabilities(None, sets)?)
}

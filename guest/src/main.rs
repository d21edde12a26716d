//! The helper: process 1 of every guest that Porthole starts. It runs the sandbox's command, serves `exec`, and relays
//! to servers on the guest's loopback.
//!
//! With no argument, it is a VM's init. As `porthole-guest process SETUP`, it runs under bubblewrap. As `porthole-guest
//! serve`, it is an ordinary service in an `external` guest. It also runs itself, to serve SFTP or an operation on files.

mod background;
mod boot;
mod children;
mod exec;
mod files;
mod frames;
mod freezer;
mod kind;
mod mounts;
mod network;
mod overlay;
mod power;
mod privileges;
mod relay;
mod requests;
mod restore;
mod running;
mod seccomp;
mod sftp;
mod start;
mod terminal;
mod trust_store;
mod usage;
mod users;

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use porthole_helper_protocol::{Identity, PORT, ProcessSetup};
use rustix::fs::Mode;

use crate::children::Children;
use crate::kind::Kind;

const ROOT_HOME: &str = "/root";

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
    let (kind, home) = match arguments {
        ["serve"] => (Kind::External, std::env::var("HOME").unwrap_or("/".into())),
        _ if !rustix::process::getpid().is_init() => {
            return Err(io::Error::other("inside a sandbox, run: porthole-guest serve"));
        }
        ["process", setup] => confine(serde_json::from_str(setup)?)?,
        _ => boot::bring_up().map(|()| (Kind::Vm, ROOT_HOME.into()))?,
    };

    let children = Children::start_reaping(home);
    if kind == Kind::Vm {
        power::serve_signals(Arc::clone(&children))?;
    }
    let address = if kind == Kind::External { Ipv4Addr::UNSPECIFIED } else { network::GUEST };
    let listener = TcpListener::bind((address, PORT))?;
    loop {
        match listener.accept() {
            Ok((stream, peer)) if peer.ip() == network::GATEWAY => {
                let children = Arc::clone(&children);
                // If no thread can be spawned, the connection is dropped, and the host sees it close.
                let _ = thread::Builder::new()
                    .spawn(move || while let Ok(true) = requests::serve(&stream, kind, &children) {});
            }
            Ok(_) => {}
            Err(_) => thread::sleep(Duration::from_millis(50)),
        }
    }
}

/// Returns the kind of guest, and its home folder.
fn confine(ProcessSetup { identity, forbids_set_id }: ProcessSetup) -> io::Result<(Kind, String)> {
    let (kind, home) = match identity {
        Identity::User { id, home } => privileges::become_user(id).map(|()| (Kind::Unprivileged, home))?,
        Identity::Root { namespace } => {
            privileges::become_container_root(namespace).map(|()| (Kind::Container, ROOT_HOME.into()))?
        }
    };
    seccomp::install(forbids_set_id, kind == Kind::Container && *users::HAS_ONE_ID).map(|()| (kind, home))
}

//! Runs one role in this process: it takes what needs root, gives root up, and only then starts threads.

use std::io::{self, Write};

use anyhow::{Context, Result};
use porthole_config::settings::Settings;
use porthole_control::Control;
use porthole_edge::{Edge, Gateway};
use porthole_vmm_agent::Host;
use porthole_wire::{Role, StateDir};
use rustix::process::{Resource, Rlimit};
use tokio::runtime::Runtime;

use super::{privilege, state};

pub(crate) fn run_alone(role: Role, settings: &Settings, state: &StateDir) -> Result<()> {
    run(role, settings, state, false)
}

/// The supervisor sends the settings that it started with as one line, and holds the pipe open.
pub(crate) fn run_supervised(role: Role, state: &StateDir) -> Result<()> {
    // Started through /proc/self/exe, the process would be listed as "exe".
    let _ = rustix::thread::set_name(c"porthole");
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    run(role, &serde_json::from_str(&line).context("the supervisor sent no settings")?, state, true)
}

fn run(role: Role, settings: &Settings, state: &StateDir, is_supervised: bool) -> Result<()> {
    super::start_logging();
    let state = state::enter(state.root(), settings)?;
    let _lock = state::lock(role.name())?;
    let files = rustix::process::getrlimit(Resource::Nofile);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;

    let start = || -> Result<Runtime> {
        let uids = settings.host.first_uid;
        if role != Role::Host {
            privilege::become_user(role.uid(uids), Role::shared_gid(uids), state.root())?;
        }
        if is_supervised {
            std::thread::spawn(end_with_supervisor);
        }
        Ok(Runtime::new()?)
    };
    let ready =
        || if is_supervised { drop(writeln!(io::stdout(), "ready")) } else { tracing::info!(%role, "ready") };

    match role {
        Role::Control => {
            Control::prepare(settings, &state).and_then(|control| start()?.block_on(control.run(ready)))
        }
        Role::Edge => Edge::prepare(settings, &state).and_then(|edge| start()?.block_on(edge.run(ready))),
        Role::Gateway => {
            Gateway::prepare(settings, &state).and_then(|gateway| start()?.block_on(gateway.run(ready)))
        }
        Role::Host => Host::prepare(settings, &state).and_then(|host| start()?.block_on(host.run(ready))),
    }
    .context(role)
}

/// A role that outlived a killed supervisor would keep the next one from starting.
fn end_with_supervisor() {
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    std::process::exit(0);
}

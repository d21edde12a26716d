//! Runs one role in this process: it takes what needs root, gives root up, and only then starts threads.

use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use porthole_config::settings::Settings;
use porthole_control::Control;
use porthole_edge::{Edge, Gateway, Tunnel};
use porthole_runtime::channel::Listener;
use porthole_runtime::drain::{RoleProcess, RoleReport};
use porthole_runtime::{StateDir, drain, predecessors};
use porthole_vmm_agent::Host;
use porthole_wire::Role;
use rustix::process::{Resource, Rlimit};
use tokio::runtime::Runtime;

use super::ports::Ports;
use super::process::{Briefing, Order};
use super::{privilege, rootless, state, telemetry};

pub(crate) fn run_alone(role: Role, settings: Settings, state: &StateDir) -> Result<()> {
    ensure!(
        Role::all_under(&settings).contains(&role),
        "[cluster] roles does not give this machine a {role}"
    );
    let state = state::enter(state.root(), &settings)?;
    drop(state::lock(role.name())?);
    let ports = Ports::bind(&settings, &[role], &Ports::default())?;
    run(role, &state, Briefing { settings, ports, is_successor: false }, None)
}

/// Standard input is a socket to the supervisor, which has entered the state folder.
pub(crate) fn run_supervised(role: Role, state: &StateDir) -> Result<()> {
    // Started through a descriptor, the process would be listed by that number.
    let _ = rustix::thread::set_name(c"porthole");
    let supervisor = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let briefing = hear().context("the supervisor sent no settings")?;
    run(role, state, briefing, Some(supervisor.try_clone()?)).inspect_err(|error| {
        // The supervisor says it, in the form that the logs have.
        RoleReport::Failed(format!("{error:#}")).tell(&supervisor);
        std::process::exit(1)
    })
}

fn run(
    role: Role,
    state: &StateDir,
    briefing: Briefing<Settings>,
    supervisor: Option<UnixStream>,
) -> Result<()> {
    let Briefing { settings, ports, is_successor } = briefing;
    let (settings, uids) = (&settings, settings.host.first_uid);
    let early_logs = telemetry::log_for_now(settings.telemetry.logs);
    let files = rustix::process::getrlimit(Resource::Nofile);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;

    let is_supervised = supervisor.is_some();
    let tracking = Cell::new(None);
    let take_office = || -> Result<RoleProcess> {
        if let Some(supervisor) = &supervisor {
            RoleReport::Prepared.tell(supervisor);
            if let Order::BeginAfter(pids) = hear().context("the supervisor has gone")? {
                tracking.set(Some(predecessors::track(pids).context("cannot watch the replaced processes")?));
            }
        }
        Ok(RoleProcess::new(state::lock(role.name())?, supervisor, is_successor))
    };
    let start = || -> Result<Runtime> {
        let exporter = telemetry::Exporter::prepare(settings)?;
        privilege::give_up(role, uids, state.root())?;
        if is_supervised {
            std::thread::spawn(obey_supervisor);
        }
        let runtime = Runtime::new()?;
        if let Some(tracking) = tracking.take() {
            runtime.spawn(tracking);
        }
        drop(early_logs);
        telemetry::start(role, settings, exporter.map(|exporter| exporter.on(runtime.handle())))?;
        Ok(runtime)
    };
    let serve = || match role {
        Role::Control => {
            let (api, members) = ports.of_control()?;
            let (control, process) = (Control::prepare(settings, state, api, members)?, take_office()?);
            let listener = Listener::bind(role, uids)?;
            serve_to_the_end(start()?, control.run(listener, &process))
        }
        Role::Host => {
            rootless::leave_network()?;
            let (host, process) = (Host::prepare(settings, state)?, take_office()?);
            let listener = Listener::bind(role, uids)?;
            serve_to_the_end(start()?, host.run(listener, &process))
        }
        Role::Edge => {
            let (edge, process) = (Edge::prepare(settings, state, ports.of_edge()?)?, take_office()?);
            serve_to_the_end(start()?, edge.run(&process))
        }
        Role::Tunnel => {
            let (tunnel, process) = (Tunnel::prepare(settings, state, ports.of_tunnel()?)?, take_office()?);
            serve_to_the_end(start()?, tunnel.run(&process))
        }
        Role::Gateway => {
            let (gateway, process) = (Gateway::prepare(settings, state)?, take_office()?);
            serve_to_the_end(start()?, gateway.run(&process))
        }
    };
    serve().context(role)
}

/// Nothing is dropped at the end, so that no task takes that for a reason to clear anything away.
fn serve_to_the_end(runtime: Runtime, role: impl Future<Output = Result<()>>) -> Result<()> {
    runtime.block_on(async { role.await.map(|()| std::process::exit(0)) })
}

fn hear<T: serde::de::DeserializeOwned>() -> Option<T> {
    serde_json::from_str(&io::stdin().lines().next()?.ok()?).ok()
}

/// A role that outlived a killed supervisor would keep the next one from starting.
fn obey_supervisor() {
    while let Some(Order::Retire) = hear() {
        drain::begin();
    }
    std::process::exit(0);
}

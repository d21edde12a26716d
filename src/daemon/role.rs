//! Runs one role in this process. The role opens what needs root, drops its privileges, and only then starts threads.

use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use futures_util::future::LocalBoxFuture;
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

use super::child::{Instruction, Startup};
use super::ports::Ports;
use super::{privilege, rootless, state_dir, telemetry};

pub(crate) fn run_alone(role: Role, settings: Settings, state: &StateDir) -> Result<()> {
    let is_enabled = Role::enabled_by(&settings).contains(&role);
    ensure!(is_enabled, "[cluster] roles does not give this machine a {role}");
    let state = state_dir::prepare(state.root(), &settings)?;
    drop(state_dir::lock(role.name())?);
    let ports = Ports::bind(&settings, &[role], None)?;
    run(role, &state, Startup { settings, ports, is_successor: false }, None)
}

/// Runs a role as the supervisor's child. Standard input is a socket to the supervisor, and the working directory
/// is already the state folder.
pub(crate) fn run_supervised(role: Role, state: &StateDir) -> Result<()> {
    // The binary was executed as /proc/self/fd/N, so `ps` would otherwise show the process as N.
    let _ = rustix::thread::set_name(c"porthole");
    let supervisor = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let startup = read_message().context("the supervisor sent no settings")?;
    run(role, state, startup, Some(supervisor.try_clone()?)).inspect_err(|error| {
        // The supervisor logs the error, so that it appears in the configured log format.
        RoleReport::Failed(format!("{error:#}")).send_to(&supervisor);
        std::process::exit(1)
    })
}

fn run(
    role: Role,
    state: &StateDir,
    startup: Startup<Settings>,
    supervisor: Option<UnixStream>,
) -> Result<()> {
    let Startup { settings, ports, is_successor } = startup;
    let (settings, uids) = (&settings, settings.host.first_uid);
    let early_logs = telemetry::log_on_this_thread(settings.telemetry.logs);
    let files = rustix::process::getrlimit(Resource::Nofile);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;

    let is_supervised = supervisor.is_some();
    let tracking = Cell::new(None);
    // Waits for the supervisor's go-ahead, which in a reload comes after the old process has released the lock.
    let acquire_role = || -> Result<RoleProcess> {
        if let Some(supervisor) = &supervisor {
            RoleReport::Prepared.send_to(supervisor);
            if let Instruction::StartAfter(pids) = read_message().context("the supervisor has exited")? {
                tracking.set(Some(predecessors::track(pids).context("cannot watch the replaced processes")?));
            }
        }
        Ok(RoleProcess::new(state_dir::lock(role.name())?, supervisor, is_successor))
    };
    let start = || -> Result<Runtime> {
        let export_client = telemetry::export_client(settings)?;
        privilege::drop_privileges(role, uids, state.root())?;
        if is_supervised {
            std::thread::spawn(follow_instructions);
        }
        let runtime = Runtime::new()?;
        if let Some(tracking) = tracking.take() {
            runtime.spawn(tracking);
        }
        drop(early_logs);
        telemetry::start(role, settings, export_client, runtime.handle())?;
        Ok(runtime)
    };
    let serve = || match role {
        Role::Control => {
            let (api, members) = ports.into_control()?;
            let (control, process) = (Control::prepare(settings, state, api, members)?, acquire_role()?);
            let listener = Listener::bind(role, uids)?;
            serve_and_exit(start()?, control.run(listener, &process))
        }
        Role::Host => {
            rootless::leave_network()?;
            let (host, process) = (Host::prepare(settings, state)?, acquire_role()?);
            let listener = Listener::bind(role, uids)?;
            serve_and_exit(start()?, host.run(listener, &process))
        }
        Role::Edge => {
            let (edge, process) = (Edge::prepare(settings, state, ports.into_edge()?)?, acquire_role()?);
            serve_and_exit(start()?, edge.run(&process))
        }
        Role::Tunnel => {
            let (tunnel, process) =
                (Tunnel::prepare(settings, state, ports.into_tunnel()?)?, acquire_role()?);
            serve_and_exit(start()?, tunnel.run(&process))
        }
        Role::Gateway => {
            let (gateway, process) = (Gateway::prepare(settings, state)?, acquire_role()?);
            serve_and_exit(start()?, gateway.run(&process))
        }
    };
    serve().context(role)
}

/// Exits without dropping the runtime's tasks, whose destructors would clean up things that must outlive the
/// process. Each role boxes its future, so that its code is compiled in its own crate and not in this one.
fn serve_and_exit(runtime: Runtime, role: LocalBoxFuture<'_, Result<()>>) -> Result<()> {
    runtime.block_on(async { role.await.map(|()| std::process::exit(0)) })
}

fn read_message<T: serde::de::DeserializeOwned>() -> Option<T> {
    serde_json::from_str(&io::stdin().lines().next()?.ok()?).ok()
}

/// Starts draining when told to, and exits when the supervisor does: an orphaned role would keep its lock, and
/// so stop the next supervisor from starting.
fn follow_instructions() {
    while let Some(Instruction::Drain) = read_message() {
        drain::start();
    }
    std::process::exit(0);
}

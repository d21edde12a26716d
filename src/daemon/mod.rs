//! Running Porthole: one role in this process, or all four under a supervisor.

mod copies;
mod privilege;
mod role;
mod state;
mod supervisor;

use std::io::IsTerminal;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::path::Path;

use anyhow::{Context, Result};
use porthole_config::settings::{Listen, Settings};
use porthole_wire::{Role, StateDir};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing_subscriber::EnvFilter;

pub(crate) use self::role::{run_alone, run_supervised};
pub(crate) use self::state::enter;
pub(crate) use self::supervisor::Supervisor;
use crate::cli::read_document;

pub(crate) fn load_settings(file: Option<&Path>) -> Result<Settings> {
    let Some(file) = file else { return Ok(Settings::default()) };
    let absolute = std::path::absolute(file)?;
    let locate = |named: &Path| {
        let path = absolute.with_file_name("").join(named);
        if path.is_file() { Ok(path) } else { Err(format!("expected a file at {}", path.display())) }
    };
    Ok(Settings::parse(&read_document(file)?, locate)?)
}

/// For an installation that lasts a moment, beside any other.
pub(crate) fn settings_with_free_ports() -> Result<Settings> {
    let mut settings = Settings::default();
    // All held until all are chosen, so that no two are the same.
    let mut held = Vec::new();
    for listen in
        [&mut settings.edge.https, &mut settings.edge.http, &mut settings.edge.ssh, &mut settings.api.listen]
    {
        let free = |address: std::net::SocketAddr| {
            TcpListener::bind(address).and_then(|tcp| Ok((UdpSocket::bind(tcp.local_addr()?)?, tcp)))
        };
        let sockets = free(listen.0)
            .or_else(|_| free((Ipv4Addr::LOCALHOST, 0).into()))
            .context("cannot find a free port")?;
        *listen = Listen(sockets.1.local_addr()?);
        held.push(sockets);
    }
    Ok(settings)
}

/// Runs every role until a signal comes.
pub(crate) async fn up(settings: Settings, state: &StateDir) -> Result<()> {
    start_logging();
    let mut interrupt = Interrupt::listen()?;
    let state = enter(state.root(), &settings)?;
    let mut supervisor = Supervisor::start(&state, &settings)?;
    let serve = async {
        supervisor.until_ready().await?;
        let (api, edge) = (settings.api.listen, &settings.edge);
        tracing::info!(
            "ready: the API on http://{api}, previews under {} on {} and {}",
            edge.domain,
            edge.https,
            edge.http
        );
        std::future::pending().await
    };
    let outcome = tokio::select! {
        failure = serve => failure,
        () = interrupt.comes() => Ok(()),
    };
    supervisor.stop().await;
    outcome
}

/// Stops the sandboxes that outlived their daemons, and returns how many there were.
pub(crate) async fn down(state: &StateDir) -> Result<usize> {
    privilege::require_root()?;
    let root = state.root().canonicalize().ok().filter(|root| root.join(Role::Host.name()).is_dir());
    let state =
        StateDir::new(root.with_context(|| format!("Porthole has not run in {}", state.root().display()))?);
    std::env::set_current_dir(state.root())?;
    let _lock = state::lock(Role::Host.name()).context("stop `porthole up` first")?;
    porthole_vmm_agent::stop_all(&state).await
}

pub(crate) fn start_logging() {
    let filter =
        EnvFilter::try_from_env("PORTHOLE_LOG").unwrap_or_else(|_| EnvFilter::new("error,porthole=info"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    // Otherwise a log that has been closed would make each further line a panic.
    logs.log_internal_errors(false).with_ansi(std::io::stderr().is_terminal()).init();
}

/// Ctrl-C, `kill`, or a terminal that has gone.
pub(crate) struct Interrupt([Signal; 3]);

impl Interrupt {
    pub(crate) fn listen() -> Result<Self> {
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ]))
    }

    pub(crate) async fn comes(&mut self) {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    }
}

//! Running Porthole: one role in this process, or all of them under a supervisor.

mod at_rest;
mod copies;
mod descriptor;
mod generation;
mod ports;
mod privilege;
mod process;
pub(crate) mod reload;
mod role;
pub(crate) mod rootless;
mod state;
mod supervisor;
mod telemetry;

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;

use anyhow::{Context, Result};
use porthole_config::settings::{Listen, Settings};
use porthole_runtime::StateDir;
use porthole_wire::Role;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub(crate) use self::at_rest::{down, join, move_store, restore_if_down};
use self::reload::{Office, Origin};
pub(crate) use self::role::{run_alone, run_supervised};
pub(crate) use self::state::enter;
pub(crate) use self::supervisor::Supervisor;
pub(crate) use self::telemetry::start_logging;
use crate::document::read_document;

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
pub(crate) async fn up(file: Option<&Path>, state: &StateDir) -> Result<()> {
    let mut interrupt = Interrupt::listen()?;
    let serve = async {
        let mut office = match Office::inherit()? {
            Some(mut office) => {
                office.finish_reload().await;
                office
            }
            None => open_office(file, state).await?,
        };
        match office.serve().await? {}
    };
    tokio::select! {
        failure = serve => failure,
        () = interrupt.comes() => Ok(()),
    }
}

async fn open_office(file: Option<&Path>, state: &StateDir) -> Result<Office> {
    let (settings, origin) = (load_settings(file)?, Origin::note(file)?);
    start_logging(settings.telemetry.logs);
    let mut office = Office::open(Supervisor::start(&enter(state.root(), &settings)?, &settings)?, origin)?;
    office.supervisor.until_ready().await?;
    let (Settings { api, edge, .. }, scheme) =
        (&settings, if settings.api.has_tls() { "https" } else { "http" });
    let offer = |role| match role {
        Role::Control => Some(format!("the API and the dashboard on {scheme}://{}", api.listen)),
        Role::Edge => Some(format!("previews under {} on {} and {}", edge.domain, edge.https, edge.http)),
        Role::Tunnel => Some("sandboxes for the cluster".into()),
        Role::Gateway | Role::Host => None,
    };
    tracing::info!(
        "ready: {}",
        Vec::from_iter(Role::all_under(&settings).into_iter().filter_map(offer)).join(", ")
    );
    let _ = tell_systemd("READY=1");
    Ok(office)
}

fn tell_systemd(news: &str) -> Result<usize> {
    let name = std::env::var("NOTIFY_SOCKET")?;
    let address = name
        .strip_prefix('@')
        .map_or_else(|| SocketAddr::from_pathname(&name), SocketAddr::from_abstract_name)?;
    Ok(UnixDatagram::unbound()?.send_to_addr(news.as_bytes(), &address)?)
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

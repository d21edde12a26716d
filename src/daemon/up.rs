//! `porthole up`: starts the supervisor, or resumes it after a reload, and runs until a shutdown signal.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;

use anyhow::Result;
use porthole_config::settings::Settings;
use porthole_runtime::StateDir;
use porthole_wire::Role;
use tokio::signal::unix::{SignalKind, signal};

use super::reload::{Daemon, Invocation};
use super::supervisor::Supervisor;
use super::{state_dir, telemetry};
use crate::config_file::load_settings;

pub(crate) async fn up(file: Option<&Path>, state: &StateDir) -> Result<()> {
    let shutdown = shutdown_signal()?;
    let serve = async {
        let mut daemon = match Daemon::inherit()? {
            Some(mut daemon) => {
                daemon.finish_reload().await;
                daemon
            }
            None => start(file, state).await?,
        };
        match daemon.serve().await? {}
    };
    tokio::select! {
        failure = serve => failure,
        () = shutdown => Ok(()),
    }
}

/// Installs handlers for SIGINT, SIGTERM and SIGHUP at once, and returns a future that waits for any of the three.
pub(crate) fn shutdown_signal() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

async fn start(file: Option<&Path>, state: &StateDir) -> Result<Daemon> {
    let (settings, invocation) = (load_settings(file)?, Invocation::capture(file)?);
    telemetry::start_logging(settings.telemetry.logs);
    let state = state_dir::prepare(state.root(), &settings)?;
    let mut daemon = Daemon::new(Supervisor::start(&state, &settings)?, invocation)?;
    daemon.supervisor.until_ready().await?;

    let Settings { api, edge, .. } = &settings;
    let scheme = if api.has_tls() { "https" } else { "http" };
    let describe = |role| match role {
        Role::Control => Some(format!("the API and the dashboard on {scheme}://{}", api.listen)),
        Role::Edge => Some(format!("previews under {} on {} and {}", edge.domain, edge.https, edge.http)),
        Role::Tunnel => Some("sandboxes for the cluster".into()),
        Role::Gateway | Role::Host => None,
    };
    let services = Vec::from_iter(Role::enabled_by(&settings).into_iter().filter_map(describe));
    tracing::info!("ready: {}", services.join(", "));
    let _ = notify_systemd("READY=1");
    Ok(daemon)
}

fn notify_systemd(message: &str) -> Result<usize> {
    let name = std::env::var("NOTIFY_SOCKET")?;
    let address = name
        .strip_prefix('@')
        .map_or_else(|| SocketAddr::from_pathname(&name), SocketAddr::from_abstract_name)?;
    Ok(UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address)?)
}

//! The edge: it checks each request for a preview, and only then wakes the sandbox and passes it on.

mod access;
mod admission;
mod certificates;
mod cookies;
mod dial_queue;
mod directory;
mod door;
mod handler;
mod http3;
mod issuers;
mod listeners;
mod observation;
mod pages;
mod plugins;
mod proxy_protocol;
mod session;
mod ssh;
mod tcp;
mod to_guest;
mod to_visitor;
mod updater;
mod visit;
mod websocket;

use std::sync::Arc;

use anyhow::Result;
use http::{HeaderName, HeaderValue};
use porthole_cluster::{HostClients, Membership, watch_client};
use porthole_config::settings::{self, Settings, Telemetry};
use porthole_runtime::drain::RoleProcess;
use porthole_runtime::{StateDir, drain};
use porthole_wire::Role;

use self::admission::Admission;
use self::certificates::Certificates;
use self::directory::Directory;
pub use self::http3::Lane;
use self::issuers::Issuers;
pub use self::listeners::Listeners;
use self::pages::Pages;
use self::updater::Updater;
use crate::proxy::Workers;

pub struct Edge {
    settings: settings::Edge,
    telemetry: Telemetry,
    listeners: Listeners,
    membership: Option<Arc<Membership>>,
    directory: Arc<Directory>,
    certificates: Arc<Certificates>,
    issuers: Issuers,
    pages: Pages,
}

/// What every request can reach.
struct Shared {
    settings: settings::Edge,
    telemetry: Telemetry,
    token_headers: Vec<HeaderName>,
    alt_svc: Option<HeaderValue>,
    directory: Arc<Directory>,
    certificates: Arc<Certificates>,
    issuers: Issuers,
    pages: Pages,
    hosts: HostClients,
    admission: Admission,
    workers: Workers,
}

impl Edge {
    /// Reads the operator's files, while the process is still allowed to.
    pub fn prepare(settings: &Settings, state: &StateDir, listeners: Listeners) -> Result<Self> {
        porthole_plugin_host::Runtime::prepare();
        let (edge, directory) = (&settings.edge, Arc::new(Directory::default()));
        Ok(Self {
            settings: edge.clone(),
            telemetry: settings.telemetry.clone(),
            listeners,
            membership: Membership::open(settings, state, Role::Edge)?,
            certificates: Arc::new(Certificates::open(edge, Arc::clone(&directory), state.of(Role::Edge))?),
            issuers: Issuers::new(settings)?,
            pages: Pages::load(edge)?,
            directory,
        })
    }

    pub async fn run(self, process: &RoleProcess) -> Result<()> {
        let Self { settings, telemetry, listeners, membership, directory, certificates, issuers, pages } =
            self;
        let hosts = HostClients::new(membership.clone(), {
            let directory = Arc::clone(&directory);
            move |host, notice| directory.heed(host, notice)
        });
        certificates.recall();
        tokio::spawn(Arc::clone(&certificates).watch_files());
        issuers.keep_fresh();

        let further = settings.token_headers.iter().map(|name| name.as_str());
        let token_headers = [porthole_runtime::token::HEADER]
            .into_iter()
            .chain(further)
            .map(str::parse)
            .collect::<Result<_, _>>()?;
        let alt_svc = settings
            .http3
            .then(|| visit::header_value(format!("h3=\":{}\"; ma=86400", settings.https_port())));
        let keep_routes = membership.as_ref().map(|membership| membership.settings.keep_routes);
        let updater = Updater::new(Arc::clone(&directory), Arc::clone(&certificates), keep_routes);
        let shared = Arc::new(Shared {
            telemetry,
            admission: Admission::new(&settings),
            workers: Workers::start(settings.threads.map(Into::into))?,
            settings,
            token_headers,
            alt_svc,
            directory,
            certificates,
            issuers,
            pages,
            hosts,
        });
        let (informed, is_informed) = tokio::sync::oneshot::channel();
        let serve = async {
            // Visitors who come during a reload wait, where an edge that knows nothing would refuse them.
            if process.is_successor {
                let _ = is_informed.await;
                listeners.serve(&shared)?;
            } else {
                listeners.serve(&shared)?;
                let _ = is_informed.await;
            }
            process.ready();
            drain::draining().await;
            process.release_and_drain().await;
            Ok(())
        };
        tokio::select! {
            never = watch_client::follow(updater, membership.as_deref(), || _ = informed.send(())) => never,
            served = serve => served,
        }
    }
}

//! The edge role: the reverse proxy for previews. It checks each request, and only then wakes the sandbox and
//! forwards the request. `handler` lists a request's phases.

mod access;
mod address;
mod admission;
mod authorization;
mod backend;
mod certificates;
mod checked_pages;
mod connection;
mod credentials;
mod cross_site_form;
mod dial;
mod dial_queue;
mod directory;
mod early_hints;
mod error_pages;
mod forward;
mod guest_call;
mod guest_tls;
mod handler;
mod headers;
mod host_learning;
mod http3;
mod idle_tabs;
mod issuers;
mod listeners;
mod plugins;
mod port_forward;
mod proxy_protocol;
mod quic_limits;
mod recent_requests;
mod refusals;
mod request_record;
mod service_worker;
mod session;
mod sign_in;
mod sign_in_key;
mod ssh;
mod state;
mod telemetry;
mod updater;
mod visitor_address;
mod websocket;

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;
use porthole_cluster::{HostClients, Membership, watch_client};
use porthole_config::settings::{self, Settings, Telemetry};
use porthole_runtime::drain::RoleProcess;
use porthole_runtime::oidc::Provider;
use porthole_runtime::{StateDir, drain};
use porthole_wire::Role;

use self::admission::Admission;
use self::certificates::Certificates;
use self::directory::Directory;
use self::error_pages::ErrorPages;
pub use self::http3::QuicSocket;
use self::issuers::Issuers;
pub use self::listeners::Listeners;
use self::state::EdgeState;
use self::updater::Updater;
use crate::proxy::Workers;
use crate::proxy::limits::ConcurrencyLimit;

pub struct Edge {
    settings: settings::Edge,
    telemetry: Telemetry,
    listeners: Listeners,
    membership: Option<Arc<Membership>>,
    directory: Arc<Directory>,
    certificates: Arc<Certificates>,
    issuers: Issuers,
    provider: Option<Provider>,
    error_pages: ErrorPages,
}

impl Edge {
    /// Reads the operator's files, before the process gives up its privileges.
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
            provider: sign_in::provider(settings)?,
            error_pages: ErrorPages::load(edge)?,
            directory,
        })
    }

    pub fn run(self, process: &RoleProcess) -> LocalBoxFuture<'_, Result<()>> {
        Box::pin(self.serve(process))
    }

    async fn serve(self, process: &RoleProcess) -> Result<()> {
        let Self { settings, listeners, membership, directory, certificates, issuers, .. } = self;
        let hosts = HostClients::new(membership.clone(), {
            let directory = Arc::clone(&directory);
            move |host, notice| directory.on_host_event(host, notice)
        });
        certificates.load_stored();
        tokio::spawn(Arc::clone(&certificates).watch_files());
        issuers.spawn_refresh();

        let extra_headers = settings.token_headers.iter().map(|name| name.as_str());
        let token_headers = [porthole_runtime::token::HEADER, porthole_runtime::token::E2B_HEADER]
            .into_iter()
            .chain(extra_headers);
        let token_headers = token_headers.map(str::parse).collect::<Result<_, _>>()?;
        let alt_svc = format!("h3=\":{}\"; ma=86400", settings.https_port());
        let alt_svc = settings.http3.then(|| headers::header_value(alt_svc));
        let keep_routes = membership.as_ref().map(|membership| membership.settings.keep_routes);
        let oidc_issuer = settings.oidc.as_ref().map(|oidc| oidc.issuer.clone());
        let updater =
            Updater::new(Arc::clone(&directory), Arc::clone(&certificates), keep_routes, oidc_issuer);
        let state = Arc::new(EdgeState {
            telemetry: self.telemetry,
            admission: Admission::new(&settings),
            workers: Workers::start(settings.threads.map(Into::into))?,
            settings,
            token_headers,
            alt_svc,
            directory,
            certificates,
            issuers,
            provider: self.provider,
            error_pages: self.error_pages,
            forms: ConcurrencyLimit::default(),
            anonymous_forms: ConcurrencyLimit::default(),
            hosts,
        });
        let (synced, first_sync) = tokio::sync::oneshot::channel();
        let serve = async {
            // After a reload, accept only once control's snapshot has arrived. Visitors wait in the listen queue
            // until then, whereas an edge without routes would refuse them.
            if process.is_successor {
                let _ = first_sync.await;
                listeners.serve(&state)?;
            } else {
                listeners.serve(&state)?;
                let _ = first_sync.await;
            }
            process.ready();
            drain::draining().await;
            process.release_and_drain().await;
            Ok(())
        };
        tokio::select! {
            never = watch_client::follow(updater, membership.as_deref(), || _ = synced.send(())) => never,
            served = serve => served,
        }
    }
}

//! The edge: it checks each request for a preview, and only then wakes the sandbox and passes it on.

mod access;
mod certificates;
mod cookies;
mod directory;
mod door;
mod handler;
mod http3;
mod issuers;
mod listeners;
mod pages;
mod plugins;
mod proxy_protocol;
mod session;
mod ssh;
mod tcp;
mod to_guest;
mod to_visitor;
mod visit;
mod websocket;

use std::sync::Arc;

use anyhow::Result;
use http::{HeaderName, HeaderValue};
use porthole_config::settings::{self, Settings};
use porthole_wire::{HostLink, Role, StateDir, watch};

use self::certificates::{Certificates, Kept};
use self::directory::{Directory, Updater};
use self::issuers::Issuers;
use self::listeners::Listeners;
use self::pages::Pages;
use crate::forward::Workers;

pub struct Edge {
    settings: settings::Edge,
    listeners: Listeners,
    directory: Arc<Directory>,
    certificates: Arc<Certificates>,
    issuers: Issuers,
    pages: Pages,
}

/// What every request can reach.
struct Shared {
    settings: settings::Edge,
    token_headers: Vec<HeaderName>,
    alt_svc: Option<HeaderValue>,
    directory: Arc<Directory>,
    certificates: Arc<Certificates>,
    issuers: Issuers,
    pages: Pages,
    host: HostLink,
    workers: Workers,
}

impl Edge {
    /// Binds the ports and reads the operator's files, while the process is still allowed to.
    pub fn prepare(settings: &Settings, state: &StateDir) -> Result<Self> {
        porthole_plugin_host::Runtime::prepare();
        let (edge, directory) = (&settings.edge, Arc::new(Directory::default()));
        Ok(Self {
            settings: edge.clone(),
            listeners: Listeners::bind(edge)?,
            certificates: Arc::new(Certificates::open(edge, Arc::clone(&directory), state.of(Role::Edge))?),
            issuers: Issuers::new(settings)?,
            pages: Pages::load(edge)?,
            directory,
        })
    }

    pub async fn run(self, ready: impl FnOnce()) -> Result<()> {
        let Self { settings, listeners, directory, certificates, issuers, pages } = self;
        let host = HostLink::default();
        host.connect({
            let directory = Arc::clone(&directory);
            move |notice| directory.heed(notice)
        });
        certificates.recall();
        tokio::spawn(Arc::clone(&certificates).watch_files());
        issuers.keep_fresh();

        let further = settings.token_headers.iter().map(|name| name.as_str());
        let token_headers =
            ["x-porthole-token"].into_iter().chain(further).map(str::parse).collect::<Result<_, _>>()?;
        let alt_svc = settings
            .http3
            .then(|| visit::header_value(format!("h3=\":{}\"; ma=86400", settings.https_port())));
        let updater = Updater {
            directory: Arc::clone(&directory),
            certificates: Arc::clone(&certificates),
            kept: Kept::default(),
        };
        listeners.serve(&Arc::new(Shared {
            workers: Workers::start(settings.threads.map(Into::into))?,
            settings,
            token_headers,
            alt_svc,
            directory,
            certificates,
            issuers,
            pages,
            host,
        }))?;
        watch::follow(updater, ready).await
    }
}

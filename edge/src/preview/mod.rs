//! The edge: it checks each request for a preview, and only then wakes the sandbox and passes it on.

mod access;
mod certificates;
mod cookies;
mod directory;
mod door;
mod handler;
mod listeners;
mod pages;
mod session;
mod to_guest;
mod to_visitor;
mod visit;

use std::sync::Arc;

use anyhow::Result;
use http::HeaderName;
use porthole_config::settings::{self, Settings};
use porthole_wire::{HostLink, Role, StateDir, watch};

use self::certificates::Certificates;
use self::directory::Directory;
use self::listeners::Listeners;
use self::pages::Pages;

pub struct Edge {
    settings: settings::Edge,
    listeners: Listeners,
    certificates: Arc<Certificates>,
    pages: Pages,
}

/// What every request can reach. None of it is behind a lock that sandboxes share.
struct Shared {
    settings: settings::Edge,
    token_headers: Vec<HeaderName>,
    directory: Arc<Directory>,
    host: HostLink,
    pages: Pages,
}

impl Edge {
    /// Binds the ports and reads the operator's files, while the process is still allowed to.
    pub fn prepare(settings: &Settings, state: &StateDir) -> Result<Self> {
        let settings = settings.edge.clone();
        Ok(Self {
            listeners: Listeners::bind(&settings)?,
            certificates: Arc::new(Certificates::open(&settings, state.of(Role::Edge))),
            pages: Pages::load(&settings)?,
            settings,
        })
    }

    pub async fn run(self, ready: impl FnOnce()) -> Result<()> {
        let Self { settings, listeners, certificates, pages } = self;
        let directory = Arc::new(Directory::default());
        let host = HostLink::spawn({
            let directory = Arc::clone(&directory);
            move |notice| directory.heed(notice)
        });
        let further = settings.token_headers.iter().map(|name| name.as_str());
        let token_headers =
            ["x-porthole-token"].into_iter().chain(further).map(str::parse).collect::<Result<_, _>>()?;

        let updater =
            directory::Updater { directory: Arc::clone(&directory), certificates: Arc::clone(&certificates) };
        listeners
            .serve(&Arc::new(Shared { settings, token_headers, directory, host, pages }), certificates)?;
        watch::follow(updater, ready).await
    }
}

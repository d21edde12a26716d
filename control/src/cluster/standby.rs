//! A control that is not in office. It passes the API on to the one that is, keeps that one's keys, and waits for
//! the store's lock.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::response::IntoResponse;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use porthole_api::backup_keys::BackupKeys;
use porthole_cluster::watch_client::Follower;
use porthole_cluster::{Membership, Protocol, watch_client};
use porthole_runtime::channel::Sender;
use porthole_runtime::tcp::accept;
use porthole_runtime::{StateDir, drain, write_atomically};
use porthole_wire::Role;
use porthole_wire::watch::{BackupKeyFile, MasterKey, Report, StandbyChange, Update};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, split};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use crate::connections::Connection;
use crate::server::Entrance;
use crate::store::{Address, MASTER_KEY, NEXT_MASTER_KEY, Store};
use crate::{backup_key_file, error, first_key, revocation};

/// How long a client waits for a control to take office.
const VACANCY_TOLERATED: Duration = Duration::from_secs(4);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// An attempt waits longer than this for the lock, so one that fails sooner has not reached the server.
const LOCK_WAIT: Duration = Duration::from_secs(4);

pub(crate) struct Standby<'a> {
    pub(crate) membership: &'a Arc<Membership>,
    pub(crate) state: &'a StateDir,
    pub(crate) entrance: &'a Entrance,
}

impl Standby<'_> {
    /// Returns when this control has the store to itself. `members` is the port that it then has to serve.
    pub(crate) async fn serve(
        self,
        address: &Address,
        members: TcpListener,
        ready: impl FnOnce(),
    ) -> anyhow::Result<Store> {
        let (Self { membership, state, entrance }, api) = (&self, self.entrance.listener()?);
        let turn_away = async {
            loop {
                drop(accept(&members).await);
            }
        };
        let pass_on = async {
            loop {
                let (stream, client) = accept(&api).await;
                let (opening, membership) = (entrance.open(stream), Arc::clone(membership));
                let place = entrance.connections.admit(client.ip());
                tokio::spawn(drain::as_work(async move {
                    relay(place.serve(opening).await??, place, &membership).await
                }));
            }
        };
        tokio::select! {
            store = await_office(state.of(Role::Control), address) => store,
            never = watch_client::follow(&self, Some(membership), ready) => never,
            never = turn_away => never,
            never = pass_on => never,
        }
    }
}

impl Follower for &Standby<'_> {
    type Change = StandbyChange;

    async fn apply(
        &mut self,
        update: Update<StandbyChange>,
        _: &Sender<Report>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let folder = self.state.of(Role::Control);
        for change in update.changes {
            match change {
                StandbyChange::Keys { master: MasterKey(master), api, authority, backup } => {
                    write_atomically(&folder.join(MASTER_KEY), &master)?;
                    first_key::write(self.state, &api)?;
                    self.entrance.identity.issue_from(&authority.into())?;
                    if let Some(BackupKeyFile(lines)) = backup {
                        backup_key_file::add(&folder, BackupKeys::from_lines(lines.expose().as_bytes()))?;
                    }
                }
                StandbyChange::NextMasterKey(MasterKey(next)) => {
                    write_atomically(&folder.join(NEXT_MASTER_KEY), &next)?
                }
                StandbyChange::ValidApiKeys(valid) => revocation::keep_only(valid),
            }
        }
        Ok(())
    }

    fn distrust(&mut self) {
        revocation::keep_only(Default::default());
    }
}

async fn await_office(folder: PathBuf, address: &Address) -> anyhow::Result<Store> {
    let mut was_failing = false;
    loop {
        sleep(RETRY_PAUSE).await;
        if !folder.join(MASTER_KEY).exists() {
            continue;
        }
        let (folder, address, began) = (folder.clone(), address.clone(), std::time::Instant::now());
        match tokio::task::spawn_blocking(move || Store::open(&folder, Some(&address))).await? {
            Err(error) if matches!(error.downcast_ref(), Some(error::Error::StoreUnavailable(_))) => {
                if !std::mem::replace(&mut was_failing, began.elapsed() < LOCK_WAIT) && was_failing {
                    tracing::warn!("{error:#}; this control cannot take office until that is over");
                }
            }
            opened => return opened,
        }
    }
}

async fn relay(
    client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    place: Connection,
    membership: &Membership,
) -> Option<()> {
    let find = async {
        loop {
            match membership.connect_to_control(Protocol::Api).await {
                Ok((control, _)) => return control,
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
    };
    if let Ok(control) = place.serve(timeout(VACANCY_TOLERATED, find)).await? {
        // Only the control in office sees keys, so its limits take over.
        drop(place);
        return splice(client, control).await.ok();
    }
    let refusal = Router::new().route("/healthz", axum::routing::get(async || "alive\n"));
    let refusal = TowerToHyperService::new(refusal.fallback(async || error::Error::Vacant.into_response()));
    let mut server = http1::Builder::new();
    server.keep_alive(false).timer(TokioTimer::new());
    place.serve(server.serve_connection(TokioIo::new(client), refusal)).await?.ok()
}

/// Ends when control closes the connection, whether or not the client does.
async fn splice(
    client: impl AsyncRead + AsyncWrite,
    control: impl AsyncRead + AsyncWrite,
) -> std::io::Result<()> {
    let ((mut from_client, mut to_client), (mut from_control, mut to_control)) =
        (split(client), split(control));
    let requests = async {
        let _ = copy(&mut from_client, &mut to_control).await;
        let _ = to_control.shutdown().await;
        std::future::pending().await
    };
    tokio::select! {
        never = requests => never,
        answered = copy(&mut from_control, &mut to_client) => answered.map(drop)?,
    }
    to_client.shutdown().await
}

//! A standby control: relays API connections to the leader, stores the leader's keys and the egress log, and waits for the leader's
//! lock.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::response::IntoResponse;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use porthole_api::backup_keys::BackupKeys;
use porthole_cluster::watch_client::{self, Follower};
use porthole_cluster::{Membership, Protocol};
use porthole_plugin_host::BoxError;
use porthole_runtime::channel::Sender;
use porthole_runtime::tcp::accept;
use porthole_runtime::{drain, write_atomically};
use porthole_wire::watch::{BackupKeyFile, MasterKey, Report, StandbyChange, Update};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, split};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use super::standby_log;
use crate::auth::revocation;
use crate::backup_key_file;
use crate::credentials::first_api_key;
use crate::error::{Error, Result};
use crate::http::{ApiListener, Connection};
use crate::installation::Installation;
use crate::store::files::{MASTER_KEY, NEXT_MASTER_KEY};
use crate::store::{PostgresConfig, Store};

/// How long an API client waits for a control to become the leader.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(4);
const RETRY_BACKOFF: Duration = Duration::from_millis(200);
/// An attempt waits longer than this for the lock, so an attempt that fails sooner has not reached PostgreSQL.
const LOCK_WAIT: Duration = Duration::from_secs(4);

pub(crate) struct Standby<'a> {
    pub(crate) membership: &'a Arc<Membership>,
    pub(crate) installation: &'a Installation,
    pub(crate) listener: &'a ApiListener,
}

impl Standby<'_> {
    /// Returns the store once this control is the leader. `members` is the cluster port.
    pub(crate) async fn serve(
        self,
        postgres: &PostgresConfig,
        members: TcpListener,
        ready: impl FnOnce(),
    ) -> anyhow::Result<Store> {
        let (Self { membership, installation, listener }, api) = (&self, self.listener.tcp()?);
        let relay_api = async {
            loop {
                let (stream, client) = accept(&api).await;
                let (handshake, membership) = (listener.handshake(stream), Arc::clone(membership));
                let connection = listener.connections.admit(client.ip());
                tokio::spawn(drain::as_work(async move {
                    relay(connection.serve(handshake).await??, connection, &membership).await
                }));
            }
        };
        tokio::select! {
            store = await_leadership(installation.folder(), postgres) => store,
            never = watch_client::follow(&self, Some(membership), ready) => never,
            never = standby_log::serve(members, membership, installation, postgres) => never,
            never = relay_api => never,
        }
    }
}

impl Follower for &Standby<'_> {
    type Change = StandbyChange;

    async fn apply(&mut self, update: Update<StandbyChange>, _: &Sender<Report>) -> Result<(), BoxError> {
        let folder = self.installation.folder();
        for change in update.changes {
            match change {
                StandbyChange::Keys { master: MasterKey(master), api, authority, backup } => {
                    write_atomically(&folder.join(MASTER_KEY), &master)?;
                    first_api_key::write(&self.installation.state, &api)?;
                    self.installation.api_certificates.issue_from(&authority.into())?;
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

    fn mark_stale(&mut self) {
        revocation::keep_only(Default::default());
    }
}

async fn await_leadership(folder: PathBuf, postgres: &PostgresConfig) -> anyhow::Result<Store> {
    let mut was_failing = false;
    loop {
        sleep(RETRY_BACKOFF).await;
        if !folder.join(MASTER_KEY).exists() {
            continue;
        }
        let (folder, postgres, began) = (folder.clone(), postgres.clone(), std::time::Instant::now());
        match tokio::task::spawn_blocking(move || Store::open(&folder, Some(&postgres))).await? {
            Err(error) if matches!(error.downcast_ref(), Some(Error::Unavailable(_))) => {
                if !std::mem::replace(&mut was_failing, began.elapsed() < LOCK_WAIT) && was_failing {
                    tracing::warn!("{error:#}; this control cannot become the leader until then");
                }
            }
            opened => return opened,
        }
    }
}

async fn relay(
    client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    connection: Connection,
    membership: &Membership,
) -> Option<()> {
    let find = async {
        loop {
            match membership.connect_to_control(Protocol::Api).await {
                Ok((control, _)) => return control,
                Err(_) => sleep(RETRY_BACKOFF).await,
            }
        }
    };
    if let Ok(control) = connection.serve(timeout(ELECTION_TIMEOUT, find)).await? {
        // Only the leader sees API keys, so the leader's connection limits apply from here on.
        drop(connection);
        return splice(client, control).await.ok();
    }
    let refusal = Router::new().route("/healthz", axum::routing::get(async || "alive\n"));
    let refusal = TowerToHyperService::new(refusal.fallback(async || Error::NoLeader.into_response()));
    let mut server = http1::Builder::new();
    server.keep_alive(false).timer(TokioTimer::new());
    connection.serve(server.serve_connection(TokioIo::new(client), refusal)).await?.ok()
}

/// Ends when the leader closes the connection, whether or not the client does.
async fn splice(client: impl AsyncRead + AsyncWrite, control: impl AsyncRead + AsyncWrite) -> io::Result<()> {
    let ((mut from_client, mut to_client), (mut from_control, mut to_control)) =
        (split(client), split(control));
    let requests = async {
        let _ = copy(&mut from_client, &mut to_control).await;
        let _ = to_control.shutdown().await;
        std::future::pending().await
    };
    tokio::select! {
        never = requests => never,
        copied = copy(&mut from_control, &mut to_client) => copied.map(drop)?,
    }
    to_client.shutdown().await
}

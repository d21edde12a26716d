//! A standby's work on the egress log: it stores the batches that gateways send it, and exports the log.

use std::sync::Arc;
use std::time::Duration;

use porthole_cluster::{Accepted, Membership, Peer};
use porthole_config::Name;
use porthole_runtime::channel::{self, MAX_FROM_CALLER};
use porthole_runtime::{metrics, tcp};
use porthole_wire::Role;
use porthole_wire::watch::LogBatch;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;

use crate::error::Result;
use crate::installation::Installation;
use crate::log::{Log, attribution};
use crate::store::{PostgresConfig, Readers};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Enough to keep the one writer busy, with few connections to PostgreSQL.
const BATCHES_AT_ONCE: usize = 4;

struct StandbyLog {
    membership: Arc<Membership>,
    store: Readers,
    log: Arc<Log>,
    permits: Semaphore,
}

/// Closes every other kind of connection to the cluster port.
pub(super) async fn serve(
    members: TcpListener,
    membership: &Arc<Membership>,
    installation: &Installation,
    postgres: &PostgresConfig,
) -> ! {
    let refuse = async {
        loop {
            drop(tcp::accept(&members).await);
        }
    };
    let standby = tokio::select! {
        standby = StandbyLog::open(membership, installation, postgres) => Arc::new(standby),
        never = refuse => never,
    };
    let mut tasks = JoinSet::new();
    if let Some(exporter) = installation.log_exporter.clone() {
        tasks.spawn(exporter.keep_exporting(Arc::clone(&standby.log), true));
    }
    loop {
        let ((stream, _), standby) = (tcp::accept(&members).await, Arc::clone(&standby));
        while tasks.try_join_next().is_some() {}
        tasks.spawn(async move { _ = standby.serve_gateway(stream).await });
    }
}

impl StandbyLog {
    /// Waits until the leader has created the log, and has sent this control the master key.
    async fn open(
        membership: &Arc<Membership>,
        installation: &Installation,
        postgres: &PostgresConfig,
    ) -> Self {
        loop {
            let (folder, postgres, max_size) =
                (installation.folder(), postgres.clone(), installation.settings.log.max_size);
            let open = move || {
                anyhow::Ok((
                    Log::open_as_standby(&postgres, max_size)?,
                    Readers::open_as_standby(&folder, postgres)?,
                ))
            };
            match spawn_blocking(open).await {
                Ok(Ok((log, store))) => {
                    return Self {
                        membership: Arc::clone(membership),
                        store,
                        log,
                        permits: Semaphore::new(BATCHES_AT_ONCE),
                    };
                }
                _ => sleep(RETRY_INTERVAL).await,
            }
        }
    }

    async fn serve_gateway(&self, stream: TcpStream) -> Option<()> {
        let Accepted { stream, version, peer, .. } = self.membership.accept_as_standby(stream).await.ok()?;
        let peer = peer.filter(|peer @ Peer { role, .. }| {
            *role == Role::Gateway && self.membership.name_of(peer).is_some()
        })?;
        let (answers, mut batches) =
            channel::over::<bool, LogBatch>(stream, version, MAX_FROM_CALLER).ok()?;
        loop {
            let (batch, _) = batches.receive().await?;
            // After an error the gateway tries the leader, and then another standby.
            let is_stored = self.store_batch(&self.membership.name_of(&peer)?, batch).await.ok()?;
            answers.send(is_stored).await.ok()?;
        }
    }

    /// Leaves a batch to the leader if the store does not show all its sandboxes on `machine`. Only the leader knows which
    /// sandboxes have just left a host.
    async fn store_batch(&self, machine: &Name, mut batch: LogBatch) -> Result<bool> {
        let _permit = self.permits.acquire().await;
        let names = attribution::names_on(&self.store, &self.log, machine, &batch).await?;
        if attribution::keep_only(&mut batch, &names) > 0 {
            return Ok(false);
        }
        metrics::LOG_ENTRIES.add(1, self.log.write(move |log| log.append(&batch)).await?);
        Ok(true)
    }
}

//! Pulls batches of log entries from the gateways, and appends them to the egress log.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use porthole_config::{Name, SandboxId, ScopedName};
use porthole_wire::Role;
use porthole_wire::watch::{GatewayChange, LogBatch, SandboxLog};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::disk_reserve::DiskReserve;
use crate::error::Result;
use crate::log::Log;
use crate::watch::encode;
use crate::write_queue::WriteQueue;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const CLUSTER_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long a reader of the log waits for the entries that a gateway still buffers.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);
/// Bounds one poll, because under steady traffic a gateway always has another batch.
const MAX_BATCHES_PER_POLL: usize = 8;
/// More than the gateway processes that can be running on one machine.
const MAX_SOURCES: usize = 16;

pub(crate) struct LogCollector {
    pub(crate) log: Arc<Log>,
    pub(crate) queue: Arc<WriteQueue>,
    /// Notified when a batch has been stored.
    pub(crate) stored: watch::Sender<()>,
    reserve: DiskReserve,
    gateways: Mutex<HashMap<Name, Arc<GatewayProgress>>>,
}

#[derive(Default)]
struct GatewayProgress {
    /// For each gateway process, its source id and the last of its batches that this control has stored.
    last_batches: Mutex<Vec<(u32, u32)>>,
    /// Held during a poll, so that polls of one gateway do not overlap.
    polling: tokio::sync::Mutex<()>,
}

impl LogCollector {
    pub(crate) fn new(log: Arc<Log>, queue: Arc<WriteQueue>, reserve: DiskReserve) -> Self {
        Self { log, queue, stored: watch::Sender::default(), reserve, gateways: Mutex::default() }
    }

    pub(crate) async fn keep_polling(&self, machine: &Name) -> ! {
        loop {
            sleep(if self.queue.watchers().is_cluster { CLUSTER_POLL_INTERVAL } else { POLL_INTERVAL }).await;
            self.poll(machine).await;
        }
    }

    /// Waits until the log has every entry from before this call, unless a gateway is down or flooded.
    pub(crate) async fn catch_up(&self) {
        let gateways = self.queue.watchers().with_role(Role::Gateway);
        join_all(gateways.iter().map(|(machine, _)| self.catch_up_with(machine))).await;
    }

    /// Like [`Self::catch_up`], for the gateway of one machine.
    pub(crate) async fn catch_up_with(&self, machine: &Name) {
        let _ = timeout(CATCH_UP_TIMEOUT, self.poll(machine)).await;
    }

    pub(crate) async fn store(&self, machine: &Name, batch: Arc<LogBatch>) -> Result<()> {
        let (stored_batch, mut batch) = ((batch.source, batch.id), Arc::unwrap_or_clone(batch));
        self.drop_foreign_entries(machine, &mut batch).await?;
        self.log.write(move |log| log.append(&batch)).await?;
        let progress = self.progress(machine);
        let mut last_batches = progress.last_batches.lock();
        last_batches.retain(|(source, _)| *source != stored_batch.0);
        last_batches.insert(0, stored_batch);
        last_batches.truncate(MAX_SOURCES);
        drop(last_batches);
        self.stored.send_replace(());
        Ok(())
    }

    async fn poll(&self, machine: &Name) {
        // While the disk is full, the gateway keeps its entries and aggregates them.
        let gateway = self.queue.watchers().of(machine, Role::Gateway);
        let Some(gateway) = gateway.filter(|_| self.reserve.has_room()) else { return };
        let progress = self.progress(machine);
        let _polling = progress.polling.lock().await;
        for _ in 0..MAX_BATCHES_PER_POLL {
            let stored = progress.last_batches.lock().clone();
            let request = encode(&[GatewayChange::CollectLogs { stored: stored.clone() }]);
            // The gateway sends its batch before it acknowledges, so the batch is stored when `confirmed()` returns.
            if !gateway.is_ready() || !gateway.publish(request).confirmed().await {
                return;
            } else if *progress.last_batches.lock() == stored {
                break;
            }
        }
        self.queue.publisher.departures.expire(machine);
    }

    fn progress(&self, machine: &Name) -> Arc<GatewayProgress> {
        Arc::clone(self.gateways.lock().entry(machine.clone()).or_default())
    }

    /// A gateway may log only for sandboxes that are on its host, or have just left it. The names in a batch are not
    /// trusted either, and are replaced with the names that control knows.
    async fn drop_foreign_entries(&self, machine: &Name, batch: &mut LogBatch) -> Result<()> {
        let ids = Vec::from_iter(batch.sandbox_logs.iter().map(|page| page.id.clone()));
        let (names, claimed) = (self.names_on(machine.clone(), ids).await?, batch.sandbox_logs.len());
        let departures = self.queue.publisher.departures.of(machine);
        let departures = departures.lock();
        batch.sandbox_logs.retain_mut(|SandboxLog { id, name, entries, .. }| {
            let Some(known) = names.get(id).or(departures.get(id).map(|(name, _)| name)) else {
                return false;
            };
            name.clone_from(known);
            for entry in entries {
                (entry.sandbox_id, entry.sandbox) = (id.clone(), known.name.clone());
            }
            true
        });
        if let sandboxes @ 1.. = claimed - batch.sandbox_logs.len() {
            tracing::warn!(%machine, sandboxes, "ignored a gateway's log entries for sandboxes that are not on its host");
        }
        Ok(())
    }

    /// The names of the sandboxes among `ids` that `machine` has, or is still cleaning up.
    async fn names_on(&self, machine: Name, ids: Vec<SandboxId>) -> Result<HashMap<SandboxId, ScopedName>> {
        let found = self.queue.read(move |tx| {
            let (mut names, mut deleted, stored) = (HashMap::new(), Vec::new(), tx.names_and_hosts(&ids)?);
            for id in ids {
                match stored.get(&id) {
                    Some((name, Some(host))) if *host == machine => _ = names.insert(id, name.clone()),
                    _ if !tx.hosts_cleaning_up(&id)?.contains(&machine) => {}
                    Some((name, _)) => _ = names.insert(id, name.clone()),
                    None => deleted.push(id),
                }
            }
            Ok((names, deleted))
        });
        let (mut names, deleted) = found.await?;
        if !deleted.is_empty() {
            names.extend(self.log.read(move |log| log.names_of(&deleted)).await?);
        }
        Ok(names)
    }
}

//! Asks the gateways for their log entries, and appends the batches that they do not send to a standby.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use porthole_config::Name;
use porthole_runtime::metrics;
use porthole_wire::Role;
use porthole_wire::watch::{GatewayChange, LogBatch};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::disk_reserve::DiskReserve;
use crate::error::Result;
use crate::log::{Log, attribution};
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
        let mut names = attribution::names_on(&self.queue.readers, &self.log, machine, &batch).await?;
        let ids = batch.sandbox_logs.iter().map(|page| &page.id);
        if ids.clone().any(|id| !names.contains_key(id)) {
            // A departure that the reader has seen may not be published until the writer's turn ends.
            self.queue.transact(|_| Ok(())).await?;
        }
        let departures = self.queue.publisher.departures.of(machine);
        names.extend(ids.filter_map(|id| Some((id.clone(), departures.lock().get(id)?.0.clone()))));
        if let sandboxes @ 1.. = attribution::keep_only(&mut batch, &names) {
            tracing::warn!(%machine, sandboxes, "ignored a gateway's log entries for sandboxes that are not on its host");
        }
        metrics::LOG_ENTRIES.add(0, self.log.write(move |log| log.append(&batch)).await?);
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
            // The gateway confirms only after it has sent its batch, so the batch is stored when `confirmed()` returns.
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
}

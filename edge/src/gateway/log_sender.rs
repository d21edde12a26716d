//! Sends the egress log when the leader asks for it: to a standby control if one takes it, and otherwise to the leader.

use std::sync::Arc;

use parking_lot::Mutex;
use porthole_cluster::LogClient;
use porthole_config::{SandboxId, ScopedName};
use porthole_runtime::channel::{Closed, Sender};
use porthole_wire::Version;
use porthole_wire::watch::{LogBatch, OutstandingItem, Report};

use super::sandbox::{Collector, LogBuffer};
use super::shared::SharedState;

/// Bounds the answer to one request, because under steady traffic there is always another batch.
const MAX_BATCHES: usize = 8;

#[derive(Clone)]
pub(super) struct LogSender {
    shared: Arc<SharedState>,
    collector: Arc<Mutex<Collector>>,
    standby: LogClient,
    /// Held while batches go to the standby.
    sending: Arc<tokio::sync::Mutex<()>>,
}

impl LogSender {
    pub(super) fn new(shared: Arc<SharedState>, standby: LogClient) -> Self {
        Self { shared, collector: Arc::new(Collector::new().into()), standby, sending: Arc::default() }
    }

    pub(super) fn new_buffer(&self, id: SandboxId, name: ScopedName) -> Arc<LogBuffer> {
        self.collector.lock().new_buffer(id, name)
    }

    /// `stored` lists the batches that the leader has stored. Never waits for the standby, which would delay other changes.
    pub(super) async fn send(&self, stored: &[(u32, u32)], leader: &Sender<Report>) -> Result<(), Closed> {
        let Ok(sending) = Arc::clone(&self.sending).try_lock_owned() else { return Ok(()) };
        let Some(batch) = self.next_batch(stored) else { return Ok(()) };
        if leader.version() < Version::V2 || !self.standby.is_connected() {
            return leader.send(Report::LogBatch(batch)).await;
        }
        let (sender, leader, outstanding) =
            (self.clone(), leader.clone(), self.shared.plugins.outstanding().clone());
        outstanding.set(OutstandingItem::Log, true);
        tokio::spawn(async move {
            if let Some(refused) = sender.send_to_standby(batch).await {
                let _ = leader.send(Report::LogBatch(refused)).await;
            }
            outstanding.set(OutstandingItem::Log, false);
            drop(sending);
        });
        Ok(())
    }

    /// Returns the batch that the standby did not store, if any.
    async fn send_to_standby(&self, mut batch: Arc<LogBatch>) -> Option<Arc<LogBatch>> {
        for _ in 0..MAX_BATCHES {
            if !self.standby.send(Arc::clone(&batch)).await {
                return Some(batch);
            }
            batch = self.next_batch(&[(batch.source, batch.id)])?;
        }
        None
    }

    fn next_batch(&self, stored: &[(u32, u32)]) -> Option<Arc<LogBatch>> {
        let batch = self.collector.lock().next_batch(stored);
        if batch.is_none() {
            self.shared.log_collected.notify_waiters();
        }
        batch
    }
}

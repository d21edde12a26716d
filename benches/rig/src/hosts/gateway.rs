//! The gateway of a simulated host. Each of its log batches has one entry for each sandbox, which is the most work for
//! control.

use std::cell::Cell;
use std::collections::HashMap;
use std::error::Error;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::Arc;

use jiff::Timestamp;
use porthole_cluster::watch_client::Follower;
use porthole_cluster::{LogClient, Membership};
use porthole_config::log::{Entry, Event, Protocol, Traffic};
use porthole_config::policy::Outcome;
use porthole_config::{Port, SandboxId, ScopedName};
use porthole_runtime::channel::Sender;
use porthole_wire::watch::{GatewayChange, LogBatch, Report, SandboxLog, Update};

/// As a real gateway's.
const MAX_BATCHES_PER_POLL: usize = 8;

pub(super) struct Gateway {
    /// How many entries are still to be logged.
    pub(super) unlogged: Rc<Cell<u64>>,
    sandboxes: HashMap<SandboxId, ScopedName>,
    standby: LogClient,
    source: u32,
    last_id: u32,
    unstored: Option<Arc<LogBatch>>,
}

impl Gateway {
    pub(super) fn new(membership: &Arc<Membership>) -> Self {
        let (standby, source) = (LogClient::default(), RandomState::new().hash_one(()) as u32);
        tokio::spawn(standby.clone().keep_connected(Arc::clone(membership)));
        Self {
            unlogged: Rc::default(),
            sandboxes: HashMap::new(),
            standby,
            source,
            last_id: 0,
            unstored: None,
        }
    }

    async fn send_log(
        &mut self,
        stored: &[(u32, u32)],
        leader: &Sender<Report>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        self.unstored.take_if(|batch| stored.contains(&(batch.source, batch.id)));
        for _ in 0..MAX_BATCHES_PER_POLL {
            let Some(batch) = self.unstored.take().or_else(|| self.next_batch()) else { break };
            if !self.standby.send(Arc::clone(&batch)).await {
                self.unstored = Some(Arc::clone(&batch));
                return Ok(leader.send(Report::LogBatch(batch)).await?);
            }
        }
        Ok(())
    }

    fn next_batch(&mut self) -> Option<Arc<LogBatch>> {
        let log = |(id, name): (&SandboxId, &ScopedName)| {
            let event = Event {
                verdict: Outcome::Allowed,
                method: Some("POST".into()),
                path: Some("/v1/messages".into()),
                status: Some(200),
                ..Event::new(Protocol::Https, Some("api.bench.test".into()), Port::new(443))
            };
            let (time, sandbox, sandbox_id) = (Timestamp::now(), name.name.clone(), id.clone());
            let entries = vec![Entry { time, sandbox, sandbox_id, policy: None, event, count: 1 }];
            let traffic = Traffic { bytes_in: 1, bytes_out: 1 };
            SandboxLog { id: id.clone(), name: name.clone(), traffic, entries, tokens: Vec::new() }
        };
        let sandbox_logs = Vec::from_iter(self.sandboxes.iter().take(self.unlogged.get() as usize).map(log));
        self.unlogged.update(|count| count - sandbox_logs.len() as u64);
        self.last_id += u32::from(!sandbox_logs.is_empty());
        (!sandbox_logs.is_empty())
            .then(|| Arc::new(LogBatch { source: self.source, id: self.last_id, sandbox_logs }))
    }
}

impl Follower for Gateway {
    type Change = GatewayChange;

    async fn apply(
        &mut self,
        update: Update<GatewayChange>,
        reports: &Sender<Report>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        for change in update.changes {
            match change {
                GatewayChange::Egress(egress) => _ = self.sandboxes.insert(egress.id, egress.name),
                GatewayChange::CollectLogs { stored } => self.send_log(&stored, reports).await?,
                _ => {}
            }
        }
        Ok(())
    }
}

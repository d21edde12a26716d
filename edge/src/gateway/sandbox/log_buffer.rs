//! Buffers each sandbox's egress log entries, byte counts and token counts until control collects them.
//!
//! No attempt goes uncounted. Entries that arrive too fast, or while the buffer is full, are aggregated with
//! less detail.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use porthole_config::log::{Entry, Event, ModelUsage, Protocol, Traffic};
use porthole_config::policy::Outcome;
use porthole_config::{Name, SandboxId, ScopedName};
use porthole_runtime::metrics;
use porthole_wire::watch::{LogBatch, SandboxLog};

use crate::proxy::limits::RateLimiter;

const ENTRIES_PER_SECOND: u32 = 200;
const BURST: Duration = Duration::from_secs(10);
const MAX_ENTRIES: usize = 2000;
/// The most aggregates by host and port. Further entries are aggregated without their host.
const MAX_AGGREGATES: usize = 32;
/// The most models whose tokens wait for control. Further models are counted together.
const MAX_MODELS: usize = 64;
const RECENT_DENIALS: usize = 32;
/// A batch takes all the entries of one sandbox after another, until the batch has this many.
const BATCH_ENTRIES: usize = 2000;

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    In,
    Out,
}

pub(crate) struct LogBuffer {
    id: SandboxId,
    name: ScopedName,
    bytes: [AtomicU64; 2],
    tokens: Mutex<Vec<ModelUsage>>,
    /// Denials, DNS queries, and all other entries. Each partition has its own limits, so that a flood of
    /// cheap denials or queries cannot hide where traffic went.
    partitions: [Mutex<Partition>; 3],
    recent_denials: Mutex<VecDeque<Entry>>,
    /// Whether this buffer is in the collector's queue.
    is_queued: AtomicBool,
    collector: mpsc::Sender<Arc<LogBuffer>>,
}

struct Partition {
    limiter: RateLimiter,
    entries: Vec<Entry>,
    aggregates: HashMap<Event, Entry>,
}

impl LogBuffer {
    pub(crate) fn write(self: &Arc<Self>, policy: Option<Name>, event: Event, count: u64) {
        // The position of the outcome among the metric's labels.
        let label = match event.verdict {
            Outcome::Allowed => 0,
            Outcome::Audited => 1,
            Outcome::Denied => 2,
            Outcome::Asked => 3,
        };
        metrics::EGRESS.add(label, count);
        let (sandbox, sandbox_id) = (self.name.name.clone(), self.id.clone());
        let entry = Entry { time: Timestamp::now(), sandbox, sandbox_id, policy, event, count };
        let partition = match (entry.event.verdict, entry.event.protocol) {
            (Outcome::Denied, _) => {
                let mut recent_denials = self.recent_denials.lock();
                if !merge_if_same(recent_denials.front_mut(), &entry) {
                    recent_denials.truncate(RECENT_DENIALS - 1);
                    recent_denials.push_front(entry.clone());
                }
                0
            }
            (Outcome::Allowed | Outcome::Audited | Outcome::Asked, Protocol::Dns) => 1,
            (Outcome::Allowed | Outcome::Audited | Outcome::Asked, _) => 2,
        };
        self.partitions[partition].lock().add(entry);
        self.enqueue();
    }

    pub(crate) fn count(self: &Arc<Self>, direction: Direction, bytes: u64) {
        metrics::EGRESS_BYTES.add(direction as usize, bytes);
        self.bytes[direction as usize].fetch_add(bytes, Ordering::SeqCst);
        self.enqueue();
    }

    pub(crate) fn count_tokens(self: &Arc<Self>, mut usage: ModelUsage) {
        let mut tokens = self.tokens.lock();
        if tokens.len() >= MAX_MODELS && tokens.iter().all(|known| known.model != usage.model) {
            usage.model = "other".into();
        }
        match tokens.iter_mut().find(|known| known.model == usage.model) {
            Some(known) => known.add(&usage),
            None => tokens.push(usage),
        }
        drop(tokens);
        self.enqueue();
    }

    /// The sandbox's latest denials, newest first.
    pub(crate) fn recent_denials(&self) -> Vec<Entry> {
        self.recent_denials.lock().iter().cloned().collect()
    }

    fn enqueue(self: &Arc<Self>) {
        if !self.is_queued.load(Ordering::SeqCst) && !self.is_queued.swap(true, Ordering::SeqCst) {
            let _ = self.collector.send(Arc::clone(self));
        }
    }

    fn take(&self) -> SandboxLog {
        self.is_queued.store(false, Ordering::SeqCst);
        let [bytes_in, bytes_out] = self.bytes.each_ref().map(|bytes| bytes.swap(0, Ordering::SeqCst));
        let mut entries = Vec::new();
        for mut partition in self.partitions.iter().map(Mutex::lock) {
            entries.extend(std::mem::take(&mut partition.entries));
            entries.extend(std::mem::take(&mut partition.aggregates).into_values());
        }
        let traffic = Traffic { bytes_in, bytes_out };
        SandboxLog {
            id: self.id.clone(),
            name: self.name.clone(),
            traffic,
            entries,
            tokens: std::mem::take(&mut self.tokens.lock()),
        }
    }
}

impl Partition {
    fn add(&mut self, entry: Entry) {
        if merge_if_same(self.entries.last_mut(), &entry) {
            return;
        }
        if self.entries.len() < MAX_ENTRIES && self.limiter.try_acquire(ENTRIES_PER_SECOND) {
            self.entries.push(entry);
        } else {
            self.aggregate(entry);
        }
    }

    fn aggregate(&mut self, entry: Entry) {
        let reason = entry.event.reason.filter(|_| entry.event.cause.is_some());
        let (mcp_tools, graphql, approval) = Default::default();
        let mut event = Event {
            method: None,
            path: None,
            status: None,
            mcp_tools,
            graphql,
            approval,
            reason,
            ..entry.event
        };
        if self.aggregates.len() >= MAX_AGGREGATES && !self.aggregates.contains_key(&event) {
            let Event { verdict, protocol, cause, secrets, .. } = event;
            let reason = Some("too many to list one by one".into());
            event = Event { verdict, cause, secrets, reason, ..Event::new(protocol, None, None) };
        }
        let aggregate = self.aggregates.entry(event.clone()).or_insert(Entry { event, count: 0, ..entry });
        aggregate.count += entry.count;
    }
}

fn merge_if_same(last: Option<&mut Entry>, entry: &Entry) -> bool {
    let same = last.filter(|last| (&last.event, &last.policy) == (&entry.event, &entry.policy));
    same.map(|last| last.count += entry.count).is_some()
}

/// Builds batches for control. A buffer queues itself when it has data, so idle sandboxes cost nothing.
pub(crate) struct Collector {
    /// A random id for this gateway process, within which batches are numbered.
    source: u32,
    last_id: u32,
    sender: mpsc::Sender<Arc<LogBuffer>>,
    queued: mpsc::Receiver<Arc<LogBuffer>>,
    unacknowledged: Option<Arc<LogBatch>>,
}

impl Collector {
    pub(crate) fn new() -> Self {
        let (sender, queued) = mpsc::channel();
        let source = RandomState::new().hash_one(()) as u32;
        Self { source, last_id: 0, sender, queued, unacknowledged: None }
    }

    pub(crate) fn new_buffer(&self, id: SandboxId, name: ScopedName) -> Arc<LogBuffer> {
        let partition = |limiter| Partition { limiter, entries: Vec::new(), aggregates: HashMap::new() };
        Arc::new(LogBuffer {
            id,
            name,
            bytes: Default::default(),
            tokens: Mutex::default(),
            partitions: [BURST; 3].map(|burst| Mutex::new(partition(RateLimiter::new(burst)))),
            recent_denials: Mutex::default(),
            is_queued: AtomicBool::new(false),
            collector: self.sender.clone(),
        })
    }

    /// The batch to send. `stored` has, for each source, the id of the last batch that control has stored. A
    /// batch is repeated until control has stored it.
    pub(crate) fn next_batch(&mut self, stored: &[(u32, u32)]) -> Option<Arc<LogBatch>> {
        let stored = stored.iter().find(|(source, _)| *source == self.source).map(|(_, id)| *id);
        if self.unacknowledged.as_ref().is_none_or(|batch| Some(batch.id) == stored) {
            let (mut sandbox_logs, mut size) = (Vec::new(), 0);
            while size < BATCH_ENTRIES
                && let Ok(log) = self.queued.try_recv()
            {
                let taken = log.take();
                size += 1 + taken.entries.len();
                sandbox_logs.push(taken);
            }
            self.last_id = self.last_id.wrapping_add(u32::from(!sandbox_logs.is_empty()));
            self.unacknowledged = (!sandbox_logs.is_empty())
                .then(|| Arc::new(LogBatch { source: self.source, id: self.last_id, sandbox_logs }));
        }
        self.unacknowledged.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_flood_is_aggregated_and_a_batch_is_kept_until_it_is_stored() {
        let mut collector = Collector::new();
        let name = ScopedName { tenant: Name::default_tenant(), name: Name::default_tenant() };
        let log = collector.new_buffer("a".repeat(SandboxId::LENGTH).parse().unwrap(), name);
        let write = |n: u32| log.write(None, Event::new(Protocol::Dns, Some(format!("n{n}.test")), None), 1);
        (0..10_000).for_each(write);
        log.write(
            None,
            Event { verdict: Outcome::Allowed, ..Event::new(Protocol::Tls, Some("seen.test".into()), None) },
            0,
        );

        let flood = collector.next_batch(&[]).unwrap();
        let entries = &flood.sandbox_logs[0].entries;
        assert_eq!(entries.iter().map(|entry| entry.count).sum::<u64>(), 10_000);
        assert!(entries.len() <= MAX_ENTRIES + MAX_AGGREGATES + 2);
        assert!(entries.iter().any(|entry| entry.event.host.as_deref() == Some("seen.test")));

        write(0);
        assert!(Arc::ptr_eq(&collector.next_batch(&[(!flood.source, flood.id)]).unwrap(), &flood));
        let next = collector.next_batch(&[(flood.source, flood.id)]).unwrap();
        assert_eq!(next.sandbox_logs[0].entries.len(), 1);
        assert!(collector.next_batch(&[(next.source, next.id)]).is_none());
    }
}

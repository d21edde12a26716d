//! What each sandbox has done, kept until control has collected it for the log.
//!
//! Nothing is dropped. What comes too fast, or while control is long away, is summed up with less detail.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use jiff::Timestamp;
use porthole_config::log::{Entry, Event, Protocol, Traffic};
use porthole_config::policy::Outcome;
use porthole_config::{Name, SandboxId, ScopedName};
use porthole_runtime::metrics;
use porthole_wire::watch::{LogBatch, SandboxLog};

use crate::proxy::limits::RateLimiter;

const ENTRIES_PER_SECOND: u32 = 200;
const BURST: Duration = Duration::from_secs(10);
const MAX_HELD: usize = 2000;
/// Past this many sums by host and port, there are only sums by verdict.
const MAX_SUMS: usize = 32;
const RECENT_REFUSALS: usize = 32;
/// A batch takes whole pages until it has this many entries.
const BATCH_ENTRIES: usize = 2000;

#[derive(Clone, Copy)]
pub(super) enum Direction {
    In,
    Out,
}

pub(super) struct Book {
    id: SandboxId,
    name: ScopedName,
    bytes: [AtomicU64; 2],
    /// Refusals, look-ups and the rest. They are kept apart so that a flood of what is cheap cannot hide
    /// where traffic went.
    chapters: [Mutex<Chapter>; 3],
    refusals: Mutex<VecDeque<Entry>>,
    /// Whether the collector has been told that there is something here.
    is_announced: AtomicBool,
    collector: mpsc::Sender<Arc<Book>>,
}

struct Chapter {
    pace: RateLimiter,
    entries: Vec<Entry>,
    sums: HashMap<Event, Entry>,
}

impl Book {
    pub(super) fn write(self: &Arc<Self>, policy: Option<Name>, event: Event, count: u64) {
        let verdicts = [Outcome::Allowed, Outcome::Audited, Outcome::Denied];
        metrics::EGRESS.add(verdicts.iter().take_while(|verdict| **verdict != event.verdict).count(), count);
        let entry = Entry {
            time: Timestamp::now(),
            sandbox: self.name.name.clone(),
            sandbox_id: self.id.clone(),
            policy,
            event,
            count,
        };
        let chapter = match (entry.event.verdict, entry.event.protocol) {
            (Outcome::Denied, _) => {
                let mut refusals = lock(&self.refusals);
                if !add_to_same(refusals.front_mut(), &entry) {
                    refusals.truncate(RECENT_REFUSALS - 1);
                    refusals.push_front(entry.clone());
                }
                0
            }
            (_, Protocol::Dns) => 1,
            _ => 2,
        };
        lock(&self.chapters[chapter]).add(entry);
        self.announce();
    }

    pub(super) fn count(self: &Arc<Self>, direction: Direction, bytes: u64) {
        metrics::EGRESS_BYTES.add(direction as usize, bytes);
        self.bytes[direction as usize].fetch_add(bytes, Ordering::SeqCst);
        self.announce();
    }

    /// The latest comes first.
    pub(super) fn refusals(&self) -> Vec<Entry> {
        lock(&self.refusals).iter().cloned().collect()
    }

    fn announce(self: &Arc<Self>) {
        if !self.is_announced.load(Ordering::SeqCst) && !self.is_announced.swap(true, Ordering::SeqCst) {
            let _ = self.collector.send(Arc::clone(self));
        }
    }

    fn tear_out(&self) -> SandboxLog {
        self.is_announced.store(false, Ordering::SeqCst);
        let [bytes_in, bytes_out] = self.bytes.each_ref().map(|bytes| bytes.swap(0, Ordering::SeqCst));
        let mut entries = Vec::new();
        for mut chapter in self.chapters.iter().map(lock) {
            entries.extend(std::mem::take(&mut chapter.entries));
            entries.extend(std::mem::take(&mut chapter.sums).into_values());
        }
        SandboxLog {
            id: self.id.clone(),
            name: self.name.clone(),
            traffic: Traffic { bytes_in, bytes_out },
            entries,
        }
    }
}

impl Chapter {
    fn add(&mut self, entry: Entry) {
        if add_to_same(self.entries.last_mut(), &entry) {
            return;
        }
        if self.entries.len() < MAX_HELD && self.pace.try_acquire(ENTRIES_PER_SECOND) {
            self.entries.push(entry);
        } else {
            self.sum_up(entry);
        }
    }

    fn sum_up(&mut self, entry: Entry) {
        let reason = entry.event.reason.filter(|_| entry.event.cause.is_some());
        let mut event = Event { method: None, path: None, status: None, reason, ..entry.event };
        if self.sums.len() >= MAX_SUMS && !self.sums.contains_key(&event) {
            let Event { verdict, protocol, cause, secrets, .. } = event;
            let reason = Some("too many to list one by one".into());
            event = Event { verdict, cause, secrets, reason, ..Event::new(protocol, None, None) };
        }
        let sum = self.sums.entry(event.clone()).or_insert(Entry { event, count: 0, ..entry });
        sum.count += entry.count;
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn add_to_same(last: Option<&mut Entry>, entry: &Entry) -> bool {
    let same = last.filter(|last| (&last.event, &last.policy) == (&entry.event, &entry.policy));
    same.map(|last| last.count += entry.count).is_some()
}

/// Gathers pages from the books that have any, without visiting the others.
pub(super) struct Collector {
    source: u32,
    last_id: u32,
    announcer: mpsc::Sender<Arc<Book>>,
    announced: mpsc::Receiver<Arc<Book>>,
    unstored: Option<Arc<LogBatch>>,
}

impl Collector {
    pub(super) fn new() -> Self {
        let (announcer, announced) = mpsc::channel();
        Self {
            source: RandomState::new().hash_one(()) as u32,
            last_id: 0,
            announcer,
            announced,
            unstored: None,
        }
    }

    pub(super) fn open_book(&self, id: SandboxId, name: ScopedName) -> Arc<Book> {
        Arc::new(Book {
            id,
            name,
            bytes: Default::default(),
            chapters: [BURST; 3].map(|burst| {
                Mutex::new(Chapter {
                    pace: RateLimiter::new(burst),
                    entries: Vec::new(),
                    sums: HashMap::new(),
                })
            }),
            refusals: Mutex::default(),
            is_announced: AtomicBool::new(false),
            collector: self.announcer.clone(),
        })
    }

    /// `stored` has the id of the last batch that control has of each source.
    pub(super) fn next_batch(&mut self, stored: &[(u32, u32)]) -> Option<Arc<LogBatch>> {
        let stored = stored.iter().find(|(source, _)| *source == self.source).map(|(_, id)| *id);
        if self.unstored.as_ref().is_none_or(|batch| Some(batch.id) == stored) {
            let (mut pages, mut size) = (Vec::new(), 0);
            while size < BATCH_ENTRIES
                && let Ok(book) = self.announced.try_recv()
            {
                let page = book.tear_out();
                size += 1 + page.entries.len();
                pages.push(page);
            }
            self.last_id = self.last_id.wrapping_add(u32::from(!pages.is_empty()));
            self.unstored = (!pages.is_empty())
                .then(|| Arc::new(LogBatch { source: self.source, id: self.last_id, pages }));
        }
        self.unstored.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_flood_is_summed_up_and_a_batch_is_kept_until_it_is_stored() {
        let mut collector = Collector::new();
        let name = ScopedName { tenant: Name::default_tenant(), name: Name::default_tenant() };
        let book = collector.open_book("a".repeat(SandboxId::LENGTH).parse().unwrap(), name);
        let write = |n: u32| book.write(None, Event::new(Protocol::Dns, Some(format!("n{n}.test")), None), 1);
        (0..10_000).for_each(write);
        book.write(
            None,
            Event { verdict: Outcome::Allowed, ..Event::new(Protocol::Tls, Some("seen.test".into()), None) },
            0,
        );

        let flood = collector.next_batch(&[]).unwrap();
        let entries = &flood.pages[0].entries;
        assert_eq!(entries.iter().map(|entry| entry.count).sum::<u64>(), 10_000);
        assert!(entries.len() <= MAX_HELD + MAX_SUMS + 2);
        assert!(entries.iter().any(|entry| entry.event.host.as_deref() == Some("seen.test")));

        write(0);
        assert!(Arc::ptr_eq(&collector.next_batch(&[(!flood.source, flood.id)]).unwrap(), &flood));
        let next = collector.next_batch(&[(flood.source, flood.id)]).unwrap();
        assert_eq!(next.pages[0].entries.len(), 1);
        assert!(collector.next_batch(&[(next.source, next.id)]).is_none());
    }
}

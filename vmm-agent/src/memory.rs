//! Admits sandboxes against the host's memory, so that a wake is refused before a neighbour is killed.
//!
//! A sandbox counts with the memory that it has been given. One that has been given none counts with what it uses.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use porthole_config::Size;
use porthole_wire::host::Refusal;

use crate::cgroup::Cgroup;
use crate::limits;

/// What must stay available beside a sandbox that is let in.
const HEADROOM: u64 = 128 << 20;
/// What must be free to start a sandbox that reserves nothing.
const LEAST_TO_START: u64 = 16 << 20;
/// A measurement is reused for this many times as long as it took, so that thousands of sandboxes cost little.
const REUSE_FACTOR: u32 = 20;
const LONGEST_REUSE: Duration = Duration::from_secs(1);

pub(crate) struct Memory {
    total: u64,
    promised: Promises,
    metered: Mutex<Metrics>,
}

/// The sandboxes that count with what they use, and the last measurement of that.
struct Metrics {
    cgroups: Vec<Weak<Cgroup>>,
    bytes: u64,
    valid_until: Instant,
}

/// Bytes that are spoken for.
#[derive(Default)]
pub(crate) struct Promises(Arc<AtomicU64>);

/// Dropping it gives the bytes back.
pub(crate) struct Promise {
    promised: Arc<AtomicU64>,
    bytes: u64,
    metered: Option<Arc<Cgroup>>,
}

impl Memory {
    pub(crate) fn new(total: Option<Size>) -> Self {
        let total =
            total.map_or_else(|| of_machine("MemTotal").unwrap_or(u64::MAX) / 10 * 9, |Size(bytes)| bytes);
        let metered = Mutex::new(Metrics { cgroups: Vec::new(), bytes: 0, valid_until: Instant::now() });
        Self { total, promised: Promises::default(), metered }
    }

    pub(crate) fn admit(&self, bytes: u64) -> Result<Promise, Refusal> {
        let needed = if bytes == 0 { LEAST_TO_START } else { bytes };
        let refuse = |free: u64| {
            let (needed, free) = (needed.div_ceil(1 << 20), free >> 20);
            Refusal::NoRoom(format!(
                "the host has no memory for the sandbox: it needs {needed} MiB, and {free} MiB are free"
            ))
        };
        let available = of_machine("MemAvailable").unwrap_or(u64::MAX).saturating_sub(HEADROOM);
        if available <= needed {
            return Err(refuse(available));
        }
        let promise =
            self.promised.promise(needed, self.total.saturating_sub(self.in_use())).map_err(refuse)?;
        Ok(if bytes == 0 { self.count(0) } else { promise })
    }

    /// If the promise is of nothing, what the cgroup uses counts for as long as the promise is kept.
    pub(crate) fn meter(&self, mut promise: Promise, cgroup: &Cgroup) -> Promise {
        if promise.bytes == 0 {
            self.metered().cgroups.push(Arc::downgrade(promise.metered.insert(Arc::new(cgroup.clone()))));
        }
        promise
    }

    /// All of it, and what is spoken for.
    pub(crate) fn extent(&self) -> (u64, u64) {
        // Rounded, since control is told of every change.
        (self.total, self.promised.0.load(Ordering::SeqCst) + self.in_use() / LEAST_TO_START * LEAST_TO_START)
    }

    /// For a sandbox that is in memory already.
    pub(crate) fn count(&self, bytes: u64) -> Promise {
        self.promised.0.fetch_add(bytes, Ordering::SeqCst);
        self.promised.of(bytes)
    }

    fn in_use(&self) -> u64 {
        let (mut metered, began) = (self.metered(), Instant::now());
        if began >= metered.valid_until {
            metered.cgroups.retain(|cgroup| cgroup.strong_count() > 0);
            let cgroups = metered.cgroups.iter().filter_map(Weak::upgrade);
            metered.bytes = cgroups.map(|cgroup| limits::memory_in_use(&cgroup)).sum();
            metered.valid_until = began + (began.elapsed() * REUSE_FACTOR).min(LONGEST_REUSE);
        }
        metered.bytes
    }

    fn metered(&self) -> MutexGuard<'_, Metrics> {
        self.metered.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Promises {
    /// The error is what is left of `total`.
    pub(crate) fn promise(&self, bytes: u64, total: u64) -> Result<Promise, u64> {
        let add = |promised: u64| Some(promised + bytes).filter(|promised| *promised <= total);
        let added = self.0.fetch_update(Ordering::SeqCst, Ordering::SeqCst, add);
        added.map(|_| self.of(bytes)).map_err(|promised| total.saturating_sub(promised))
    }

    /// The bytes have been added already.
    fn of(&self, bytes: u64) -> Promise {
        Promise { promised: Arc::clone(&self.0), bytes, metered: None }
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        self.promised.fetch_sub(self.bytes, Ordering::SeqCst);
    }
}

/// A line of /proc/meminfo, in bytes.
pub(crate) fn of_machine(field: &str) -> Option<u64> {
    let lines = std::fs::read_to_string("/proc/meminfo").ok()?;
    let value =
        lines.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.strip_suffix("kB"))?;
    value.trim().parse::<u64>().ok().map(|kibibytes| kibibytes << 10)
}

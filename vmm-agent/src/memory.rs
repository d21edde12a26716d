//! Admits sandboxes against the host's memory, so that a wake is refused before a neighbour is killed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use porthole_config::Size;
use porthole_wire::host::Refusal;

/// What must stay available beside a sandbox that is let in.
const HEADROOM: u64 = 128 << 20;

pub(crate) struct Memory {
    total: u64,
    promised: Promises,
}

/// Bytes that are spoken for.
#[derive(Default)]
pub(crate) struct Promises(Arc<AtomicU64>);

/// Dropping it gives the bytes back.
pub(crate) struct Promise(Arc<AtomicU64>, u64);

impl Memory {
    pub(crate) fn new(total: Option<Size>) -> Self {
        let total =
            total.map_or_else(|| of_machine("MemTotal").unwrap_or(u64::MAX) / 10 * 9, |Size(bytes)| bytes);
        Self { total, promised: Promises::default() }
    }

    pub(crate) fn admit(&self, bytes: u64) -> Result<Promise, Refusal> {
        let refuse = |free: u64| {
            let (needed, free) = (bytes.div_ceil(1 << 20).max(1), free >> 20);
            Refusal::NoRoom(format!(
                "the host has no memory for the sandbox: it needs {needed} MiB, and {free} MiB are free"
            ))
        };
        let available = of_machine("MemAvailable").unwrap_or(u64::MAX).saturating_sub(HEADROOM);
        if available <= bytes {
            return Err(refuse(available));
        }
        self.promised.promise(bytes, if bytes == 0 { u64::MAX } else { self.total }).map_err(refuse)
    }

    /// All of it, and what is spoken for.
    pub(crate) fn extent(&self) -> (u64, u64) {
        (self.total, self.promised.0.load(Ordering::SeqCst))
    }

    /// For a sandbox that is in memory already.
    pub(crate) fn count(&self, bytes: u64) -> Promise {
        self.promised.0.fetch_add(bytes, Ordering::SeqCst);
        Promise(Arc::clone(&self.promised.0), bytes)
    }
}

impl Promises {
    /// The error is what is left of `total`.
    pub(crate) fn promise(&self, bytes: u64, total: u64) -> Result<Promise, u64> {
        let add = |promised: u64| Some(promised + bytes).filter(|promised| *promised <= total);
        let added = self.0.fetch_update(Ordering::SeqCst, Ordering::SeqCst, add);
        added.map(|_| Promise(Arc::clone(&self.0), bytes)).map_err(|promised| total.saturating_sub(promised))
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::SeqCst);
    }
}

/// A line of /proc/meminfo, in bytes.
pub(crate) fn of_machine(field: &str) -> Option<u64> {
    let lines = std::fs::read_to_string("/proc/meminfo").ok()?;
    let value =
        lines.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.strip_suffix("kB"))?;
    value.trim().parse::<u64>().ok().map(|kibibytes| kibibytes << 10)
}

//! Memory admission control, so that a wake is refused before the OOM killer hits another sandbox.
//!
//! A sandbox with a memory size reserves that size. A sandbox without one is counted by its measured use.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use porthole_config::Size;
use porthole_wire::host::Refusal;

use super::cgroup::Cgroup;
use super::limits;

/// The memory that must remain available after a sandbox is admitted.
const HEADROOM: u64 = 128 << 20;
/// The free memory required to start a sandbox that has no memory size.
const MIN_FREE_TO_START: u64 = 16 << 20;
/// A measurement is cached for this multiple of the time it took, so that thousands of sandboxes cost little.
const CACHE_FACTOR: u32 = 20;
const MAX_CACHE_AGE: Duration = Duration::from_secs(1);

pub(crate) struct Memory {
    total: u64,
    reserved: Reservations,
    measured: Mutex<Measured>,
}

/// The cgroups that are counted by their use, and the cached sum of that use.
struct Measured {
    cgroups: Vec<Weak<Cgroup>>,
    bytes: u64,
    valid_until: Instant,
}

/// The total of the live reservations of memory or of disk space, in bytes.
#[derive(Default)]
pub(crate) struct Reservations(Arc<AtomicU64>);

/// Reserved bytes, which are released on drop.
pub(crate) struct Reservation {
    reserved: Arc<AtomicU64>,
    bytes: u64,
    measured: Option<Arc<Cgroup>>,
}

impl Memory {
    pub(crate) fn new(total: Option<Size>) -> Self {
        let total =
            total.map_or_else(|| meminfo("MemTotal").unwrap_or(u64::MAX) / 10 * 9, |Size(bytes)| bytes);
        let measured = Mutex::new(Measured { cgroups: Vec::new(), bytes: 0, valid_until: Instant::now() });
        Self { total, reserved: Reservations::default(), measured }
    }

    pub(crate) fn admit(&self, bytes: u64) -> Result<Reservation, Refusal> {
        let needed = if bytes == 0 { MIN_FREE_TO_START } else { bytes };
        let refuse = |free: u64| {
            let (needed, free) = (needed.div_ceil(1 << 20), free >> 20);
            Refusal::OutOfMemory(format!(
                "the host has no memory for the sandbox: it needs {needed} MiB, and {free} MiB are free"
            ))
        };
        let available = meminfo("MemAvailable").unwrap_or(u64::MAX).saturating_sub(HEADROOM);
        if available <= needed {
            return Err(refuse(available));
        }
        let reservation =
            self.reserved.reserve(needed, self.total.saturating_sub(self.in_use())).map_err(refuse)?;
        Ok(if bytes == 0 { self.force_reserve(0) } else { reservation })
    }

    /// Makes a reservation of zero bytes count the cgroup's measured use instead, until it is dropped.
    pub(crate) fn measure(&self, mut reservation: Reservation, cgroup: &Cgroup) -> Reservation {
        if reservation.bytes == 0 {
            let cgroup = reservation.measured.insert(Arc::new(cgroup.clone()));
            self.measured.lock().cgroups.push(Arc::downgrade(cgroup));
        }
        reservation
    }

    /// Returns the total bytes, and the bytes that are reserved or in use.
    pub(crate) fn total_and_used(&self) -> (u64, u64) {
        // Round the measured use, since every change of this number is reported to control.
        let measured = self.in_use() / MIN_FREE_TO_START * MIN_FREE_TO_START;
        (self.total, self.reserved.0.load(Ordering::SeqCst) + measured)
    }

    /// Reserves without an admission check, for an adopted guest that is already in memory.
    pub(crate) fn force_reserve(&self, bytes: u64) -> Reservation {
        self.reserved.0.fetch_add(bytes, Ordering::SeqCst);
        self.reserved.guard(bytes)
    }

    fn in_use(&self) -> u64 {
        let (mut measured, began) = (self.measured.lock(), Instant::now());
        if began >= measured.valid_until {
            measured.cgroups.retain(|cgroup| cgroup.strong_count() > 0);
            let cgroups = measured.cgroups.iter().filter_map(Weak::upgrade);
            measured.bytes = cgroups.map(|cgroup| limits::memory_in_use(&cgroup)).sum();
            measured.valid_until = began + (began.elapsed() * CACHE_FACTOR).min(MAX_CACHE_AGE);
        }
        measured.bytes
    }
}

impl Reservations {
    /// Reserves `bytes` out of `total`, or fails with the number of bytes that are left.
    pub(crate) fn reserve(&self, bytes: u64, total: u64) -> Result<Reservation, u64> {
        let add = |reserved: u64| reserved.checked_add(bytes).filter(|reserved| *reserved <= total);
        let added = self.0.try_update(Ordering::SeqCst, Ordering::SeqCst, add);
        added.map(|_| self.guard(bytes)).map_err(|reserved| total.saturating_sub(reserved))
    }

    /// Wraps bytes that the caller has already added to the total.
    fn guard(&self, bytes: u64) -> Reservation {
        Reservation { reserved: Arc::clone(&self.0), bytes, measured: None }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.reserved.fetch_sub(self.bytes, Ordering::SeqCst);
    }
}

/// Reads a field of /proc/meminfo, in bytes.
pub(crate) fn meminfo(field: &str) -> Option<u64> {
    let lines = std::fs::read_to_string("/proc/meminfo").ok()?;
    let value =
        lines.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.strip_suffix("kB"))?;
    value.trim().parse::<u64>().ok().map(|kibibytes| kibibytes << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_that_overflows_the_total_is_refused() {
        let reservations = Reservations::default();
        let _other = reservations.reserve(10, 100).unwrap();
        assert_eq!(reservations.reserve(u64::MAX, 100).err(), Some(90));
    }
}

//! Samples a sandbox's CPU use, so that a busy guest does not count as idle.

use std::time::{Duration, Instant};

use super::cgroup::Cgroup;

/// With a shorter interval, responding to a single heartbeat would look like a busy guest.
const INTERVAL: Duration = Duration::from_millis(750);

/// The last sample: its time, and the cgroup's total CPU time at that moment.
#[derive(Default)]
pub(crate) struct CpuSampler(Option<(Instant, Duration)>);

impl CpuSampler {
    pub(crate) fn next_sample(&self) -> Duration {
        self.0.map_or(Duration::ZERO, |(taken, _)| INTERVAL.saturating_sub(taken.elapsed()))
    }

    /// Takes a sample if one is due. Returns whether the cgroup has used `percent` of a core since the last
    /// sample.
    pub(crate) fn exceeds(&mut self, percent: u16, cgroup: &Cgroup) -> bool {
        if !self.next_sample().is_zero() {
            return false;
        }
        let (now, used) = (Instant::now(), cgroup.cpu_time());
        let last = self.0.replace((now, used));
        last.is_some_and(|(then, before)| used.saturating_sub(before) * 100 >= (now - then) * percent.into())
    }
}

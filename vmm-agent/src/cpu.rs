//! Tells whether a sandbox has been computing.

use std::time::{Duration, Instant};

use crate::cgroup::Cgroup;

/// Shorter, and answering one heartbeat would look like work.
const INTERVAL: Duration = Duration::from_millis(750);

/// The last reading: when it was taken, and the CPU time until then.
#[derive(Default)]
pub(crate) struct CpuMeter(Option<(Instant, Duration)>);

impl CpuMeter {
    pub(crate) fn next_reading(&self) -> Duration {
        self.0.map_or(Duration::ZERO, |(taken, _)| INTERVAL.saturating_sub(taken.elapsed()))
    }

    /// Takes a reading if one is due, and says whether so much of a core has been used since the last.
    pub(crate) fn exceeds(&mut self, percent: u16, cgroup: &Cgroup) -> bool {
        if !self.next_reading().is_zero() {
            return false;
        }
        let (now, used) = (Instant::now(), cgroup.cpu_time());
        let last = self.0.replace((now, used));
        last.is_some_and(|(then, before)| used.saturating_sub(before) * 100 >= (now - then) * percent.into())
    }
}

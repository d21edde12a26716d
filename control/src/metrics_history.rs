//! The last hour of a few metrics, kept in memory for the dashboard's charts.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use porthole_api::model::Interval;
use porthole_runtime::metrics::{
    EGRESS, EGRESS_BYTES, PREVIEW_BYTES, PREVIEW_REFUSALS, PREVIEWS, WAKES, status_class,
};

const INTERVAL_SECONDS: u32 = 5;
const MAX_INTERVALS: usize = 720;
/// The index of the label `denied` in the egress metric.
const DENIED_VERDICT: usize = 2;
/// The label indexes of wakes from pause and from hibernation. Boots are left out, since they are far slower.
const WAKES_FROM_SLEEP: [usize; 2] = [0, 1];

#[derive(Default)]
pub(crate) struct MetricsHistory(Mutex<VecDeque<Interval>>);

impl MetricsHistory {
    pub(crate) fn intervals(&self) -> Vec<Interval> {
        self.0.lock().iter().cloned().collect()
    }
}

pub(crate) async fn keep_recording(history: Arc<MetricsHistory>) {
    let mut before = totals();
    loop {
        tokio::time::sleep(Duration::from_secs(INTERVAL_SECONDS.into())).await;
        let now = totals();
        let [requests, failures, wakes, wake_micros, preview_bytes, egress_bytes, denials] =
            std::array::from_fn(|position| now[position] - before[position]);
        before = now;
        let (time, wake_seconds) = (Timestamp::now(), Duration::from_micros(wake_micros).as_secs_f64());
        let mut intervals = history.0.lock();
        if intervals.len() == MAX_INTERVALS {
            intervals.pop_front();
        }
        intervals.push_back(Interval {
            time,
            seconds: INTERVAL_SECONDS,
            requests,
            failures,
            wakes,
            wake_seconds,
            preview_bytes,
            egress_bytes,
            denials,
        });
    }
}

fn totals() -> [u64; 7] {
    [
        PREVIEWS.total(),
        PREVIEW_REFUSALS.count(status_class(500)),
        WAKES_FROM_SLEEP.iter().map(|from| WAKES.count(*from)).sum(),
        WAKES_FROM_SLEEP.iter().map(|from| WAKES.sum(*from).as_micros() as u64).sum(),
        PREVIEW_BYTES.total(),
        EGRESS_BYTES.total(),
        EGRESS.count(DENIED_VERDICT),
    ]
}

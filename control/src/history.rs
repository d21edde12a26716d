//! The last hour of the meters, for the dashboard's charts. It is only in memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use porthole_api::model::Interval;
use porthole_runtime::metrics::{
    EGRESS, EGRESS_BYTES, PREVIEW_BYTES, PREVIEW_REFUSALS, PREVIEWS, WAKES, class_of,
};

use crate::service::Service;

const SECONDS: u32 = 5;
const KEPT: usize = 720;
const DENIED: usize = 2;
/// A boot would dwarf them.
const FROM_SLEEP: [usize; 2] = [0, 1];

#[derive(Default)]
pub(crate) struct History(Mutex<VecDeque<Interval>>);

impl History {
    pub(crate) fn intervals(&self) -> Vec<Interval> {
        self.lock().iter().cloned().collect()
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Interval>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) async fn keep_recording(service: Arc<Service>) {
    let mut before = totals();
    loop {
        tokio::time::sleep(Duration::from_secs(SECONDS.into())).await;
        let now = totals();
        let [requests, failures, wakes, wake_micros, preview_bytes, egress_bytes, denials] =
            std::array::from_fn(|position| now[position] - before[position]);
        before = now;
        let (time, wake_seconds) = (Timestamp::now(), Duration::from_micros(wake_micros).as_secs_f64());
        let mut intervals = service.history.lock();
        if intervals.len() == KEPT {
            intervals.pop_front();
        }
        intervals.push_back(Interval {
            time,
            seconds: SECONDS,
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
        PREVIEW_REFUSALS.count(class_of(500)),
        FROM_SLEEP.iter().map(|from| WAKES.count(*from)).sum(),
        FROM_SLEEP.iter().map(|from| WAKES.time_of(*from).as_micros() as u64).sum(),
        PREVIEW_BYTES.total(),
        EGRESS_BYTES.total(),
        EGRESS.count(DENIED),
    ]
}

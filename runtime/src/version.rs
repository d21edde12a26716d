//! Logs that a peer speaks none of this program's protocol versions.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use porthole_wire::Incompatible;

const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// Logs at most once a minute, because roles retry their connections many times a second.
pub fn log_incompatible(incompatible: &Incompatible) {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last = LAST.lock();
    if last.is_none_or(|last| last.elapsed() > LOG_INTERVAL) {
        *last = Some(Instant::now());
        tracing::error!("{incompatible}");
    }
}

//! Assertions, and polling with a timeout.

use std::time::{Duration, Instant};

use serde_json::Value;

/// Far longer than any step takes on a busy machine. The timeout only keeps a broken test from hanging.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(120);

/// Polls until `holds` returns true. `what` describes the condition in the panic message after [`TIMEOUT`].
#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < TIMEOUT, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub(crate) fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

pub(crate) fn has_fields(object: &Value, fields: &Value) -> bool {
    fields.as_object().unwrap().iter().all(|(name, value)| object[name] == *value)
}

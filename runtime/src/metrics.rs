//! What the roles count. Each passes its counts on to control, which has the totals.
//!
//! Every label's values are listed here, so nothing that a user or a guest does can add a series.

use std::fmt::Write;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use porthole_wire::metrics::Reading;

const STATUS: Label = ("status", &["1xx", "2xx", "3xx", "4xx", "5xx"]);
const DIRECTION: Label = ("direction", &["in", "out"]);
const NONE: Label = ("", &[""]);

pub static PREVIEWS: Meter = Meter::timer(
    "porthole_preview_seconds",
    "Requests for previews, by the time to the head of their answer.",
    STATUS,
);
pub static PREVIEW_REFUSALS: Meter = Meter::counter(
    "porthole_preview_refusals_total",
    "Those of them that the edge refused or failed.",
    STATUS,
);
pub static PREVIEW_BYTES: Meter =
    Meter::counter("porthole_preview_bytes_total", "Bytes between the edge and guests' ports.", DIRECTION);
pub static WAKES: Meter = Meter::timer(
    "porthole_wake_seconds",
    "Resumes, restores and starts, first ones too, by their time.",
    ("from", &["paused", "hibernated", "stopped"]),
);
pub static FAILED_ACTIONS: Meter =
    Meter::counter("porthole_failed_actions_total", "Wakes, pauses and the like that have failed.", NONE);
pub static EGRESS: Meter = Meter::counter(
    "porthole_egress_total",
    "Guests' look-ups, connections and requests.",
    ("verdict", &["allowed", "audited", "denied"]),
);
pub static EGRESS_BYTES: Meter =
    Meter::counter("porthole_egress_bytes_total", "Bytes between guests and the outside.", DIRECTION);
pub static PLUGINS: Meter = Meter::timer(
    "porthole_plugin_seconds",
    "Plugins' work on requests, by its time.",
    ("outcome", &["done", "failed"]),
);
pub static API: Meter = Meter::timer("porthole_api_seconds", "Calls of the API, by their time.", STATUS);

static ALL: [&Meter; 9] = [
    &PREVIEWS,
    &PREVIEW_REFUSALS,
    &PREVIEW_BYTES,
    &WAKES,
    &FAILED_ACTIONS,
    &EGRESS,
    &EGRESS_BYTES,
    &PLUGINS,
    &API,
];

/// The upper bounds of a timer's buckets, in microseconds.
const BOUNDS: [u64; 12] = [
    500,
    1000,
    2500,
    10_000,
    25_000,
    100_000,
    250_000,
    1_000_000,
    2_500_000,
    10_000_000,
    60_000_000,
    u64::MAX,
];
/// A timer's cell for the sum of microseconds, after its buckets.
const SUM: usize = BOUNDS.len();
/// Threads count in cells of their own, a cache line apart, so that they do not contend.
const SHARDS: usize = 16;
const CELLS_IN_LINE: usize = 16;

type Label = (&'static str, &'static [&'static str]);

/// A counter or a histogram. Its methods take the position of the label's value.
pub struct Meter {
    name: &'static str,
    help: &'static str,
    label: Label,
    /// Cells for each of the label's values.
    width: usize,
    cells: OnceLock<Box<[AtomicU64]>>,
}

/// What one cell has counted since it was last read.
/// The position of an HTTP status among the values of the label `status`.
pub fn class_of(status: u16) -> usize {
    usize::from(status / 100).clamp(1, 5) - 1
}

/// Empties this process's meters.
pub fn take() -> Vec<Reading> {
    let read = |meter: &'static Meter, cell| {
        let amount = meter.shards_of(cell).map(|shard| shard.swap(0, Relaxed)).sum();
        (amount > 0).then(|| Reading { meter: meter.name.into(), cell, amount })
    };
    ALL.iter().flat_map(|meter| (0..meter.size()).filter_map(move |cell| read(meter, cell))).collect()
}

/// Adds what another role has counted.
pub fn absorb(readings: Vec<Reading>) {
    for Reading { meter: name, cell, amount } in readings {
        let meter = ALL.iter().find(|meter| meter.name == name && cell < meter.size());
        meter.inspect(|meter| meter.add_to(cell, amount));
    }
}

/// In Prometheus's text format.
pub fn exposition() -> String {
    let mut text = String::new();
    let _ = ALL.iter().try_for_each(|meter| meter.expose(&mut text));
    text
}

impl Meter {
    const fn counter(name: &'static str, help: &'static str, label: Label) -> Self {
        Self { name, help, label, width: 1, cells: OnceLock::new() }
    }

    const fn timer(name: &'static str, help: &'static str, label: Label) -> Self {
        Self { name, help, label, width: SUM + 1, cells: OnceLock::new() }
    }

    pub fn add(&self, value: usize, amount: u64) {
        self.add_to(value, amount);
    }

    pub fn time(&self, value: usize, taken: Duration) {
        let micros = u64::try_from(taken.as_micros()).unwrap_or(u64::MAX);
        self.add_to(value * self.width + BOUNDS.partition_point(|bound| *bound < micros), 1);
        self.add_to(value * self.width + SUM, micros);
    }

    /// Of a counter, or of what a timer has timed.
    pub fn count(&self, value: usize) -> u64 {
        (0..self.width.min(SUM)).map(|cell| self.read(value * self.width + cell)).sum()
    }

    /// Over all of the label's values.
    pub fn total(&self) -> u64 {
        (0..self.label.1.len()).map(|value| self.count(value)).sum()
    }

    pub fn time_of(&self, value: usize) -> Duration {
        Duration::from_micros(self.read(value * self.width + SUM))
    }

    fn expose(&self, text: &mut String) -> std::fmt::Result {
        let Self { name, help, label: (label, values), width, .. } = self;
        let kind = if *width == 1 { "counter" } else { "histogram" };
        writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
        for (position, value) in values.iter().enumerate() {
            let (pair, count) = (format!("{label}=\"{value}\""), self.count(position));
            if label.is_empty() {
                writeln!(text, "{name} {count}")?;
            } else if *width == 1 {
                writeln!(text, "{name}{{{pair}}} {count}")?;
            } else {
                let mut below = 0;
                for (bucket, bound) in BOUNDS.into_iter().enumerate() {
                    below += self.read(position * width + bucket);
                    let bound =
                        if bound == u64::MAX { "+Inf".into() } else { (bound as f64 / 1e6).to_string() };
                    writeln!(text, "{name}_bucket{{{pair},le=\"{bound}\"}} {below}")?;
                }
                let sum = self.time_of(position).as_secs_f64();
                writeln!(text, "{name}_sum{{{pair}}} {sum}\n{name}_count{{{pair}}} {below}")?;
            }
        }
        Ok(())
    }

    fn add_to(&self, cell: usize, amount: u64) {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static SHARD: usize = NEXT.fetch_add(1, Relaxed) % SHARDS);
        self.cells()[SHARD.with(|shard| shard * self.stride()) + cell].fetch_add(amount, Relaxed);
    }

    fn read(&self, cell: usize) -> u64 {
        self.shards_of(cell).map(|shard| shard.load(Relaxed)).sum()
    }

    fn shards_of(&self, cell: usize) -> impl Iterator<Item = &AtomicU64> {
        self.cells().iter().skip(cell).step_by(self.stride())
    }

    fn cells(&self) -> &[AtomicU64] {
        self.cells.get_or_init(|| (0..SHARDS * self.stride()).map(|_| AtomicU64::new(0)).collect())
    }

    fn size(&self) -> usize {
        self.label.1.len() * self.width
    }

    fn stride(&self) -> usize {
        self.size() + CELLS_IN_LINE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_from_any_thread_fall_into_cumulative_buckets_and_survive_the_way_to_control() {
        let time =
            |micros| std::thread::spawn(move || WAKES.time(1, Duration::from_micros(micros))).join().unwrap();
        [1000, 1001, 100_000_000].into_iter().for_each(time);
        let readings = take();
        assert_eq!(WAKES.total(), 0);
        absorb(readings);

        let text = exposition();
        for (series, value) in [
            (r#"bucket{from="hibernated",le="0.001"}"#, "1"),
            (r#"bucket{from="hibernated",le="60"}"#, "2"),
            (r#"bucket{from="hibernated",le="+Inf"}"#, "3"),
            (r#"sum{from="hibernated"}"#, "100.002001"),
            (r#"count{from="paused"}"#, "0"),
        ] {
            assert!(
                text.contains(&format!("porthole_wake_seconds_{series} {value}\n")),
                "{series} in {text}"
            );
        }
    }
}

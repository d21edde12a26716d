//! Prometheus metrics. Each role counts locally and reports the increases to control, which keeps the totals and serves
//! them. The counters are sharded by thread, so that request paths do not contend.
//!
//! The counters' label values are all listed here, so no user or guest can add a time series.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use porthole_wire::metrics::Reading;
use prometheus::TextEncoder;
use prometheus::proto::{self, MetricFamily, MetricType};

const STATUS: Label = ("status", &["1xx", "2xx", "3xx", "4xx", "5xx"]);
const DIRECTION: Label = ("direction", &["in", "out"]);
const NONE: Label = ("", &[""]);

pub static PREVIEWS: Metric = Metric::histogram(
    "porthole_preview_seconds",
    "Preview requests, by the time until the response headers.",
    STATUS,
);
pub static PREVIEW_REFUSALS: Metric = Metric::counter(
    "porthole_preview_refusals_total",
    "Preview requests that the edge refused or could not serve.",
    STATUS,
);
pub static PREVIEW_BYTES: Metric =
    Metric::counter("porthole_preview_bytes_total", "Bytes between the edge and guests' ports.", DIRECTION);
pub static WAKES: Metric = Metric::histogram(
    "porthole_wake_seconds",
    "Resumes, restores and starts (including first starts), by duration.",
    ("from", &["paused", "hibernated", "stopped"]),
);
pub static FAILED_ACTIONS: Metric = Metric::counter(
    "porthole_failed_actions_total",
    "Failed lifecycle actions, such as wakes and pauses.",
    NONE,
);
pub static EGRESS: Metric = Metric::counter(
    "porthole_egress_total",
    "Guests' DNS queries, connections and requests.",
    ("verdict", &["allowed", "audited", "denied", "asked"]),
);
pub static EGRESS_BYTES: Metric =
    Metric::counter("porthole_egress_bytes_total", "Bytes between guests and the outside.", DIRECTION);
pub static PLUGINS: Metric = Metric::histogram(
    "porthole_plugin_seconds",
    "Plugin runs on requests, by duration.",
    ("outcome", &["done", "failed"]),
);
pub static API: Metric = Metric::histogram("porthole_api_seconds", "API calls, by duration.", STATUS);
pub static WATCH_STARTS: Metric = Metric::counter(
    "porthole_watch_starts_total",
    "Watch streams of a cluster's edges, gateways and hosts, by how they began.",
    ("from", &["snapshot", "position"]),
);
pub static LOG_ENTRIES: Metric = Metric::counter(
    "porthole_log_entries_total",
    "Entries that were added to the egress log, by the control that stored them.",
    ("by", &["leader", "standby"]),
);

static ALL: [&Metric; 11] = [
    &PREVIEWS,
    &PREVIEW_REFUSALS,
    &PREVIEW_BYTES,
    &WAKES,
    &FAILED_ACTIONS,
    &EGRESS,
    &EGRESS_BYTES,
    &PLUGINS,
    &API,
    &WATCH_STARTS,
    &LOG_ENTRIES,
];

/// The upper bounds of a histogram's buckets, in microseconds. The last bucket is `+Inf`.
const BUCKET_BOUNDS: [u64; 12] = [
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
/// The index of a histogram's sum of microseconds, which follows its buckets.
const SUM_CELL: usize = BUCKET_BOUNDS.len();
/// The number of copies of each counter. A thread always increments the same copy.
const SHARDS: usize = 16;
/// Unused counters between two shards, so that the shards share no cache line.
const PADDING_CELLS: usize = 16;

/// A label's name, and all of its values.
type Label = (&'static str, &'static [&'static str]);
/// The name and value of each label of one series.
type Labels<'a> = Vec<(&'a str, &'a str)>;

/// A counter, or a histogram of durations, with one label. Methods select the label's value by its index.
pub struct Metric {
    name: &'static str,
    help: &'static str,
    label: Label,
    /// The number of cells for each label value: one for a counter, and the buckets and the sum for a histogram.
    cells_per_value: usize,
    /// All shards' counters, one shard after the other.
    cells: OnceLock<Box<[AtomicU64]>>,
}

/// The index of an HTTP status code's class among the values of the label `status`.
pub fn status_class(status: u16) -> usize {
    usize::from(status / 100).clamp(1, 5) - 1
}

/// Returns how this process's metrics have increased since the last call, and resets them to zero.
pub fn take() -> Vec<Reading> {
    let read = |metric: &'static Metric, cell| {
        let amount = metric.shards_of(cell).map(|shard| shard.swap(0, Relaxed)).sum();
        (amount > 0).then(|| Reading { metric: metric.name.into(), cell, amount })
    };
    ALL.iter().flat_map(|metric| (0..metric.size()).filter_map(move |cell| read(metric, cell))).collect()
}

/// Adds another role's readings to this process's metrics. Ignores readings of unknown metrics.
pub fn merge(readings: Vec<Reading>) {
    for Reading { metric: name, cell, amount } in readings {
        let metric = ALL.iter().find(|metric| metric.name == name && cell < metric.size());
        metric.inspect(|metric| metric.add_to(cell, amount));
    }
}

/// All metrics, and then `gauges`, in Prometheus's text format.
pub fn exposition(gauges: impl IntoIterator<Item = MetricFamily>) -> String {
    let gauges = gauges.into_iter().filter(|gauge| !gauge.get_metric().is_empty());
    let families = Vec::from_iter(ALL.map(Metric::family).into_iter().chain(gauges));
    TextEncoder.encode_to_string(&families).expect("each metric has a name and a series")
}

/// A gauge that control reads at each scrape: each series' labels, and its value.
pub fn gauge<'a>(
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = (Labels<'a>, u64)>,
) -> MetricFamily {
    let series = series.into_iter().map(|(labels, value)| {
        let (mut series, mut gauge) = (labelled(labels), proto::Gauge::default());
        gauge.set_value(value as f64);
        series.set_gauge(gauge);
        series
    });
    family(name, help, MetricType::GAUGE, series.collect())
}

fn family(name: &str, help: &str, kind: MetricType, series: Vec<proto::Metric>) -> MetricFamily {
    let mut family = MetricFamily::default();
    family.set_name(name.into());
    family.set_help(help.into());
    family.set_field_type(kind);
    family.set_metric(series);
    family
}

fn labelled(labels: Labels<'_>) -> proto::Metric {
    let pair = |(name, value): (&str, &str)| {
        let mut pair = proto::LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value.into());
        pair
    };
    proto::Metric::from_label(labels.into_iter().map(pair).collect())
}

impl Metric {
    const fn counter(name: &'static str, help: &'static str, label: Label) -> Self {
        Self { name, help, label, cells_per_value: 1, cells: OnceLock::new() }
    }

    const fn histogram(name: &'static str, help: &'static str, label: Label) -> Self {
        Self { name, help, label, cells_per_value: SUM_CELL + 1, cells: OnceLock::new() }
    }

    pub fn add(&self, value: usize, amount: u64) {
        self.add_to(value, amount);
    }

    pub fn time(&self, value: usize, duration: Duration) {
        let micros = u64::try_from(duration.as_micros()).unwrap_or(u64::MAX);
        self.add_to(value * self.cells_per_value + BUCKET_BOUNDS.partition_point(|bound| *bound < micros), 1);
        self.add_to(value * self.cells_per_value + SUM_CELL, micros);
    }

    /// A counter's value, or a histogram's number of observations.
    pub fn count(&self, value: usize) -> u64 {
        let cells = 0..self.cells_per_value.min(SUM_CELL);
        cells.map(|cell| self.read(value * self.cells_per_value + cell)).sum()
    }

    /// The sum of [`Metric::count`] over all label values.
    pub fn total(&self) -> u64 {
        (0..self.label.1.len()).map(|value| self.count(value)).sum()
    }

    /// The sum of a histogram's observations.
    pub fn sum(&self, value: usize) -> Duration {
        Duration::from_micros(self.read(value * self.cells_per_value + SUM_CELL))
    }

    fn family(&self) -> MetricFamily {
        let kind = if self.cells_per_value == 1 { MetricType::COUNTER } else { MetricType::HISTOGRAM };
        family(self.name, self.help, kind, (0..self.label.1.len()).map(|value| self.series(value)).collect())
    }

    fn series(&self, value: usize) -> proto::Metric {
        let label = (self.label != NONE).then_some((self.label.0, self.label.1[value]));
        let mut series = labelled(Vec::from_iter(label));
        if self.cells_per_value == 1 {
            let mut counter = proto::Counter::default();
            counter.set_value(self.count(value) as f64);
            series.set_counter(counter);
            return series;
        }
        let (mut histogram, mut buckets, mut count) = (proto::Histogram::default(), Vec::new(), 0);
        for (cell, bound) in BUCKET_BOUNDS.into_iter().enumerate() {
            count += self.read(value * self.cells_per_value + cell);
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound as f64 / 1e6);
            bucket.set_cumulative_count(count);
            // The encoder adds the `+Inf` bucket itself.
            buckets.extend((bound != u64::MAX).then_some(bucket));
        }
        histogram.set_bucket(buckets);
        histogram.set_sample_count(count);
        histogram.set_sample_sum(self.sum(value).as_secs_f64());
        series.set_histogram(histogram);
        series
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
        self.label.1.len() * self.cells_per_value
    }

    fn stride(&self) -> usize {
        self.size() + PADDING_CELLS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn observations_from_any_thread_reach_control_in_cumulative_buckets() {
        let time =
            |micros| std::thread::spawn(move || WAKES.time(1, Duration::from_micros(micros))).join().unwrap();
        [1000, 1001, 100_000_000].into_iter().for_each(time);
        let readings = take();
        assert_eq!(WAKES.total(), 0);
        merge(readings);

        let roles = gauge("ready", "Help.", [(vec![("role", "edge"), ("host", "a")], 1 << 40)]);
        let text = exposition([gauge("empty", "Help.", []), roles]);
        assert!(text.ends_with("# TYPE ready gauge\nready{role=\"edge\",host=\"a\"} 1099511627776\n"));
        assert!(
            text.contains("# TYPE porthole_failed_actions_total counter\nporthole_failed_actions_total 0\n")
        );
        assert!(text.contains("porthole_egress_total{verdict=\"denied\"} 0\n"));
        assert_eq!(
            text.matches(r#"porthole_wake_seconds_bucket{from="paused""#).count(),
            BUCKET_BOUNDS.len()
        );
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

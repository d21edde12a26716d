//! Runs workers for a fixed time, and records their latencies and the proxy's CPU time.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::time::ClockId;
use nix::unistd::Pid;
use serde_json::json;
use tokio::task::JoinSet;

use super::counts::Counts;

/// Unmeasured time in which the proxy opens its connections to the origin.
const WARM_UP: Duration = Duration::from_millis(300);

static COMPLETED: AtomicU64 = AtomicU64::new(0);

pub(super) struct Recorder {
    length: Duration,
    rest: Option<Duration>,
    cpu: CpuClock,
    /// Workers wait for `start`, so that no worker runs while others are still connecting.
    workers: JoinSet<Result<Vec<Duration>>>,
    start: tokio::sync::watch::Sender<Option<Instant>>,
}

impl Recorder {
    pub(super) fn new(length: Duration, rest: Option<Duration>, cpu: CpuClock) -> Self {
        Self { length, rest, cpu, workers: JoinSet::new(), start: Default::default() }
    }

    pub(super) fn repeat(&mut self, mut work: impl AsyncFnMut() -> Result<()> + 'static) {
        let (mut start, length, rest) = (self.start.subscribe(), self.length, self.rest);
        self.workers.spawn_local(async move {
            let start = start.wait_for(Option::is_some).await?.context("no start")?;
            let (mut latencies, mut started) = (Vec::new(), Instant::now());
            while started < start + length {
                work().await?;
                COMPLETED.fetch_add(1, Ordering::Relaxed);
                let ended = Instant::now();
                latencies.extend((start..start + length).contains(&ended).then(|| ended - started));
                started = ended;
                if let Some(rest) = rest {
                    tokio::time::sleep(rest).await;
                    started = Instant::now();
                }
            }
            Ok(latencies)
        });
    }

    pub(super) async fn finish(mut self) -> Result<()> {
        let start = Instant::now() + WARM_UP;
        self.start.send_replace(Some(start));
        tokio::time::sleep_until(start.into()).await;
        let before = self.cpu.now()?;
        tokio::time::sleep_until((start + self.length).into()).await;
        let cpu = self.cpu.now()? - before;
        let latencies =
            std::mem::take(&mut self.workers).join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
        report(latencies.concat(), self.length, cpu)
    }

    pub(super) async fn once(self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let (before, started) = (self.cpu.now()?, Instant::now());
        work.await?;
        report(vec![started.elapsed()], started.elapsed(), self.cpu.now()? - before)
    }

    /// Keeps the load running until the counts have been taken.
    pub(super) async fn count(mut self, counts: Counts, thread: i32) -> Result<()> {
        self.start.send_replace(Some(Instant::now()));
        tokio::time::sleep(WARM_UP).await;
        let in_flight = self.workers.len() as u64;
        tokio::select! {
            counted = tokio::task::spawn_blocking(move || counts.report(thread, in_flight, &COMPLETED)) => counted?,
            Some(ended) = self.workers.join_next() => ended?.and_then(|_| bail!("the load has ended too soon")),
        }
    }
}

/// The CPU time of the proxy's processes.
pub(super) struct CpuClock(pub(super) Vec<i32>);

impl CpuClock {
    pub(super) fn now(&self) -> Result<Duration> {
        let of = |pid: &i32| Ok(Duration::from(ClockId::pid_cpu_clock_id(Pid::from_raw(*pid))?.now()?));
        self.0.iter().map(of).sum()
    }
}

pub(super) fn report(mut latencies: Vec<Duration>, length: Duration, cpu: Duration) -> Result<()> {
    latencies.sort_unstable();
    let percentile = |rank: usize| latencies.get(latencies.len() * rank / 100).map(Duration::as_secs_f64);
    let (count, p99) = (latencies.len() as f64, percentile(99).context("no request completed")?);
    let figures = json!({ "rate": count / length.as_secs_f64(), "cpu": cpu.as_secs_f64() / count, "p50": percentile(50), "p99": p99 });
    println!("{figures}");
    Ok(())
}

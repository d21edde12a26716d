//! Repeats work against the clock, and counts its time and the proxy's CPU.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::time::ClockId;
use nix::unistd::Pid;
use serde_json::json;
use tokio::task::JoinSet;

/// Lets the proxy open its connections to the origin.
const WARM_UP: Duration = Duration::from_millis(300);

pub(super) struct Tally {
    length: Duration,
    rest: Option<Duration>,
    watched: Vec<i32>,
    /// Each waits for the start, so that none runs while others are still connecting.
    workers: JoinSet<Result<Vec<Duration>>>,
    start: tokio::sync::watch::Sender<Option<Instant>>,
}

impl Tally {
    pub(super) fn new(length: Duration, rest: Option<Duration>, watched: Vec<i32>) -> Self {
        Self { length, rest, watched, workers: JoinSet::new(), start: Default::default() }
    }

    pub(super) fn repeat(&mut self, mut work: impl AsyncFnMut() -> Result<()> + 'static) {
        let (mut start, length, rest) = (self.start.subscribe(), self.length, self.rest);
        self.workers.spawn_local(async move {
            let start = start.wait_for(Option::is_some).await?.context("no start")?;
            let (mut waits, mut began) = (Vec::new(), Instant::now());
            while began < start + length {
                work().await?;
                let ended = Instant::now();
                waits.extend((start..start + length).contains(&ended).then(|| ended - began));
                began = ended;
                if let Some(rest) = rest {
                    tokio::time::sleep(rest).await;
                    began = Instant::now();
                }
            }
            Ok(waits)
        });
    }

    pub(super) async fn finish(mut self) -> Result<()> {
        let start = Instant::now() + WARM_UP;
        self.start.send_replace(Some(start));
        tokio::time::sleep_until(start.into()).await;
        let before = self.cpu()?;
        tokio::time::sleep_until((start + self.length).into()).await;
        let cpu = self.cpu()? - before;
        let waits =
            std::mem::take(&mut self.workers).join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
        report(waits.concat(), self.length, cpu)
    }

    pub(super) async fn once(self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let (before, began) = (self.cpu()?, Instant::now());
        work.await?;
        report(vec![began.elapsed()], began.elapsed(), self.cpu()? - before)
    }

    fn cpu(&self) -> Result<Duration> {
        let of = |pid: &i32| Ok(Duration::from(ClockId::pid_cpu_clock_id(Pid::from_raw(*pid))?.now()?));
        self.watched.iter().map(of).sum()
    }
}

fn report(mut waits: Vec<Duration>, length: Duration, cpu: Duration) -> Result<()> {
    waits.sort_unstable();
    let (count, p99) =
        (waits.len() as f64, waits.get(waits.len() * 99 / 100).context("nothing was answered")?);
    let figures = json!({ "rate": count / length.as_secs_f64(), "cpu": cpu.as_secs_f64() / count, "p99": p99.as_secs_f64() });
    println!("{figures}");
    Ok(())
}

//! `rig load`: the load generator. Checks each response, and prints the rate, CPU time and latency.

mod counts;
mod http1;
mod http2;
mod http3;
mod recorder;
mod streams;
mod target;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use tokio::task::LocalSet;

use self::counts::Counts;
use self::recorder::{CpuClock, Recorder};
use self::target::Target;
use crate::tls;

/// Measure a proxy under one kind of load. Fails on any wrong response.
#[derive(clap::Args)]
pub(crate) struct Load {
    work: Work,
    address: SocketAddr,
    host: String,
    /// The roots to trust.
    roots: PathBuf,
    /// A header for each request, as `NAME:VALUE`.
    #[arg(long)]
    header: Vec<String>,
    /// The number of requests in flight.
    #[arg(long, default_value_t = 64)]
    concurrency: usize,
    #[arg(long, default_value_t = 1000)]
    millis: u64,
    /// How long to wait between a response and the next request.
    #[arg(long)]
    rest_millis: Option<u64>,
    /// The pids of the processes whose CPU time is measured.
    #[arg(long, value_delimiter = ',')]
    watch: Vec<i32>,
    #[command(flatten)]
    counts: Counts,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Work {
    Http1,
    /// Like `http1`, with a new path for each request.
    Paths,
    Http2,
    Http3,
    /// One request per connection, without TLS session resumption.
    Connections,
    Download,
    Echo,
    /// Opens WebSockets, prints `open`, and holds them until standard input is closed.
    Idle,
    /// Posts large requests, and reads their event streams.
    Streams,
}

impl Load {
    pub(crate) async fn run(self) -> Result<()> {
        let protocol = match self.work {
            Work::Http2 => "h2",
            Work::Http3 => "h3",
            _ => "http/1.1",
        };
        let target: &'static _ = Box::leak(Box::new(Target {
            tls: tls::client(&self.roots, protocol)?,
            address: self.address,
            host: self.host,
            headers: self.header,
        }));
        let rest = self.rest_millis.map(Duration::from_millis);
        let length = Duration::from_millis(self.millis);
        let mut recorder = Recorder::new(length, rest, CpuClock(self.watch.clone()));
        let work = async {
            match self.work {
                Work::Http1 => http1::small_requests(target, self.concurrency, &mut recorder).await?,
                Work::Paths => http1::distinct_requests(target, self.concurrency, &mut recorder).await?,
                Work::Http2 => http2::small_requests(target, self.concurrency, &mut recorder).await?,
                Work::Http3 => http3::small_requests(target, self.concurrency, &mut recorder).await?,
                Work::Connections => http1::reconnect(target, self.concurrency, &mut recorder),
                Work::Echo => http1::echo(target, self.concurrency, &mut recorder).await?,
                Work::Download => return recorder.once(http1::download(target)).await,
                Work::Idle => return http1::idle(target, self.concurrency).await,
                Work::Streams => {
                    return streams::run(target, self.concurrency, length, &CpuClock(self.watch)).await;
                }
            }
            match self.counts.count {
                Some(thread) => recorder.count(self.counts, thread).await,
                None => recorder.finish().await,
            }
        };
        LocalSet::new().run_until(work).await
    }
}

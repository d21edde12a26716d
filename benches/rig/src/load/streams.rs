//! A load shaped like calls to a model: large requests, whose answers are streamed in small events.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::task::JoinSet;

use super::recorder::{CpuClock, report};
use super::target::Target;
use crate::events;
use crate::net::Connection;

const REQUEST_BYTES: usize = 100_000;
/// Spreads the streams out, so that their events do not come in bursts.
const CONNECT_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Default)]
struct Streams {
    open: Cell<usize>,
    delays: RefCell<Vec<Duration>>,
}

/// Prints `open` once every response has begun, and then reports each event's delay since the origin wrote it.
pub(super) async fn run(
    target: &'static Target,
    count: usize,
    length: Duration,
    cpu: &CpuClock,
) -> Result<()> {
    let (streams, mut readers): (&'static Streams, _) = (Box::leak(Box::default()), JoinSet::new());
    for _ in 0..count {
        readers.spawn_local(read(target, streams));
        tokio::time::sleep(CONNECT_INTERVAL).await;
    }
    let measure = async {
        while streams.open.get() < count {
            tokio::time::sleep(CONNECT_INTERVAL).await;
        }
        println!("open");
        tokio::time::sleep(length).await;
        streams.delays.take();
        let before = cpu.now()?;
        tokio::time::sleep(length).await;
        report(streams.delays.take(), length, cpu.now()? - before)
    };
    tokio::select! {
        measured = measure => measured,
        Some(failed) = readers.join_next() => failed?,
    }
}

async fn read(target: &Target, streams: &Streams) -> Result<()> {
    let mut conn = Connection::new(target.connect().await?);
    let head = target.head("POST", events::PATH, &format!("Content-Length: {REQUEST_BYTES}\r\n"));
    conn.send(&[head.as_bytes(), &[b' '; REQUEST_BYTES]].concat()).await?;
    let is_ok = conn.read_until(12).await? == b"HTTP/1.1 200";
    ensure!(is_ok, "{}", String::from_utf8_lossy(&conn.unread));
    streams.open.update(|open| open + 1);
    loop {
        while let Some(delay) = events::take_delay(&mut conn.unread)? {
            streams.delays.borrow_mut().push(delay);
        }
        conn.read_more().await?;
    }
}

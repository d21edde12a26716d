//! A model's streamed answer, in which each event holds the time at which it was written.

use std::time::Duration;

use anyhow::Result;
use memchr::memmem;
use nix::time::ClockId;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::net::Connection;

pub(crate) const PATH: &str = "/events";
const INTERVAL: Duration = Duration::from_millis(200);
const MARK: &str = "\"written\":";
const DIGITS: usize = 18;

pub(crate) async fn write(conn: &mut Connection<impl AsyncRead + AsyncWrite + Unpin>) -> Result<()> {
    conn.send(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        .await?;
    let mut ticks = tokio::time::interval(INTERVAL);
    loop {
        ticks.tick().await;
        let data =
            format!(r#"{{"type":"delta","index":0,"text":" word",{MARK}{:DIGITS$}}}"#, now()?.as_nanos());
        let event = format!("event: delta\ndata: {data}\n\n");
        conn.send(format!("{:x}\r\n{event}\r\n", event.len()).as_bytes()).await?;
    }
}

/// Removes the first event from `unread`, and returns its age.
pub(crate) fn take_delay(unread: &mut Vec<u8>) -> Result<Option<Duration>> {
    let start = memmem::find(unread, MARK.as_bytes()).map(|mark| mark + MARK.len());
    let Some(start) = start.filter(|start| start + DIGITS <= unread.len()) else { return Ok(None) };
    let written = Duration::from_nanos(str::from_utf8(&unread[start..start + DIGITS])?.trim().parse()?);
    unread.drain(..start + DIGITS);
    Ok(Some(now()? - written))
}

fn now() -> Result<Duration> {
    Ok(ClockId::CLOCK_MONOTONIC.now()?.into())
}

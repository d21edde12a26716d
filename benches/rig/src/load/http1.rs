//! HTTP/1.1 and WebSocket loads.

use anyhow::{Context, Result, ensure};
use httparse::{EMPTY_HEADER, Response, Status};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use super::recorder::Recorder;
use super::target::Target;
use crate::net::header_value;
use crate::origin::{DOWNLOAD_BYTES, SMALL_BODY};

const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
    Sec-WebSocket-Key: AAECAwQFBgcICQoLDA0ODw==\r\n";
const MESSAGE: [u8; 100] = [b'm'; 100];

type Connection = crate::net::Connection<TlsStream<TcpStream>>;

pub(super) async fn small_requests(
    target: &Target,
    concurrency: usize,
    recorder: &mut Recorder,
) -> Result<()> {
    for _ in 0..concurrency {
        let (mut conn, request) = (Connection::new(target.connect().await?), target.head("GET", "/", ""));
        recorder.repeat(async move || fetch_small(&mut conn, &request).await);
    }
    Ok(())
}

pub(super) async fn distinct_requests(
    target: &'static Target,
    concurrency: usize,
    recorder: &mut Recorder,
) -> Result<()> {
    for worker in 0..concurrency {
        let (mut conn, mut sent) = (Connection::new(target.connect().await?), 0_u64);
        recorder.repeat(async move || {
            sent += 1;
            fetch_small(&mut conn, &target.head("GET", &format!("/bucket/{worker}/{sent}"), "")).await
        });
    }
    Ok(())
}

pub(super) fn reconnect(target: &'static Target, concurrency: usize, recorder: &mut Recorder) {
    for _ in 0..concurrency {
        let request = target.head("GET", "/", "");
        recorder
            .repeat(async move || fetch_small(&mut Connection::new(target.connect().await?), &request).await);
    }
}

pub(super) async fn download(target: &Target) -> Result<()> {
    let mut conn = Connection::new(target.connect().await?);
    let length = exchange(&mut conn, &target.head("GET", "/download", ""), 200).await?;
    ensure!(length == Some(DOWNLOAD_BYTES), "the download's length is {length:?}");
    conn.skip(DOWNLOAD_BYTES).await
}

pub(super) async fn echo(target: &Target, concurrency: usize, recorder: &mut Recorder) -> Result<()> {
    for _ in 0..concurrency {
        let mut conn = open_websocket(target).await?;
        recorder.repeat(async move || echo_once(&mut conn).await);
    }
    Ok(())
}

pub(super) async fn idle(target: &Target, count: usize) -> Result<()> {
    let mut conns = Vec::new();
    for _ in 0..count {
        conns.push(open_websocket(target).await?);
    }
    println!("open");
    tokio::io::stdin().read_to_end(&mut Vec::new()).await?;
    // Check that all are still open, since a proxy that closed some would seem to use less memory.
    for conn in &mut conns {
        echo_once(conn).await?;
    }
    Ok(())
}

async fn fetch_small(conn: &mut Connection, request: &str) -> Result<()> {
    let length = exchange(conn, request, 200).await?.context("the response has no length")?;
    ensure!(conn.read_until(length).await? == SMALL_BODY, "the body is not the origin's");
    conn.skip(length).await
}

/// Sends a request, reads the response's head, and returns its `Content-Length`.
async fn exchange(conn: &mut Connection, request: &str, status: u16) -> Result<Option<usize>> {
    conn.send(request.as_bytes()).await?;
    loop {
        conn.read_more().await?;
        let mut headers = [EMPTY_HEADER; 32];
        let mut response = Response::new(&mut headers);
        if let Status::Complete(head) = response.parse(&conn.unread)? {
            ensure!(response.code == Some(status), "{}", String::from_utf8_lossy(&conn.unread));
            let length = header_value(response.headers, "content-length");
            let length = length.and_then(|length| str::from_utf8(length).ok()?.parse().ok());
            conn.unread.drain(..head);
            return Ok(length);
        }
    }
}

async fn open_websocket(target: &Target) -> Result<Connection> {
    let mut conn = Connection::new(target.connect().await?);
    exchange(&mut conn, &target.head("GET", "/", UPGRADE), 101).await?;
    echo_once(&mut conn).await.map(|()| conn)
}

async fn echo_once(conn: &mut Connection) -> Result<()> {
    const BINARY_WITH_BLANK_MASK: [u8; 6] = [0x82, 0x80 | MESSAGE.len() as u8, 0, 0, 0, 0];
    conn.send(&[&BINARY_WITH_BLANK_MASK[..], &MESSAGE].concat()).await?;
    ensure!(conn.read_until(2 + MESSAGE.len()).await?[2..] == MESSAGE, "the echo is not the message");
    conn.skip(2 + MESSAGE.len()).await
}

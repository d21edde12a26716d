//! Work over HTTP/1.1, and over the WebSockets that it opens.

use anyhow::{Context, Result, ensure};
use httparse::{EMPTY_HEADER, Response, Status};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use super::{Tally, Target};
use crate::link::field;
use crate::origin::{DOWNLOAD_BYTES, SMALL_BODY};

const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
    Sec-WebSocket-Key: AAECAwQFBgcICQoLDA0ODw==\r\n";
const MESSAGE: [u8; 100] = [b'm'; 100];

type Link = crate::link::Link<TlsStream<TcpStream>>;

pub(super) async fn ask(target: &Target, width: usize, tally: &mut Tally) -> Result<()> {
    for _ in 0..width {
        let (mut link, request) = (Link::new(target.connect().await?), request(target, "/", ""));
        tally.repeat(async move || fetch_small(&mut link, &request).await);
    }
    Ok(())
}

pub(super) fn reconnect(target: &'static Target, width: usize, tally: &mut Tally) {
    for _ in 0..width {
        let request = request(target, "/", "");
        tally.repeat(async move || fetch_small(&mut Link::new(target.connect().await?), &request).await);
    }
}

pub(super) async fn download(target: &Target) -> Result<()> {
    let mut link = Link::new(target.connect().await?);
    let length = exchange(&mut link, &request(target, "/download", ""), 200).await?;
    ensure!(length == Some(DOWNLOAD_BYTES), "the download's length is {length:?}");
    link.skip(DOWNLOAD_BYTES).await
}

pub(super) async fn echo(target: &Target, width: usize, tally: &mut Tally) -> Result<()> {
    for _ in 0..width {
        let mut link = open_websocket(target).await?;
        tally.repeat(async move || echo_once(&mut link).await);
    }
    Ok(())
}

pub(super) async fn idle(target: &Target, count: usize) -> Result<()> {
    let mut links = Vec::new();
    for _ in 0..count {
        links.push(open_websocket(target).await?);
    }
    println!("open");
    tokio::io::stdin().read_to_end(&mut Vec::new()).await?;
    // A proxy that had closed them would look thrifty.
    for link in &mut links {
        echo_once(link).await?;
    }
    Ok(())
}

fn request(target: &Target, path: &str, more: &str) -> String {
    let fields: String = target.headers.iter().map(|header| header.replacen(':', ": ", 1) + "\r\n").collect();
    format!("GET {path} HTTP/1.1\r\nHost: {}\r\n{fields}{more}\r\n", target.host)
}

async fn fetch_small(link: &mut Link, request: &str) -> Result<()> {
    let length = exchange(link, request, 200).await?.context("the answer has no length")?;
    ensure!(link.read_until(length).await? == SMALL_BODY, "the body is not the origin's");
    link.skip(length).await
}

/// Reads the answer's head, and returns the length that it states.
async fn exchange(link: &mut Link, request: &str, status: u16) -> Result<Option<usize>> {
    link.send(request.as_bytes()).await?;
    loop {
        link.read_more().await?;
        let mut headers = [EMPTY_HEADER; 32];
        let mut response = Response::new(&mut headers);
        if let Status::Complete(head) = response.parse(&link.unread)? {
            ensure!(response.code == Some(status), "{}", String::from_utf8_lossy(&link.unread));
            let length = field(response.headers, "content-length");
            let length = length.and_then(|length| str::from_utf8(length).ok()?.parse().ok());
            link.unread.drain(..head);
            return Ok(length);
        }
    }
}

async fn open_websocket(target: &Target) -> Result<Link> {
    let mut link = Link::new(target.connect().await?);
    exchange(&mut link, &request(target, "/", UPGRADE), 101).await?;
    echo_once(&mut link).await.map(|()| link)
}

async fn echo_once(link: &mut Link) -> Result<()> {
    const BINARY_WITH_BLANK_MASK: [u8; 6] = [0x82, 0x80 | MESSAGE.len() as u8, 0, 0, 0, 0];
    link.send(&[&BINARY_WITH_BLANK_MASK[..], &MESSAGE].concat()).await?;
    ensure!(link.read_until(2 + MESSAGE.len()).await?[2..] == MESSAGE, "the echo is not the message");
    link.skip(2 + MESSAGE.len()).await
}

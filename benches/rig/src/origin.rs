//! The app or the API behind a proxy: a small reply, a long one at `/download`, and a WebSocket that echoes.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use httparse::{EMPTY_HEADER, Request, Status};
use tokio::io::{AsyncRead, AsyncWrite};
use tungstenite::handshake::derive_accept_key;

use crate::link::{self, Link, field};
use crate::tls;

pub(crate) const DOWNLOAD_BYTES: usize = 1 << 30;
pub(crate) const SMALL_BODY: &[u8] = br#"{"message":"Hello, world!"}"#;
const SMALL_HEAD: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 27\r\n\r\n";
const REFUSAL: &[u8] = b"HTTP/1.1 401 Unauthorized\r\nContent-Length: 0\r\n\r\n";
static BLOCK: [u8; 256 << 10] = [b'.'; 256 << 10];

/// Serve HTTP/1.1.
#[derive(clap::Args)]
pub(crate) struct Origin {
    listen: SocketAddr,
    /// A certificate and its key, for TLS.
    #[arg(long)]
    identity: Option<PathBuf>,
    /// The `Authorization` without which a request is refused.
    #[arg(long)]
    key: Option<String>,
}

impl Origin {
    pub(crate) async fn serve(self) -> Result<()> {
        let (listener, tls) =
            (link::listen(self.listen)?, self.identity.as_deref().map(tls::acceptor).transpose()?);
        let key = self.key.map(|key| key.leak().as_bytes());
        loop {
            let (stream, tls) = (listener.accept().await?.0, tls.clone());
            tokio::spawn(async move {
                match tls {
                    Some(tls) => answer(Link::new(tls.accept(stream).await?), key).await,
                    None => answer(Link::new(stream), key).await,
                }
            });
        }
    }
}

enum Wish {
    Small,
    Download,
    WebSocket { accept: String },
    Unauthorised,
}

async fn answer(mut link: Link<impl AsyncRead + AsyncWrite + Unpin>, key: Option<&[u8]>) -> Result<()> {
    let small = [SMALL_HEAD, SMALL_BODY].concat();
    loop {
        match take_request(&mut link.unread, key)? {
            None => link.read_more().await?,
            Some(Wish::Small) => link.send(&small).await?,
            Some(Wish::Unauthorised) => link.send(REFUSAL).await?,
            Some(Wish::Download) => {
                link.send(format!("HTTP/1.1 200 OK\r\nContent-Length: {DOWNLOAD_BYTES}\r\n\r\n").as_bytes())
                    .await?;
                for _ in 0..DOWNLOAD_BYTES / BLOCK.len() {
                    link.send(&BLOCK).await?;
                }
            }
            Some(Wish::WebSocket { accept }) => {
                let head = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket";
                link.send(format!("{head}\r\nSec-WebSocket-Accept: {accept}\r\n\r\n").as_bytes()).await?;
                return echo(link).await;
            }
        }
    }
}

fn take_request(unread: &mut Vec<u8>, key: Option<&[u8]>) -> Result<Option<Wish>> {
    let mut headers = [EMPTY_HEADER; 32];
    let mut request = Request::new(&mut headers);
    let Status::Complete(length) = request.parse(unread)? else { return Ok(None) };
    let wish = match field(request.headers, "sec-websocket-key") {
        _ if key.is_some() && field(request.headers, "authorization") != key => Wish::Unauthorised,
        Some(nonce) => Wish::WebSocket { accept: derive_accept_key(nonce) },
        None if request.path == Some("/download") => Wish::Download,
        None => Wish::Small,
    };
    unread.drain(..length);
    Ok(Some(wish))
}

/// Of frames whose length fits their second byte.
async fn echo(mut link: Link<impl AsyncRead + AsyncWrite + Unpin>) -> Result<()> {
    loop {
        let length = link.read_until(2).await?[1] & 0x7f;
        let frame = link.read_until(6 + usize::from(length)).await?;
        let payload = frame[6..].iter().zip(frame[2..6].iter().cycle()).map(|(byte, mask)| byte ^ mask);
        let echo = Vec::from_iter([frame[0], length].into_iter().chain(payload));
        link.skip(6 + usize::from(length)).await?;
        link.send(&echo).await?;
    }
}

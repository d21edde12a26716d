//! `rig origin`: the server behind a proxy. Serves a small response, 1 GiB at `/download`, events and a WebSocket echo,
//! and discards what is posted to `/v1/logs`.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use httparse::{EMPTY_HEADER, Request, Status};
use tokio::io::{AsyncRead, AsyncWrite};
use tungstenite::handshake::derive_accept_key;

use crate::net::{self, Connection, header_value};
use crate::{events, tls};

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
    /// A request's `Authorization` header must be one of these. One that ends with `/` is the start of a signature.
    #[arg(long)]
    key: Vec<String>,
}

impl Origin {
    pub(crate) async fn serve(self) -> Result<()> {
        let (listener, tls) =
            (net::listen(self.listen)?, self.identity.as_deref().map(tls::acceptor).transpose()?);
        let keys = &*self.key.leak();
        loop {
            let (stream, tls) = (listener.accept().await?.0, tls.clone());
            tokio::spawn(async move {
                match tls {
                    Some(tls) => respond(Connection::new(tls.accept(stream).await?), keys).await,
                    None => respond(Connection::new(stream), keys).await,
                }
            });
        }
    }
}

enum Route {
    Small,
    Upload { body_bytes: usize },
    Download,
    Events { body_bytes: usize },
    WebSocket { accept: String },
    Unauthorised,
}

async fn respond(mut conn: Connection<impl AsyncRead + AsyncWrite + Unpin>, keys: &[String]) -> Result<()> {
    let small = [SMALL_HEAD, SMALL_BODY].concat();
    loop {
        match take_request(&mut conn.unread, keys)? {
            None => conn.read_more().await?,
            Some(Route::Small) => conn.send(&small).await?,
            Some(Route::Upload { body_bytes }) => {
                conn.skip(body_bytes).await?;
                conn.send(&small).await?
            }
            Some(Route::Unauthorised) => conn.send(REFUSAL).await?,
            Some(Route::Download) => {
                conn.send(format!("HTTP/1.1 200 OK\r\nContent-Length: {DOWNLOAD_BYTES}\r\n\r\n").as_bytes())
                    .await?;
                for _ in 0..DOWNLOAD_BYTES / BLOCK.len() {
                    conn.send(&BLOCK).await?;
                }
            }
            Some(Route::Events { body_bytes }) => {
                conn.skip(body_bytes).await?;
                conn.unread.shrink_to(0);
                return events::write(&mut conn).await;
            }
            Some(Route::WebSocket { accept }) => {
                let head = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket";
                conn.send(format!("{head}\r\nSec-WebSocket-Accept: {accept}\r\n\r\n").as_bytes()).await?;
                return echo(conn).await;
            }
        }
    }
}

fn take_request(unread: &mut Vec<u8>, keys: &[String]) -> Result<Option<Route>> {
    let mut headers = [EMPTY_HEADER; 32];
    let mut request = Request::new(&mut headers);
    let Status::Complete(length) = request.parse(unread)? else { return Ok(None) };
    let header = |name| header_value(request.headers, name).unwrap_or_default();
    let matches = |key: &String| match key.ends_with('/') {
        true => header("authorization").starts_with(key.as_bytes()),
        false => header("authorization") == key.as_bytes(),
    };
    let is_authorised = keys.is_empty() || keys.iter().any(matches);
    let route = match header_value(request.headers, "sec-websocket-key") {
        _ if !is_authorised => Route::Unauthorised,
        None if request.path == Some(events::PATH) => {
            Route::Events { body_bytes: str::from_utf8(header("content-length"))?.parse()? }
        }
        Some(nonce) => Route::WebSocket { accept: derive_accept_key(nonce) },
        None if request.path == Some("/download") => Route::Download,
        None if request.path == Some("/v1/logs") => {
            Route::Upload { body_bytes: str::from_utf8(header("content-length"))?.parse()? }
        }
        None => Route::Small,
    };
    unread.drain(..length);
    Ok(Some(route))
}

/// Echoes WebSocket frames. Supports only payloads of up to 125 bytes.
async fn echo(mut conn: Connection<impl AsyncRead + AsyncWrite + Unpin>) -> Result<()> {
    loop {
        let length = conn.read_until(2).await?[1] & 0x7f;
        let frame = conn.read_until(6 + usize::from(length)).await?;
        let payload = frame[6..].iter().zip(frame[2..6].iter().cycle()).map(|(byte, mask)| byte ^ mask);
        let echo = Vec::from_iter([frame[0], length].into_iter().chain(payload));
        conn.skip(6 + usize::from(length)).await?;
        conn.send(&echo).await?;
    }
}

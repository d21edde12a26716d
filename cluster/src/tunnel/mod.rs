//! The tunnel protocol, by which a role reaches a host on another machine: HTTP/2 over mutual TLS.
//!
//! A connection's first stream carries the messages to and from the host. It starts with one byte from the server,
//! which gives the protocol version of the server's own channel to the host.
//!
//! Descriptors cannot cross machines. When the host replies to a call with a connection, the server keeps the
//! descriptor, and the client opens another stream with the call's tag, which the server relays to that connection.

mod stream;

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use h2::{client, server};
use http::{Request, Response};
use porthole_runtime::delegate_io;
use porthole_wire::Version;
use porthole_wire::cluster::Member;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use self::stream::ReceiveHalf;
pub use self::stream::{Stream, StreamResetHandle};
use crate::{Membership, Protocol};

/// The flow-control window of a stream, which bounds its unread data.
const STREAM_WINDOW: u32 = 256 << 10;
/// HTTP/2's maximum, so that stalled streams cannot use up the connection's window and block other streams.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
const MAX_FRAME_BYTES: u32 = 64 << 10;
const MESSAGES: &str = "messages";

/// The calling role's end of a tunnel. After it is dropped, the connection closes when its last stream ends.
pub(crate) struct TunnelClient(client::SendRequest<Bytes>);

/// The tunnel role's end of a tunnel, on the host's machine.
pub struct TunnelServer(server::Connection<Unvectored<TlsStream<TcpStream>>, Bytes>);

/// What a stream is opened for.
pub enum Purpose {
    /// The messages to and from the host.
    Messages,
    /// The connection that the host returned for the call with this tag.
    Claim(u64),
}

impl TunnelClient {
    pub(crate) async fn connect(membership: &Membership, host: &Member) -> io::Result<Self> {
        let stream = Unvectored(membership.connect(host, Protocol::Tunnel).await?.0);
        let handshake = client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME_BYTES)
            .max_local_error_reset_streams(None)
            .handshake(stream);
        let (requests, connection) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(Self(requests))
    }

    pub(crate) fn is_broken(&self) -> bool {
        matches!(self.0.clone().poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Err(_)))
    }

    /// Opens a stream, which can be written to without waiting for the server's response.
    pub(crate) fn open(&self, purpose: Purpose) -> io::Result<Stream> {
        let path = match purpose {
            Purpose::Messages => MESSAGES.into(),
            Purpose::Claim(tag) => tag.to_string(),
        };
        let request = Request::post(format!("https://host/{path}")).body(()).map_err(io::Error::other)?;
        let (response, send) = self.0.clone().send_request(request, false).map_err(io::Error::other)?;
        Ok(Stream::new(send, ReceiveHalf::AwaitingResponse(response)))
    }
}

impl TunnelServer {
    pub async fn accept(stream: TlsStream<TcpStream>) -> io::Result<Self> {
        // Each visitor that disconnects resets a stream, so h2's defences against reset floods are switched off.
        let handshake = server::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME_BYTES)
            .max_pending_accept_reset_streams(usize::MAX)
            .max_local_error_reset_streams(None)
            .handshake(Unvectored(stream));
        handshake.await.map(Self).map_err(io::Error::other)
    }

    /// Accepts the next stream, or returns `None` when the connection has ended. This also drives the connection: open
    /// streams make progress only while it is being awaited.
    pub async fn next(&mut self) -> Option<(Purpose, Stream)> {
        loop {
            let (request, mut respond) = self.0.accept().await?.ok()?;
            let purpose = match request.uri().path().trim_start_matches('/') {
                MESSAGES => Purpose::Messages,
                tag => Purpose::Claim(tag.parse().ok()?),
            };
            if let Ok(send) = respond.send_response(Response::new(()), false) {
                return Some((purpose, Stream::new(send, ReceiveHalf::Open(request.into_body()))));
            }
        }
    }
}

/// Sends the first byte of the message stream: the protocol version minus one, because version 1 always sends 0.
pub async fn write_version(messages: &mut Stream, version: Version) -> io::Result<()> {
    messages.write_u8(version.0 - 1).await
}

pub(crate) async fn read_version(messages: &mut Stream) -> io::Result<Version> {
    messages.read_u8().await.map(|byte| Version(byte.saturating_add(1)))
}

/// Hides a stream's support for vectored writes. h2 then copies many small frames into one write, and so into one TLS
/// record.
struct Unvectored<T>(T);

impl<T: AsyncRead + Unpin> AsyncRead for Unvectored<T> {
    delegate_io!(0: poll_read);
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Unvectored<T> {
    delegate_io!(0: poll_write, poll_flush, poll_shutdown);
}

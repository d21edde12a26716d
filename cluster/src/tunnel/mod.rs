//! The way to a host on another machine: HTTP/2 in mutual TLS.
//!
//! A connection's first stream carries the host's own messages. Where the host would pass a descriptor, the far
//! end keeps it, and the near end opens a stream that names the call. The first stream begins with one byte from the
//! far end, which gives the version in which it has reached its host.

mod stream;

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use h2::{client, server};
use http::{Request, Response};
use porthole_wire::Version;
use porthole_wire::cluster::Member;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

pub use self::stream::{Cutter, Stream};
use crate::{Membership, Protocol};

/// What one stream's reader can leave unread.
const STREAM_WINDOW: u32 = 256 << 10;
/// The most that there is, so that streams which are held up do not hold up the others.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
const MAX_FRAME_BYTES: u32 = 64 << 10;
const MESSAGES: &str = "messages";

/// Dropping it ends the connection with its last stream.
pub(crate) struct NearEnd(client::SendRequest<Bytes>);

pub struct FarEnd(server::Connection<Gathering<TlsStream<TcpStream>>, Bytes>);

/// What a stream is opened for.
pub enum Purpose {
    Messages,
    /// The connection that the call with this tag has passed back.
    Claim(u64),
}

impl NearEnd {
    pub(crate) async fn connect(membership: &Membership, host: &Member) -> io::Result<Self> {
        let stream = Gathering(membership.connect(host, Protocol::Tunnel).await?.0);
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

    /// It can be written to at once.
    pub(crate) fn open(&self, purpose: Purpose) -> io::Result<Stream> {
        let path = match purpose {
            Purpose::Messages => MESSAGES.into(),
            Purpose::Claim(tag) => tag.to_string(),
        };
        let request = Request::post(format!("https://host/{path}")).body(()).map_err(io::Error::other)?;
        let (response, send) = self.0.clone().send_request(request, false).map_err(io::Error::other)?;
        Ok(Stream::awaiting(send, response))
    }
}

impl FarEnd {
    pub async fn accept(stream: TlsStream<TcpStream>) -> io::Result<Self> {
        // Every visitor who leaves resets a stream, and that must not be taken for an attack.
        let handshake = server::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME_BYTES)
            .max_pending_accept_reset_streams(usize::MAX)
            .max_local_error_reset_streams(None)
            .handshake(Gathering(stream));
        handshake.await.map(Self).map_err(io::Error::other)
    }

    /// `None` when the connection has ended. Its streams make progress only while this is waited for.
    pub async fn next(&mut self) -> Option<(Purpose, Stream)> {
        loop {
            let (request, mut respond) = self.0.accept().await?.ok()?;
            let purpose = match request.uri().path().trim_start_matches('/') {
                MESSAGES => Purpose::Messages,
                tag => Purpose::Claim(tag.parse().ok()?),
            };
            if let Ok(send) = respond.send_response(Response::new(()), false) {
                return Some((purpose, Stream::new(send, request.into_body())));
            }
        }
    }
}

/// The byte counts from 0, which is what version 1 sends.
pub async fn write_version(messages: &mut Stream, version: Version) -> io::Result<()> {
    messages.write_u8(version.0 - 1).await
}

pub(crate) async fn read_version(messages: &mut Stream) -> io::Result<Version> {
    messages.read_u8().await.map(|byte| Version(byte.saturating_add(1)))
}

/// Takes no vectored writes. Told so, h2 gathers many small frames into one write, and so into one TLS record.
struct Gathering<T>(T);

impl<T: AsyncRead + Unpin> AsyncRead for Gathering<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Gathering<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, buffer)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

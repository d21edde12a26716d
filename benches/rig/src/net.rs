//! TCP sockets, and a connection with a read buffer, for the hand-written HTTP/1.1 client and server.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use httparse::{EMPTY_HEADER, Response, Status};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

pub(crate) struct Connection<S> {
    stream: S,
    pub(crate) unread: Vec<u8>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Connection<S> {
    pub(crate) fn new(stream: S) -> Self {
        Self { stream, unread: Vec::with_capacity(2048) }
    }

    pub(crate) async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.stream.write_all(bytes).await?;
        Ok(self.stream.flush().await?)
    }

    pub(crate) async fn read_more(&mut self) -> Result<()> {
        ensure!(self.stream.read_buf(&mut self.unread).await? > 0, "the peer closed the connection");
        Ok(())
    }

    pub(crate) async fn read_until(&mut self, length: usize) -> Result<&mut [u8]> {
        while self.unread.len() < length {
            self.read_more().await?;
        }
        Ok(&mut self.unread[..length])
    }

    /// Reads a response that has a `Content-Length`. Returns its status and body.
    pub(crate) async fn read_response(&mut self) -> Result<(u16, Vec<u8>)> {
        loop {
            self.read_more().await?;
            let mut headers = [EMPTY_HEADER; 32];
            let mut response = Response::new(&mut headers);
            if let Status::Complete(start) = response.parse(&self.unread)? {
                let length =
                    header_value(response.headers, "content-length").context("the response has no length")?;
                let (code, end) =
                    (response.code.unwrap_or_default(), start + str::from_utf8(length)?.parse::<usize>()?);
                let body = self.read_until(end).await?[start..].to_vec();
                return self.skip(end).await.map(|()| (code, body));
            }
        }
    }

    pub(crate) async fn skip(&mut self, mut length: usize) -> Result<()> {
        self.unread.reserve(length.min(256 << 10).saturating_sub(self.unread.len()));
        while self.unread.len() < length {
            length -= self.unread.drain(..).len();
            self.read_more().await?;
        }
        self.unread.drain(..length);
        Ok(())
    }
}

pub(crate) fn listen(address: SocketAddr) -> Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    Ok(socket.listen(4096)?)
}

pub(crate) async fn connect(address: SocketAddr) -> Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

pub(crate) fn header_value<'a>(headers: &[httparse::Header<'a>], name: &str) -> Option<&'a [u8]> {
    headers.iter().find(|header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
}

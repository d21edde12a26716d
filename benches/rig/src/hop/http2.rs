//! The tunnel over HTTP/2, in which each stream is a `CONNECT` request.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::{Bytes, BytesMut};
use h2::{RecvStream, SendStream};
use http::{Request, Response};
use rustls::{ClientConfig, ServerConfig};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::flow::{CHUNK, CONNECTION_WINDOW, STREAM_WINDOW, STREAMS, read_chunk};
use crate::net;

pub(super) async fn near(listen: SocketAddr, far: SocketAddr, name: String, tls: ClientConfig) -> Result<()> {
    let request = Request::connect("origin:443").body(())?;
    let mut tls =
        TlsConnector::from(Arc::new(tls)).connect(name.try_into()?, net::connect(far).await?).await?;
    tls.get_mut().1.set_buffer_limit(Some(2 * CHUNK));
    let (sender, connection) = h2::client::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(CHUNK as u32)
        .handshake(tls)
        .await?;
    tokio::spawn(connection);
    let listener = net::listen(listen)?;
    loop {
        let tcp = listener.accept().await?.0;
        let (response, send) = sender.clone().ready().await?.send_request(request.clone(), false)?;
        tokio::spawn(async move { relay(tcp, send, response.await?.into_body()).await });
    }
}

pub(super) async fn far(listen: SocketAddr, origin: SocketAddr, tls: ServerConfig) -> Result<()> {
    let mut tls = TlsAcceptor::from(Arc::new(tls)).accept(net::listen(listen)?.accept().await?.0).await?;
    tls.get_mut().1.set_buffer_limit(Some(2 * CHUNK));
    let mut connection = h2::server::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(CHUNK as u32)
        .max_concurrent_streams(STREAMS)
        .handshake(tls)
        .await?;
    while let Some((request, mut response)) = connection.accept().await.transpose()? {
        let send = response.send_response(Response::new(()), false)?;
        tokio::spawn(async move { relay(net::connect(origin).await?, send, request.into_body()).await });
    }
    Ok(())
}

async fn relay(mut tcp: TcpStream, mut send: SendStream<Bytes>, mut receive: RecvStream) -> Result<()> {
    let (mut reader, mut writer) = tcp.split();
    let outward = async {
        let mut buffer = BytesMut::new();
        while let Some(chunk) = read_chunk(&mut reader, &mut buffer).await? {
            // h2 buffers without limit, so wait for flow-control capacity. The buffer then exceeds it by at most a chunk.
            send.reserve_capacity(chunk.len());
            while send.capacity() == 0 {
                poll_fn(|context| send.poll_capacity(context)).await.context("the stream is closed")??;
            }
            send.send_data(chunk, false)?;
        }
        anyhow::Ok(send.send_data(Bytes::new(), true)?)
    };
    let inward = async {
        while let Some(chunk) = receive.data().await.transpose()? {
            writer.write_all(&chunk).await?;
            receive.flow_control().release_capacity(chunk.len())?;
        }
        Ok(writer.shutdown().await?)
    };
    tokio::try_join!(outward, inward).map(drop)
}

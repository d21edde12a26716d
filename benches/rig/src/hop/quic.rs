//! The tunnel over QUIC, with plain streams and no HTTP/3.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::BytesMut;
use nix::sys::socket::{setsockopt, sockopt};
use quinn::congestion::NewRenoConfig;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{Endpoint, EndpointConfig, RecvStream, SendStream, TokioRuntime, TransportConfig};
use rustls::{ClientConfig, ServerConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::flow::{CHUNK, CONNECTION_WINDOW, STREAM_WINDOW, STREAMS, read_chunk};
use crate::net;

/// The UDP payload that fits an MTU of 1,500 over IPv4.
const DATAGRAM: u16 = 1472;

pub(super) async fn near(listen: SocketAddr, far: SocketAddr, name: String, tls: ClientConfig) -> Result<()> {
    let mut config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
    config.transport_config(transport());
    let connection =
        endpoint((Ipv4Addr::UNSPECIFIED, 0).into(), None)?.connect_with(config, far, &name)?.await?;
    let listener = net::listen(listen)?;
    loop {
        let (tcp, (send, receive)) = (listener.accept().await?.0, connection.open_bi().await?);
        tokio::spawn(relay(tcp, send, receive));
    }
}

pub(super) async fn far(listen: SocketAddr, origin: SocketAddr, tls: ServerConfig) -> Result<()> {
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    config.transport_config(transport());
    let connection =
        endpoint(listen, Some(config))?.accept().await.context("the endpoint is closed")?.await?;
    loop {
        let (send, receive) = connection.accept_bi().await?;
        tokio::spawn(async move { relay(net::connect(origin).await?, send, receive).await });
    }
}

fn endpoint(address: SocketAddr, server: Option<quinn::ServerConfig>) -> Result<Endpoint> {
    let socket = UdpSocket::bind(address)?;
    // Unlike TCP's buffers, UDP's do not grow automatically, and a full buffer drops packets.
    setsockopt(&socket, sockopt::RcvBufForce, &(CONNECTION_WINDOW as usize))?;
    setsockopt(&socket, sockopt::SndBufForce, &(CONNECTION_WINDOW as usize))?;
    Ok(Endpoint::new(EndpointConfig::default(), server, socket, Arc::new(TokioRuntime))?)
}

fn transport() -> Arc<TransportConfig> {
    let mut config = TransportConfig::default();
    config
        .stream_receive_window(STREAM_WINDOW.into())
        .receive_window(CONNECTION_WINDOW.into())
        .send_window(CONNECTION_WINDOW.into())
        .max_concurrent_bidi_streams(STREAMS.into())
        .max_idle_timeout(None)
        .initial_mtu(DATAGRAM)
        // The same congestion control that the benchmark suite sets for TCP.
        .congestion_controller_factory(Arc::new(NewRenoConfig::default()));
    Arc::new(config)
}

async fn relay(mut tcp: TcpStream, mut send: SendStream, mut receive: RecvStream) -> Result<()> {
    let (mut reader, mut writer) = tcp.split();
    let outward = async {
        let mut buffer = BytesMut::new();
        while let Some(chunk) = read_chunk(&mut reader, &mut buffer).await? {
            send.write_chunk(chunk).await?;
        }
        anyhow::Ok(send.finish()?)
    };
    let inward = async {
        // quinn's chunks are at most one packet long, so gather several for each write.
        let mut buffer = BytesMut::with_capacity(CHUNK);
        while receive.read_buf(&mut buffer).await? > 0 {
            writer.write_all(&buffer).await?;
            buffer.clear();
        }
        Ok(writer.shutdown().await?)
    };
    tokio::try_join!(outward, inward).map(drop)
}

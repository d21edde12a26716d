//! The hop over QUIC, with bare streams.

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

use super::{CHUNK, CONNECTION_WINDOW, STREAM_WINDOW, STREAMS, read_chunk};
use crate::link;

/// What an MTU of 1,500 leaves after the headers of IPv4 and UDP.
const DATAGRAM: u16 = 1472;

pub(super) async fn near(listen: SocketAddr, far: SocketAddr, name: String, tls: ClientConfig) -> Result<()> {
    let mut config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
    config.transport_config(transport());
    let connection =
        endpoint((Ipv4Addr::UNSPECIFIED, 0).into(), None)?.connect_with(config, far, &name)?.await?;
    let listener = link::listen(listen)?;
    loop {
        let (tcp, (send, receive)) = (listener.accept().await?.0, connection.open_bi().await?);
        tokio::spawn(carry(tcp, send, receive));
    }
}

pub(super) async fn far(listen: SocketAddr, origin: SocketAddr, tls: ServerConfig) -> Result<()> {
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    config.transport_config(transport());
    let connection =
        endpoint(listen, Some(config))?.accept().await.context("the endpoint is closed")?.await?;
    loop {
        let (send, receive) = connection.accept_bi().await?;
        tokio::spawn(async move { carry(link::connect(origin).await?, send, receive).await });
    }
}

fn endpoint(address: SocketAddr, server: Option<quinn::ServerConfig>) -> Result<Endpoint> {
    let socket = UdpSocket::bind(address)?;
    // TCP's buffers grow by themselves. These do not, and a full one drops packets.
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
        // The suite gives TCP Reno.
        .congestion_controller_factory(Arc::new(NewRenoConfig::default()));
    Arc::new(config)
}

async fn carry(mut tcp: TcpStream, mut send: SendStream, mut receive: RecvStream) -> Result<()> {
    let (mut reader, mut writer) = tcp.split();
    let outward = async {
        let mut buffer = BytesMut::new();
        while let Some(chunk) = read_chunk(&mut reader, &mut buffer).await? {
            send.write_chunk(chunk).await?;
        }
        anyhow::Ok(send.finish()?)
    };
    let inward = async {
        // A chunk is at most one packet's worth, so they are gathered for each write.
        let mut buffer = BytesMut::with_capacity(CHUNK);
        while receive.read_buf(&mut buffer).await? > 0 {
            writer.write_all(&buffer).await?;
            buffer.clear();
        }
        Ok(writer.shutdown().await?)
    };
    tokio::try_join!(outward, inward).map(drop)
}

//! Reads the PROXY protocol header, version 1 or 2, in which a load balancer gives a connection's source address.

use std::io;
use std::net::IpAddr;

use ppp::{v1, v2};
use tokio::io::{AsyncRead, AsyncReadExt};

/// How many bytes are read to tell the versions apart. Every valid header is longer.
const START: usize = 8;
const V1_MAX: usize = 107;
const V2_FIXED: usize = 16;

/// Reads the header and no byte beyond it. `None` for the balancer's own connections, such as health checks.
pub(super) async fn read_source(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<IpAddr>> {
    let mut header = Vec::new();
    fill(stream, &mut header, START).await?;
    let source: Option<IpAddr> = if v2::PROTOCOL_PREFIX.starts_with(&header) {
        fill(stream, &mut header, V2_FIXED).await?;
        let length = V2_FIXED + usize::from(u16::from_be_bytes([header[14], header[15]]));
        fill(stream, &mut header, length).await?;
        let header = v2::Header::try_from(&header[..]).map_err(io::Error::other)?;
        match (header.command, header.addresses) {
            (v2::Command::Proxy, v2::Addresses::IPv4(addresses)) => Some(addresses.source_address.into()),
            (v2::Command::Proxy, v2::Addresses::IPv6(addresses)) => Some(addresses.source_address.into()),
            _ => None,
        }
    } else {
        while header.starts_with(b"PROXY ") && !header.ends_with(b"\n") && header.len() < V1_MAX {
            header.push(stream.read_u8().await?);
        }
        match v1::Header::try_from(&header[..]).map_err(io::Error::other)?.addresses {
            v1::Addresses::Tcp4(addresses) => Some(addresses.source_address.into()),
            v1::Addresses::Tcp6(addresses) => Some(addresses.source_address.into()),
            v1::Addresses::Unknown => None,
        }
    };
    Ok(source.map(|source| source.to_canonical()))
}

async fn fill(stream: &mut (impl AsyncRead + Unpin), header: &mut Vec<u8>, length: usize) -> io::Result<()> {
    let known = header.len();
    header.resize(length, 0);
    stream.read_exact(&mut header[known..]).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn either_version_is_read_and_nothing_after_it() {
        let v2 = |command: u8| {
            [v2::PROTOCOL_PREFIX, &[command, 0x11, 0, 12, 192, 0, 2, 7, 192, 0, 2, 8, 0, 1, 0, 2]].concat()
        };
        for (header, source) in [
            (b"PROXY TCP6 2001:db8::7 2001:db8::8 1 2\r\n".to_vec(), "2001:db8::7"),
            (b"PROXY UNKNOWN\r\n".to_vec(), "none"),
            (v2(0x21), "192.0.2.7"),
            (v2(0x20), "none"),
        ] {
            let bytes = [&header[..], b"rest"].concat();
            let mut stream = &bytes[..];
            assert_eq!(
                (read_source(&mut stream).await.unwrap(), stream),
                (source.parse().ok(), &b"rest"[..])
            );
        }
        assert!(read_source(&mut &b"GET / HTTP/1.1\r\n"[..]).await.is_err());
    }
}

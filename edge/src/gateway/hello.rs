//! Reads the name out of a TLS ClientHello, and keeps the bytes to pass them on.

use std::io;

use porthole_config::HostName;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

/// A fatal `access_denied` alert.
pub(super) const REFUSAL: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 49];

/// A fatal `internal_error` alert, for a host that is allowed and cannot be reached.
pub(super) const FAILURE: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 80];

const MAX_BYTES: usize = 32 * 1024;

pub(super) struct Hello {
    pub(super) bytes: Vec<u8>,
    pub(super) server_name: Option<HostName>,
}

/// What is no ClientHello has no name.
pub(super) async fn read(guest: &mut (impl AsyncRead + Unpin)) -> io::Result<Hello> {
    let (mut acceptor, mut bytes) = (Acceptor::default(), Vec::with_capacity(2048));
    loop {
        let known = bytes.len();
        if known > MAX_BYTES || guest.read_buf(&mut bytes).await? == 0 {
            return Ok(Hello { bytes, server_name: None });
        }
        let mut fresh = &bytes[known..];
        while !fresh.is_empty() {
            acceptor.read_tls(&mut fresh)?;
            if let Some(accepted) = acceptor.accept().transpose() {
                let server_name =
                    accepted.ok().and_then(|accepted| accepted.client_hello().server_name()?.parse().ok());
                return Ok(Hello { bytes, server_name });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn a_hello_that_arrives_byte_by_byte_is_read_whole() {
        let config = porthole_wire::tls::client_config(rustls::RootCertStore::empty());
        let mut sent = Vec::new();
        rustls::ClientConnection::new(Arc::new(config), "api.test".try_into().unwrap())
            .unwrap()
            .write_tls(&mut sent)
            .unwrap();

        let (mut client, mut server) = tokio::io::duplex(1);
        let (_, hello) = tokio::try_join!(client.write_all(&sent), read(&mut server)).unwrap();
        assert_eq!((hello.bytes, hello.server_name), (sent, "api.test".parse().ok()));
    }
}

//! Reads the SNI from a TLS ClientHello, and keeps the bytes so that they can be replayed.

use std::io;

use porthole_config::HostName;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

/// A fatal `access_denied` alert.
pub(super) const ACCESS_DENIED_ALERT: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 49];

/// A fatal `internal_error` alert, for a host that is allowed and cannot be reached.
pub(super) const INTERNAL_ERROR_ALERT: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 80];

const MAX_BYTES: usize = 32 * 1024;

pub(super) struct ClientHello {
    pub(super) bytes: Vec<u8>,
    pub(super) server_name: Option<HostName>,
}

/// Bytes that are not a valid ClientHello yield no server name, rather than an error.
pub(super) async fn read(guest: &mut (impl AsyncRead + Unpin)) -> io::Result<ClientHello> {
    let (mut acceptor, mut bytes) = (Acceptor::default(), Vec::with_capacity(2048));
    loop {
        let parsed = bytes.len();
        if parsed > MAX_BYTES || guest.read_buf(&mut bytes).await? == 0 {
            return Ok(ClientHello { bytes, server_name: None });
        }
        let mut unparsed = &bytes[parsed..];
        while !unparsed.is_empty() {
            acceptor.read_tls(&mut unparsed)?;
            if let Some(accepted) = acceptor.accept().transpose() {
                let server_name =
                    accepted.ok().and_then(|accepted| accepted.client_hello().server_name()?.parse().ok());
                return Ok(ClientHello { bytes, server_name });
            }
        }
    }
}

#[cfg(any(test, fuzzing))]
pub(super) mod invariants {
    use futures_util::{FutureExt, stream};
    use tokio_util::io::StreamReader;

    use super::*;

    /// No byte is lost, and the name does not depend on how the bytes arrive.
    pub(crate) fn check(sent: &[u8]) -> Option<HostName> {
        let [whole, divided @ ..] = [usize::MAX, 1, 7, 100].map(|size| {
            let mut guest = StreamReader::new(stream::iter(sent.chunks(size).map(io::Result::Ok)));
            let ClientHello { mut bytes, server_name } = read(&mut guest).now_or_never()?.ok()?;
            guest.read_to_end(&mut bytes).now_or_never();
            assert_eq!(bytes, sent);
            server_name
        });
        assert!(divided.iter().all(|name| *name == whole), "{whole:?}, but {divided:?}");
        whole
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn a_hello_that_arrives_byte_by_byte_is_read_whole() {
        let config = porthole_runtime::tls::client_config(rustls::RootCertStore::empty());
        let mut sent = Vec::new();
        rustls::ClientConnection::new(Arc::new(config), "api.test".try_into().unwrap())
            .unwrap()
            .write_tls(&mut sent)
            .unwrap();

        let (mut client, mut server) = tokio::io::duplex(1);
        let (_, hello) = tokio::try_join!(client.write_all(&sent), read(&mut server)).unwrap();
        assert_eq!((hello.bytes, hello.server_name), (sent, "api.test".parse().ok()));
    }

    const SEED: &[u8] = include_bytes!("../../../../fuzz/seeds/client_hello/small");

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn a_damaged_hello_is_read_alike_however_it_arrives(
            record_size in 1..400_usize,
            damage in vec(any::<(Index, u8)>(), 0..3),
            after in vec(any::<u8>(), 0..8),
        ) {
            let record = |part: &[u8]| [&[0x16, 3, 1][..], &(part.len() as u16).to_be_bytes(), part].concat();
            let mut sent: Vec<_> = SEED[5..].chunks(record_size).flat_map(record).collect();
            damage.iter().for_each(|(index, byte)| *index.get_mut(&mut sent) = *byte);
            sent.extend(after);
            let name = invariants::check(&sent);
            prop_assert!(!damage.is_empty() || name == "api.test".parse().ok());
        }
    }
}

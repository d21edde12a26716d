//! Protocol sniffing: classifies a connection by peeking at the guest's first bytes.

use crate::proxy::{Protocol, Socket};

const PEEKED_BYTES: usize = 2048;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Sniffed {
    Tls,
    /// Certainly HTTP: a complete HTTP/1.1 request line with a valid path.
    Http,
    /// Any other form of HTTP, or a prefix that could also belong to another protocol.
    MaybeHttp(Protocol),
    Other,
    Closed,
}

impl Sniffed {
    pub(super) async fn peek(guest: &Socket) -> Self {
        let mut start = vec![0; PEEKED_BYTES];
        guest.peek(&mut start).await.map_or(Self::Closed, |length| Self::from_prefix(&start[..length]))
    }

    pub(super) fn from_prefix(bytes: &[u8]) -> Self {
        match bytes {
            [] => return Self::Closed,
            [0x16] | [0x16, 3, ..] => return Self::Tls,
            [b'P', b'R', b'I', b' ', ..] => return Self::MaybeHttp(Protocol::Http2),
            _ => {}
        }
        let mut request = httparse::Request::new(&mut []);
        match (request.parse(bytes), request.version, request.path) {
            (_, Some(1), Some(path)) if path.starts_with('/') && path.parse::<http::Uri>().is_ok() => {
                Self::Http
            }
            (Ok(_) | Err(httparse::Error::TooManyHeaders), ..) => Self::MaybeHttp(Protocol::Http1),
            (Err(_), ..) => Self::Other,
        }
    }

    /// The HTTP version to serve, if any. With `expected`, ambiguous bytes count as HTTP too.
    pub(super) fn http(self, expected: bool) -> Option<Protocol> {
        match self {
            Self::Http => Some(Protocol::Http1),
            Self::MaybeHttp(protocol) if expected => Some(protocol),
            _ => None,
        }
    }
}

#[cfg(any(test, fuzzing))]
pub(super) mod invariants {
    use super::*;

    /// More bytes never change a definite classification.
    pub(crate) fn check(bytes: &[u8]) {
        let whole = Sniffed::from_prefix(bytes);
        for length in 0..bytes.len().min(64) {
            let early = Sniffed::from_prefix(&bytes[..length]);
            assert!(
                early == whole || !matches!(early, Sniffed::Http | Sniffed::Other),
                "{early:?}, then {whole:?}"
            );
        }
        assert!(whole != Sniffed::Http || bytes.windows(9).any(|part| part == b" HTTP/1.1"));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_a_complete_request_line_is_certainly_http() {
        let maybe = Sniffed::MaybeHttp(Protocol::Http1);
        for (bytes, expected) in [
            (&b"GET /a HTTP/1.1\r\nHost: a\r\n"[..], Sniffed::Http),
            (b"GE", maybe),
            (b"CONNECT a.test:443 HTTP/1.1\r\nHost: a\r\n", maybe),
            (b"PRI * HTTP/2.0\r\n", Sniffed::MaybeHttp(Protocol::Http2)),
            (b"\x16\x03\x01", Sniffed::Tls),
            (b"\x16\x00\x00", Sniffed::Other),
            (b"SSH-2.0-OpenSSH_9.2\r\n", Sniffed::Other),
            (b"OPTIONS /a RTSP/1.0\r\n", Sniffed::Other),
            (b"GET key\r\n", Sniffed::Other),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", Sniffed::Other),
        ] {
            assert_eq!(Sniffed::from_prefix(bytes), expected, "{}", bytes.escape_ascii());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn more_bytes_never_change_a_definite_classification(
            text in r"(GET|PRI|\x16|\r\n)[ \x03](/a?|\*|é) (HTTP/1\.[01]|RTSP)(\r\n|a: b|\x00){0,4}",
        ) {
            invariants::check(text.as_bytes());
        }
    }
}

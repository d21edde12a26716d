//! Tells from a guest's first bytes what it is speaking, and leaves them unread.

use crate::proxy::{Protocol, Socket};

const PEEKED_BYTES: usize = 2048;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Opening {
    Tls,
    /// A whole request line of HTTP/1.1, for a well-formed path.
    Http,
    /// Any other HTTP, or a beginning that could also be another protocol's.
    MaybeHttp(Protocol),
    Other,
    Closed,
}

impl Opening {
    pub(super) async fn of(guest: &Socket) -> Self {
        let mut start = vec![0; PEEKED_BYTES];
        guest.peek(&mut start).await.map_or(Self::Closed, |length| Self::starting(&start[..length]))
    }

    pub(super) fn starting(bytes: &[u8]) -> Self {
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

    /// `expected` is for where nothing but HTTP would do.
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

    /// More bytes never overturn a sure answer.
    pub(crate) fn check(bytes: &[u8]) {
        let whole = Opening::starting(bytes);
        for length in 0..bytes.len().min(64) {
            let early = Opening::starting(&bytes[..length]);
            assert!(
                early == whole || !matches!(early, Opening::Http | Opening::Other),
                "{early:?}, then {whole:?}"
            );
        }
        assert!(whole != Opening::Http || bytes.windows(9).any(|part| part == b" HTTP/1.1"));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_what_is_surely_http_is_taken_for_it() {
        let maybe = Opening::MaybeHttp(Protocol::Http1);
        for (bytes, expected) in [
            (&b"GET /a HTTP/1.1\r\nHost: a\r\n"[..], Opening::Http),
            (b"GE", maybe),
            (b"CONNECT a.test:443 HTTP/1.1\r\nHost: a\r\n", maybe),
            (b"PRI * HTTP/2.0\r\n", Opening::MaybeHttp(Protocol::Http2)),
            (b"\x16\x03\x01", Opening::Tls),
            (b"\x16\x00\x00", Opening::Other),
            (b"SSH-2.0-OpenSSH_9.2\r\n", Opening::Other),
            (b"OPTIONS /a RTSP/1.0\r\n", Opening::Other),
            (b"GET key\r\n", Opening::Other),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", Opening::Other),
        ] {
            assert_eq!(Opening::starting(bytes), expected, "{}", bytes.escape_ascii());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn more_bytes_never_overturn_a_sure_answer(
            text in r"(GET|PRI|\x16|\r\n)[ \x03](/a?|\*|é) (HTTP/1\.[01]|RTSP)(\r\n|a: b|\x00){0,4}",
        ) {
            invariants::check(text.as_bytes());
        }
    }
}

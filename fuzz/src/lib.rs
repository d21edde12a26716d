//! The parsers that are private to their crates, taken file by file: the edge and the plugin host would
//! bring wasmtime with them. Around each stands just enough of its crate for it to compile.
//!
//! What must hold is written beside each parser, in a module `invariants` that its property test uses too.

#![allow(dead_code, unused_imports, reason = "the files' own callers are not here")]

extern crate self as porthole_plugin_host;

#[path = "../../edge/src/preview/headers/cookies.rs"]
mod cookies;
#[path = "../../edge/src/gateway/injection/credential_fields.rs"]
mod credentials;
#[path = "../../edge/src/gateway/tcp/client_hello.rs"]
mod hello;
#[path = "../../edge/src/preview/http3/frames.rs"]
mod http3;
#[path = "../../edge/src/gateway/tcp/sniff.rs"]
mod opening;
#[path = "../../edge/src/proxy/scrub/mod.rs"]
mod scrub;
#[path = "../../guest/src/sftp/packet.rs"]
mod sftp;
#[path = "../../plugins/host/src/encodings.rs"]
mod encodings;
#[path = "../../edge/src/preview/websocket/frames.rs"]
mod websocket;

use self::encodings::spellings;

pub fn check_client_hello(bytes: &[u8]) {
    hello::invariants::check(bytes);
    opening::invariants::check(bytes);
}

pub fn check_cookies(bytes: &[u8]) {
    cookies::invariants::check(bytes);
}

pub fn check_credentials(bytes: &[u8]) {
    credentials::invariants::check(bytes);
}

pub fn check_frames(bytes: &[u8]) {
    websocket::invariants::check(bytes);
    http3::invariants::check(bytes);
}

pub fn check_scrubbing(bytes: &[u8]) {
    scrub::invariants::check(bytes);
}

/// The fields of a request to open a file are written back as they came, and set no file's type.
pub fn check_sftp(bytes: &[u8]) -> std::io::Result<()> {
    let mut fields = sftp::Fields(bytes);
    let packet = sftp::Packet::new(fields.u8()?, fields.u32()?).bytes(fields.bytes()?).u32(fields.u32()?);
    assert_eq!([&packet.finish()[4..], fields.0].concat(), bytes);
    assert!(fields.attributes()?.mode.is_none_or(|mode| mode <= 0o7777));
    Ok(())
}

mod proxy {
    pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;
    pub(crate) type Body = http_body_util::combinators::UnsyncBoxBody<bytes::Bytes, BoxError>;
    pub(crate) type Socket = tokio::net::TcpStream;

    pub(crate) const MAX_HEAD_BYTES: usize = 128 * 1024;

    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub(crate) enum Protocol {
        Http1,
        Http2,
    }
}

mod text {
    /// Stricter than the edge's, which falls back on an empty value.
    pub(crate) fn header_value(text: impl Into<Vec<u8>>) -> http::HeaderValue {
        text.into().try_into().expect("parts of a value are a value")
    }
}

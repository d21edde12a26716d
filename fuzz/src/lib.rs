//! Fuzz entry points for parsers that are private to their crates. The parsers' files are included by path, because
//! depending on the edge or the plugin host would build wasmtime. Stubs replace what those files import.
//!
//! Each parser has a module `invariants` with its checks, which its property test also uses.

#![allow(dead_code, unused_imports, reason = "the files' own callers are not here")]

extern crate self as porthole_plugin;
extern crate self as porthole_plugin_host;

#[path = "../../edge/src/preview/headers/cookies.rs"]
mod cookies;
#[path = "../../edge/src/gateway/injection/credential_fields.rs"]
mod credential_fields;
#[path = "../../edge/src/proxy/decoder.rs"]
pub(crate) mod decoder;
#[path = "../../plugins/host/src/encodings.rs"]
mod encodings;
#[path = "../../plugins/api-key/src/fields.rs"]
mod fields;
#[path = "../../edge/src/proxy/headers.rs"]
pub(crate) mod headers;
#[path = "../../edge/src/gateway/tcp/client_hello.rs"]
mod hello;
#[path = "../../edge/src/preview/http3/frames.rs"]
mod http3;
#[path = "../../edge/src/gateway/tcp/sniff.rs"]
mod opening;
#[path = "../../edge/src/gateway/logins/postgres/startup.rs"]
mod postgres;
#[path = "../../edge/src/proxy/scrub/mod.rs"]
mod scrub;
#[path = "../../guest/src/sftp/packet.rs"]
mod sftp;
#[path = "../../edge/src/gateway/tokens/usage.rs"]
mod usage;
#[path = "../../edge/src/preview/websocket/frames.rs"]
mod websocket;
#[path = "../../edge/src/gateway/requests/websocket_messages.rs"]
mod websocket_messages;

use self::encodings::{secret_anchors, secret_encodings, trimmed_secret};

type Result<T> = std::result::Result<T, String>;

pub fn check_client_hello(bytes: &[u8]) {
    hello::invariants::check(bytes);
    opening::invariants::check(bytes);
}

pub fn check_cookies(bytes: &[u8]) {
    cookies::invariants::check(bytes);
}

pub fn check_credentials(bytes: &[u8]) {
    credential_fields::invariants::check(bytes);
    fields::invariants::check(bytes);
}

pub fn check_frames(bytes: &[u8]) {
    websocket::invariants::check(bytes);
    websocket_messages::invariants::check(bytes);
    http3::invariants::check(bytes);
}

pub fn check_logins(bytes: &[u8]) {
    postgres::invariants::check(bytes);
    porthole_config::policy::GitCommand::check(bytes);
}

pub fn check_scrubbing(bytes: &[u8]) {
    scrub::invariants::check(bytes);
}

pub fn check_usage(bytes: &[u8]) {
    usage::invariants::check(bytes);
}

/// An SFTP open request must re-encode to the same bytes, and its mode must have no file type bits.
pub fn check_sftp(bytes: &[u8]) -> std::io::Result<()> {
    let mut fields = sftp::Fields(bytes);
    let packet = sftp::Packet::new(fields.u8()?, fields.u32()?).bytes(fields.bytes()?).u32(fields.u32()?);
    assert_eq!([&packet.finish()[4..], fields.0].concat(), bytes);
    assert!(fields.attributes()?.mode.is_none_or(|mode| mode <= 0o7777));
    Ok(())
}

mod credentials {
    pub(crate) fn escape(text: String) -> String {
        percent_encoding::utf8_percent_encode(&text, percent_encoding::NON_ALPHANUMERIC).to_string()
    }
}

mod proxy {
    pub(crate) use crate::{decoder, headers};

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
    /// Panics on an invalid value, where the edge's version returns an empty value.
    pub(crate) fn header_value(text: impl Into<Vec<u8>>) -> http::HeaderValue {
        text.into().try_into().expect("parts of a value are a value")
    }
}

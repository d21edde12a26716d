//! Rewrites the headers of a visitor's request before the guest gets it: `Host`, `X-Forwarded-*`, `Origin` and
//! `Referer`.

use std::net::IpAddr;

use http::header::{FORWARDED, HOST, ORIGIN, REFERER};
use http::{HeaderMap, HeaderName, HeaderValue};
use porthole_config::Port;
use porthole_config::preview::{self, HostMode};

use super::fetch_metadata::FetchMetadata;
use super::text::{header_value, split_url};
use crate::preview::address::PreviewAddress;

const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

pub(in crate::preview) fn rewrite(
    headers: &mut HeaderMap,
    preview: &PreviewAddress<'_>,
    mode: HostMode,
    client: IpAddr,
) {
    let local_origin;
    let origin = match mode {
        HostMode::Public => &preview.origin,
        HostMode::Localhost => {
            rewrite_origins_to_localhost(headers, preview);
            local_origin = localhost(preview.port);
            &local_origin
        }
    };
    let (scheme, host) = match origin.strip_prefix("http://") {
        Some(host) => ("http", host),
        None => ("https", &origin["https://".len()..]),
    };

    // Drop the forwarding headers that the visitor sent, also when written with underscores, which CGI and WSGI
    // servers read as hyphens.
    let is_forwarding_header = |name: &str| {
        let read = name.bytes().map(|byte| if byte == b'_' { b'-' } else { byte });
        ["x-forwarded-", "x-real-ip"].iter().any(|start| read.clone().take(start.len()).eq(start.bytes()))
    };
    let untrusted: Vec<_> =
        headers.keys().filter(|name| is_forwarding_header(name.as_str())).cloned().collect();
    for name in untrusted.iter().chain([&FORWARDED]) {
        headers.remove(name);
    }
    let host = header_value(host);
    headers.insert(HOST, host.clone());
    headers.insert(FORWARDED_HOST, host);
    headers.insert(FORWARDED_PROTO, HeaderValue::from_static(scheme));
    headers.insert(FORWARDED_FOR, header_value(client.to_string()));
}

pub(crate) fn localhost(port: Port) -> String {
    preview::origin(false, "localhost", port.get())
}

/// Rewrites the sandbox's own origins to localhost in `Origin` and `Referer`. Other origins stay, so the app sees
/// them as cross-origin.
fn rewrite_origins_to_localhost(headers: &mut HeaderMap, preview: &PreviewAddress<'_>) {
    for name in [ORIGIN, REFERER] {
        let Some((origin, rest)) = FetchMetadata(headers).header(&name).map(split_url) else { continue };
        if let Some(port) = preview.port_of(origin) {
            headers.insert(name, header_value(localhost(port) + rest));
        } else if origin == localhost(preview.port) {
            // A page served from the visitor's own localhost would otherwise look same-origin to the app.
            headers.insert(name, HeaderValue::from_static("null"));
        }
    }
}

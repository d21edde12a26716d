//! The changes that a request's head undergoes on its way in.

use std::net::IpAddr;

use http::header::{FORWARDED, HOST, ORIGIN, REFERER};
use http::{HeaderMap, HeaderName, HeaderValue};
use porthole_config::Port;
use porthole_config::preview::{self, HostMode};

use super::visit::{Fetch, Site, header_value, split_url};

const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

pub(super) fn rewrite(headers: &mut HeaderMap, site: &Site<'_>, mode: HostMode, client: IpAddr) {
    let own;
    let origin = match mode {
        HostMode::Public => &site.origin,
        HostMode::Localhost => {
            move_to_localhost(headers, site);
            own = localhost(site.port);
            &own
        }
    };
    let (scheme, host) = match origin.strip_prefix("http://") {
        Some(host) => ("http", host),
        None => ("https", &origin["https://".len()..]),
    };

    // CGI and WSGI servers read an underscore as a hyphen.
    let is_hearsay = |name: &str| {
        let read = name.bytes().map(|byte| if byte == b'_' { b'-' } else { byte });
        ["x-forwarded-", "x-real-ip"].iter().any(|start| read.clone().take(start.len()).eq(start.bytes()))
    };
    let hearsay: Vec<_> = headers.keys().filter(|name| is_hearsay(name.as_str())).cloned().collect();
    for name in hearsay.iter().chain([&FORWARDED]) {
        headers.remove(name);
    }
    let host = header_value(host);
    headers.insert(HOST, host.clone());
    headers.insert(FORWARDED_HOST, host);
    headers.insert(FORWARDED_PROTO, HeaderValue::from_static(scheme));
    headers.insert(FORWARDED_FOR, header_value(client.to_string()));
}

pub(super) fn localhost(port: Port) -> String {
    preview::origin(false, "localhost", port.get())
}

/// The sandbox's own origins become localhost's. Any other stays foreign.
fn move_to_localhost(headers: &mut HeaderMap, site: &Site<'_>) {
    for name in [ORIGIN, REFERER] {
        let Some((origin, rest)) = Fetch(headers).header(&name).map(split_url) else { continue };
        if let Some(port) = site.port_of(origin) {
            headers.insert(name, header_value(localhost(port) + rest));
        } else if origin == localhost(site.port) {
            // A page on the visitor's own machine would otherwise pass for the app's own.
            headers.insert(name, HeaderValue::from_static("null"));
        }
    }
}

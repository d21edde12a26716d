//! The changes that a request's head undergoes on its way in.

use std::net::IpAddr;

use http::header::{FORWARDED, HOST, ORIGIN, REFERER};
use http::{HeaderMap, HeaderValue};
use porthole_config::Port;
use porthole_config::preview::{self, HostMode};

use super::visit::{Fetch, Site, header_value, split_url};

pub(super) fn rewrite(headers: &mut HeaderMap, site: &Site<'_>, mode: HostMode, client: IpAddr) {
    let origin = match mode {
        HostMode::Public => site.origin.clone(),
        HostMode::Localhost => {
            move_to_localhost(headers, site);
            localhost(site.port)
        }
    };
    let (scheme, host) = origin.split_once("://").expect("an origin has a scheme");

    // CGI and WSGI servers read an underscore as a hyphen.
    let is_hearsay = |name: &str| {
        ["x-forwarded-", "x-real-ip"].iter().any(|start| name.replace('_', "-").starts_with(start))
    };
    let hearsay: Vec<_> = headers
        .keys()
        .filter(|name| name.as_str().starts_with('x') && is_hearsay(name.as_str()))
        .cloned()
        .collect();
    for name in hearsay.iter().chain([&FORWARDED]) {
        headers.remove(name);
    }
    headers.insert(HOST, header_value(host));
    headers.insert("x-forwarded-host", header_value(host));
    headers.insert("x-forwarded-proto", header_value(scheme));
    headers.insert("x-forwarded-for", header_value(client.to_string()));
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

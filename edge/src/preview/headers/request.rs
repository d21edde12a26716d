//! Rewrites the headers of a visitor's request before the guest gets it: `Host`, `X-Forwarded-*`, `Origin` and
//! `Referer`.

use http::header::{HOST, ORIGIN, REFERER};
use http::{HeaderMap, HeaderName, HeaderValue};
use porthole_config::Port;
use porthole_config::preview::{self, HostMode, HostReason, PortSettings};

use super::fetch_metadata::FetchMetadata;
use super::text::{header_value, split_url};
use crate::preview::address::PreviewAddress;
use crate::proxy::headers::has_any;

const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// The host name under which the app gets requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::preview) enum AppHost {
    Localhost,
    /// The preview's name, learned from the app.
    Public,
    /// The same, for an app that takes its own origin to be `http`.
    PublicHttp,
    /// The preview's name, set by hand. No origin is rewritten.
    SetPublic,
}

impl AppHost {
    pub(in crate::preview) fn of(settings: Option<&PortSettings>) -> Self {
        match settings.filter(|settings| settings.host == HostMode::Public) {
            None => Self::Localhost,
            Some(settings) if settings.is_host_set() => Self::SetPublic,
            Some(settings) if settings.host_reason == HostReason::WritesHttpUrls => Self::PublicHttp,
            Some(_) => Self::Public,
        }
    }

    /// What the app takes to be its own origin.
    fn origin(self, preview: &PreviewAddress) -> String {
        match self {
            Self::Localhost => localhost(preview.port),
            Self::Public | Self::SetPublic => preview.origin.clone(),
            Self::PublicHttp => format!("http://{}", preview.host()),
        }
    }
}

pub(in crate::preview) fn rewrite(
    headers: &mut HeaderMap,
    preview: &PreviewAddress,
    host: AppHost,
    forwarded_for: HeaderValue,
) {
    if host != AppHost::SetPublic {
        rewrite_origins(headers, |origin| match preview.port_of(origin) {
            Some(port) if port == preview.port => Some(host.origin(preview)),
            Some(port) => Some(localhost(port)),
            // A page served from the visitor's own localhost would otherwise look same-origin to the app.
            None => (origin == localhost(preview.port)).then(|| "null".into()),
        });
    }

    // Drop the forwarding headers that the visitor sent, also when written with underscores, which CGI and WSGI
    // servers read as hyphens.
    let is_forwarding_header = |name: &str| {
        let read = name.bytes().map(|byte| if byte == b'_' { b'-' } else { byte });
        let starts_with = |start: &&str| read.clone().take(start.len()).eq(start.bytes());
        name == "forwarded"
            || (name.starts_with('x') && ["x-forwarded-", "x-real-ip"].iter().any(starts_with))
    };
    let untrusted: Vec<_> =
        headers.keys().filter(|name| is_forwarding_header(name.as_str())).cloned().collect();
    for name in untrusted {
        headers.remove(name);
    }
    set_host(headers, preview, host);
    headers.insert(FORWARDED_FOR, forwarded_for);
}

/// Changes a request that has been rewritten for one host name into the request for another.
pub(in crate::preview) fn switch_host(
    headers: &mut HeaderMap,
    preview: &PreviewAddress,
    from: AppHost,
    to: AppHost,
) {
    rewrite_origins(headers, |origin| (origin == from.origin(preview)).then(|| to.origin(preview)));
    set_host(headers, preview, to);
}

/// Drops the headers from which some frameworks take the path, and which could thus lead from a public path to another.
pub(crate) fn remove_path_overrides(headers: &mut HeaderMap) {
    for name in ["x-original-url", "x-rewrite-url", "x_original_url", "x_rewrite_url"] {
        headers.remove(name);
    }
}

pub(crate) fn localhost(port: Port) -> String {
    preview::origin(false, "localhost", port.get())
}

/// For a guest that is reached over TLS, and so takes its own origin to be `https`.
pub(crate) fn mark_as_https(headers: &mut HeaderMap) {
    let own = FetchMetadata(headers).header(&HOST).unwrap_or_default().to_owned();
    rewrite_origins(headers, |origin| {
        (origin.strip_prefix("http://") == Some(&own)).then(|| format!("https://{own}"))
    });
    headers.insert(FORWARDED_PROTO, HeaderValue::from_static("https"));
}

fn set_host(headers: &mut HeaderMap, preview: &PreviewAddress, host: AppHost) {
    let (name, is_https) = match host {
        AppHost::Localhost => (&preview.localhost_header, false),
        _ => (&preview.host_header, preview.is_https),
    };
    headers.insert(HOST, name.clone());
    headers.insert(FORWARDED_HOST, name.clone());
    headers.insert(FORWARDED_PROTO, HeaderValue::from_static(if is_https { "https" } else { "http" }));
}

/// Maps the origin in `Origin` and `Referer`. An origin that stays looks cross-origin to the app.
fn rewrite_origins(headers: &mut HeaderMap, replace: impl Fn(&str) -> Option<String>) {
    if !has_any(headers, [&ORIGIN, &REFERER]) {
        return;
    }
    for name in [ORIGIN, REFERER] {
        let Some((origin, rest)) = FetchMetadata(headers).header(&name).map(split_url) else { continue };
        if let Some(replaced) = replace(origin) {
            let value = header_value(if replaced == "null" { replaced } else { replaced + rest });
            headers.insert(name, value);
        }
    }
}

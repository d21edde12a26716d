//! What a request says of where it is going, and of who or what sent it.

use std::net::IpAddr;

use http::header::{ACCEPT, ORIGIN, REFERER};
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue};
use porthole_config::settings::Network;
use porthole_config::{HostName, Port, preview};

use super::Shared;

pub(super) static SEC_FETCH_MODE: HeaderName = HeaderName::from_static("sec-fetch-mode");
static SEC_FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

/// The other end of a connection.
#[derive(Debug, Clone, Copy)]
pub(super) struct Client {
    pub(super) address: IpAddr,
    pub(super) is_https: bool,
}

impl Client {
    /// Who is behind a request that a trusted front proxy has passed on. The addresses are read from
    /// the right, since anything further left is the visitor's own word.
    pub(super) fn behind(mut self, proxies: &[Network], headers: &HeaderMap) -> Self {
        let is_proxy = |address| proxies.iter().any(|network| network.contains(address));
        if !is_proxy(self.address) {
            return self;
        }
        let last_first = |name| {
            headers
                .get_all(name)
                .iter()
                .rev()
                .flat_map(|list| list.to_str().unwrap_or_default().rsplit(','))
                .map(str::trim)
        };
        self.is_https =
            last_first("x-forwarded-proto").next().map_or(self.is_https, |scheme| scheme == "https");
        for address in last_first("x-forwarded-for").map_while(|address| address.parse::<IpAddr>().ok()) {
            self.address = address.to_canonical();
            if !is_proxy(self.address) {
                break;
            }
        }
        self
    }
}

/// The preview that a request is for. Its sandbox may not exist.
pub(super) struct Site<'a> {
    pub(super) port: Port,
    pub(super) label: String,
    /// As the visitor's browser writes it.
    pub(super) origin: String,
    pub(super) is_https: bool,
    /// The customer's own name, if it was reached by one.
    pub(super) custom_name: Option<String>,
    domain: &'a HostName,
    public_port: u16,
}

impl<'a> Site<'a> {
    pub(super) fn named(authority: &Authority, is_https: bool, shared: &'a Shared) -> Option<Self> {
        let (host, settings) = (authority.host().to_ascii_lowercase(), &shared.settings);
        let name = host.strip_suffix('.').unwrap_or(&host);
        let own =
            preview::split_host_name(name, &settings.domain).map(|(port, label)| (port, label.to_owned()));
        let custom_name = own.is_none().then(|| name.to_owned());
        let (port, label) = own.or_else(|| shared.directory.by_domain(name))?;
        let public_port = authority.port_u16().unwrap_or(if is_https { 443 } else { 80 });
        let origin = preview::origin(is_https, &host, public_port);
        Some(Self { port, label, custom_name, origin, is_https, domain: &settings.domain, public_port })
    }

    /// The origin of a port of the same sandbox.
    pub(super) fn origin_of(&self, port: Port) -> String {
        if port == self.port {
            return self.origin.clone();
        }
        preview::origin(self.is_https, &preview::host_name(port, &self.label, self.domain), self.public_port)
    }

    /// The port, if `origin` is one of the same sandbox's.
    pub(super) fn port_of(&self, origin: &str) -> Option<Port> {
        if origin == self.origin {
            return Some(self.port);
        }
        let port = origin.split_once("://")?.1.split_once('-')?.0.parse().ok()?;
        (self.origin_of(port) == origin).then_some(port)
    }
}

/// What a browser says of a request. A page cannot forge any of it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Fetch<'a>(pub(super) &'a HeaderMap);

impl<'a> Fetch<'a> {
    /// Whether the answer will be shown as a page.
    pub(super) fn is_navigation(self) -> bool {
        match self.header(&SEC_FETCH_MODE) {
            Some(mode) => mode == "navigate",
            None => self.header(ACCEPT).is_some_and(|accept| accept.contains("text/html")),
        }
    }

    pub(super) fn is_top_level(self) -> bool {
        self.is_navigation()
            && self.header("sec-fetch-dest").is_none_or(|destination| destination == "document")
    }

    pub(super) fn is_into_frame(self) -> bool {
        self.is_navigation() && matches!(self.header("sec-fetch-dest"), Some("iframe" | "frame"))
    }

    /// Made ahead of time on a page's hint, with no act of the visitor's.
    pub(super) fn is_speculative(self) -> bool {
        self.0.contains_key("sec-purpose") || self.0.contains_key("purpose")
    }

    /// How the page that sent it stands to the preview: `same-origin`, `same-site`, `cross-site` or `none`.
    pub(super) fn relation(self) -> Option<&'a str> {
        self.header(&SEC_FETCH_SITE)
    }

    /// The origin of the page that sent it, if the browser tells.
    pub(super) fn sender(self) -> Option<&'a str> {
        self.header(ORIGIN).or_else(|| Some(split_url(self.header(REFERER)?).0))
    }

    /// A value that is not text is present all the same, and equals nothing.
    pub(super) fn header(self, name: impl http::header::AsHeaderName) -> Option<&'a str> {
        self.0.get(name).map(|value| value.to_str().unwrap_or("\0"))
    }
}

/// An absolute URL's origin, and the rest.
pub(super) fn split_url(url: &str) -> (&str, &str) {
    let host = url.find("//").map_or(0, |slashes| slashes + 2);
    url.split_at(url[host..].find(['/', '?', '#']).map_or(url.len(), |end| host + end))
}

/// For text that is put together from header values and names that have been checked.
pub(super) fn header_value(text: impl Into<Vec<u8>>) -> HeaderValue {
    HeaderValue::try_from(text.into()).unwrap_or(HeaderValue::from_static(""))
}

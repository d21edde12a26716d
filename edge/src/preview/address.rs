//! Works out which sandbox and port a request's host name addresses.

use http::HeaderValue;
use http::uri::Authority;
use porthole_config::{HostName, Port, preview};

use super::directory::Directory;

/// The preview that a request addresses. The sandbox may not exist.
pub(super) struct PreviewAddress {
    pub(super) port: Port,
    pub(super) label: String,
    /// The preview's origin, as the visitor's browser writes it.
    pub(super) origin: String,
    pub(super) is_https: bool,
    /// The custom domain, if the request came by one.
    pub(super) custom_domain: Option<String>,
    /// The values of `Host` for an app that is to see `localhost`, and for one that is to see the preview's name.
    pub(super) localhost_header: HeaderValue,
    pub(super) host_header: HeaderValue,
    domain: HostName,
    public_port: u16,
}

impl PreviewAddress {
    pub(super) fn resolve(
        authority: &Authority,
        is_https: bool,
        domain: &HostName,
        directory: &Directory,
    ) -> Option<Self> {
        let host = authority.host().to_ascii_lowercase();
        let name = host.strip_suffix('.').unwrap_or(&host);
        let parsed = preview::split_host_name(name, domain).map(|(port, label)| (port, label.to_owned()));
        let custom_domain = parsed.is_none().then(|| name.to_owned());
        let (port, label) = parsed.or_else(|| directory.by_domain(name))?;
        let public_port = authority.port_u16().unwrap_or(if is_https { 443 } else { 80 });
        let origin = preview::origin(is_https, &host, public_port);
        let as_header = |origin: &str| HeaderValue::try_from(origin.split_once("://")?.1).ok();
        let localhost_header = as_header(&preview::origin(false, "localhost", port.get()))?;
        let (host_header, domain) = (as_header(&origin)?, domain.clone());
        Some(Self {
            port,
            label,
            custom_domain,
            origin,
            is_https,
            localhost_header,
            host_header,
            domain,
            public_port,
        })
    }

    /// The preview's host name, with the port if its origin has one.
    pub(super) fn host(&self) -> &str {
        &self.origin[if self.is_https { "https://" } else { "http://" }.len()..]
    }

    /// The origin of a port of the same sandbox.
    pub(super) fn origin_of(&self, port: Port) -> String {
        if port == self.port {
            return self.origin.clone();
        }
        preview::origin(self.is_https, &preview::host_name(port, &self.label, &self.domain), self.public_port)
    }

    /// The port that `origin` addresses, if `origin` belongs to the same sandbox.
    pub(super) fn port_of(&self, origin: &str) -> Option<Port> {
        if origin == self.origin {
            return Some(self.port);
        }
        let port = origin.split_once("://")?.1.split_once('-')?.0.parse().ok()?;
        (self.origin_of(port) == origin).then_some(port)
    }
}

//! Reads a URL as the attempt that a client would make with it.

use http::Uri;

use super::{Attempt, Content, RequestLine, Transport};
use crate::{Invalid, Port};

const DEFAULT_PORTS: [(&str, u16); 10] = [
    ("http", 80),
    ("https", 443),
    ("ws", 80),
    ("wss", 443),
    ("ssh", 22),
    ("git", 9418),
    ("postgres", 5432),
    ("postgresql", 5432),
    ("mysql", 3306),
    ("redis", 6379),
];

impl Attempt {
    /// With no scheme it is HTTPS, or TCP if it has a port other than 80 and 443.
    pub fn from_url(url: &str, method: &str) -> Result<Self, Invalid> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("", url));
        let (authority, target) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let authority = authority.rsplit('@').next().unwrap_or_default();
        let (host, port) = match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
            Some((host, port)) => (host, Some(port.parse::<Port>()?)),
            None => (authority, None),
        };
        let scheme = match scheme {
            "" if port.is_none_or(Port::is_web) || !target.is_empty() => "https".into(),
            _ => scheme.to_ascii_lowercase(),
        };
        let default =
            DEFAULT_PORTS.iter().find(|(known, _)| *known == scheme).and_then(|(_, port)| Port::new(*port));
        let Some(port) = port.or(default) else {
            refuse!("{url:?} needs a port, as in tcp://db.example.com:5432")
        };

        let content = match &*scheme {
            "http" | "https" | "ws" | "wss" => {
                let (Ok(method), Ok(target)) = (
                    method.to_ascii_uppercase().parse::<http::Method>(),
                    format!("http://host{target}").parse::<Uri>(),
                ) else {
                    refuse!("{method:?} {target:?} is no HTTP request");
                };
                RequestLine::new(method.as_str(), target.path()).into()
            }
            "ssh" | "mysql" => Content::ServerFirst,
            _ => Content::Opaque,
        };
        let transport = if scheme == "udp" { Transport::Udp } else { Transport::Tcp };
        Ok(Self { content, ..Self::new(host.parse()?, transport, port) })
    }
}

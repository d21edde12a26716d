//! The evaluator's input: a connection, UDP flow or HTTP request that a guest attempts.

use std::sync::Arc;

use http::Uri;
use serde::{Deserialize, Serialize};

use crate::address::Peer;
use crate::{Host, HostName, Invalid, Port};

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

/// Traffic that a guest wants to send, as far as the gateway knows it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attempt {
    pub host: Host,
    /// The host name (SNI or `Host`) in traffic to a bare address. Only deny rules match it, since the guest
    /// can claim any name.
    pub claimed: Option<HostName>,
    pub transport: Transport,
    pub port: Port,
    pub content: Content,
    /// The address that will be dialled, once the name has been resolved.
    pub peer: Option<Peer>,
}

impl Attempt {
    pub fn new(host: Host, transport: Transport, port: Port) -> Self {
        Self { host, claimed: None, transport, port, content: Content::Unknown, peer: None }
    }

    /// The attempt that a client would make for a URL. A URL without a scheme means HTTPS, unless it has no
    /// path and a port other than 80 and 443, which means plain TCP.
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
            bail!("{url:?} needs a port, as in tcp://db.example.com:5432")
        };

        let content = match &*scheme {
            "http" | "https" | "ws" | "wss" => {
                let parsed_method = method.to_ascii_uppercase().parse::<http::Method>();
                let (Ok(method), Ok(target)) = (parsed_method, format!("http://host{target}").parse::<Uri>())
                else {
                    bail!("{method:?} {target:?} is not a valid HTTP request");
                };
                RequestLine::new(method.as_str(), target.path()).into()
            }
            "ssh" | "mysql" => Content::ServerFirst,
            _ => Content::Opaque,
        };
        let transport = if scheme == "udp" { Transport::Udp } else { Transport::Tcp };
        Ok(Self { content, ..Self::new(host.parse()?, transport, port) })
    }

    pub(super) fn peer(&self) -> Option<Peer> {
        match self.host {
            Host::Address(address) => self.peer.or(Some(Peer::at(address))),
            Host::Name(_) => self.peer,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    #[serde(alias = "TCP")]
    Tcp,
    #[serde(alias = "UDP")]
    Udp,
}

displayed_as_serialized!(Transport);

/// What the gateway knows of the payload.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Content {
    /// Not seen yet. The verdict then says whether any payload could be allowed.
    Unknown,
    /// Bytes that will be spliced without being parsed.
    Opaque,
    /// Bytes that will be spliced to a server that has spoken first, as SSH servers do and web servers never
    /// do.
    ServerFirst,
    Request(Arc<RequestLine>),
}

impl From<RequestLine> for Content {
    fn from(line: RequestLine) -> Self {
        Self::Request(Arc::new(line))
    }
}

/// The parts of an HTTP request that rules can match.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RequestLine {
    pub method: String,
    /// Without the query.
    pub path: String,
    /// The values of method override headers, such as `X-HTTP-Method-Override`.
    pub overrides: Vec<String>,
}

impl RequestLine {
    pub fn new(method: &str, path: &str) -> Self {
        Self { method: method.into(), path: path.into(), overrides: Vec::new() }
    }

    /// The method as sent, followed by each method that a server might use instead. `None` if override
    /// headers disagree with each other.
    pub(super) fn methods(&self) -> Option<Vec<String>> {
        let mut methods = vec![self.method.clone()];
        let possible = [&self.method].into_iter().chain(&self.overrides);
        methods.extend(possible.map(|method| method.to_ascii_uppercase()));
        methods.dedup();
        self.overrides.windows(2).all(|pair| pair[0] == pair[1]).then_some(methods)
    }
}

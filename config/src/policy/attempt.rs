//! The evaluator's input: a connection, UDP flow or HTTP request that a guest attempts.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, Uri};
use serde::{Deserialize, Serialize};

use super::path;
use crate::address::Peer;
use crate::request::Details;
use crate::{Host, HostName, Invalid, Port};

/// Headers with which a client asks a server to use another method than the request line's.
static METHOD_OVERRIDES: [HeaderName; 3] = [
    HeaderName::from_static("x-http-method-override"),
    HeaderName::from_static("x-http-method"),
    HeaderName::from_static("x-method-override"),
];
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
    /// The host name (SNI or `Host`) in traffic to a bare address. Only deny and ask rules match it, since the
    /// guest can claim any name.
    pub claimed: Option<HostName>,
    pub transport: Transport,
    pub port: Port,
    pub content: Content,
    /// The address that will be dialled, once the name has been resolved.
    pub peer: Option<Peer>,
    /// The rest of the request, if a rule reads it.
    pub details: Option<Arc<Details>>,
    pub approved_by: Option<Approver>,
}

/// Who may approve an attempt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Approver {
    Tenant,
    /// Also answers what the ceiling asks.
    Operator,
}

impl Attempt {
    pub fn new(host: Host, transport: Transport, port: Port) -> Self {
        Self {
            host,
            claimed: None,
            transport,
            port,
            content: Content::Unknown,
            peer: None,
            details: None,
            approved_by: None,
        }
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
                RequestLine::of(method.as_str(), &target, &HeaderMap::new()).into()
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

/// The method and path of an HTTP request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RequestLine {
    pub method: String,
    /// Without the query.
    pub path: String,
    /// The values of method override headers, such as `X-HTTP-Method-Override`, and of the parameter `_method`.
    pub overrides: Vec<String>,
}

impl RequestLine {
    pub fn new(method: &str, path: &str) -> Self {
        Self { method: method.into(), path: path.into(), overrides: Vec::new() }
    }

    pub fn of(method: &str, uri: &Uri, headers: &HeaderMap) -> Self {
        let in_headers = headers.iter().filter(|(name, _)| METHOD_OVERRIDES.contains(name));
        let in_headers = in_headers.map(|(_, method)| String::from_utf8_lossy(method.as_bytes()));
        let parameters = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let in_query = parameters.filter(|(name, _)| name == "_method").map(|(_, method)| method);
        Self {
            overrides: in_headers.chain(in_query).map(String::from).collect(),
            ..Self::new(method, uri.path())
        }
    }

    /// Whether every server takes the method and path as they were sent.
    pub(super) fn is_unambiguous(&self) -> bool {
        self.overrides.is_empty()
            && !self.method.bytes().any(|byte| byte.is_ascii_lowercase())
            && path::is_normalized(&self.path)
    }

    /// The method and path as sent, followed by every pair that a server might use instead. `None` if there are too
    /// many to know.
    pub(super) fn interpretations(&self) -> Option<Vec<(String, Vec<u8>)>> {
        let (methods, paths) = self.methods().zip(path::interpretations(&self.path))?;
        Some(
            paths
                .iter()
                .flat_map(|path| methods.iter().map(|method| (method.clone(), path.clone())))
                .collect(),
        )
    }

    /// The method as sent, followed by each method that a server might use instead. `None` if override
    /// headers disagree with each other.
    fn methods(&self) -> Option<Vec<String>> {
        let mut methods = vec![self.method.clone()];
        let possible = [&self.method].into_iter().chain(&self.overrides);
        methods.extend(possible.map(|method| method.to_ascii_uppercase()));
        methods.dedup();
        self.overrides.windows(2).all(|pair| pair[0] == pair[1]).then_some(methods)
    }
}

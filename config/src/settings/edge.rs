//! The table `[edge]`.

use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::str::FromStr;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::{Listen, Network, Oidc, WebUrl};
use crate::preview::{Origin, TokenHeader};
use crate::{HostName, Invalid, Port};

const CONNECTIONS: NonZeroU32 = NonZeroU32::new(10_000).expect("this is not zero");

#[derive(Debug, Clone, SmartDefault, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [edge]")]
pub struct Edge {
    /// Previews are `<port>-<name>-<random>.<domain>`.
    #[default("preview.localhost".parse().expect("the default domain is a host name"))]
    pub domain: HostName,
    #[default(Listen::loopback(8443))]
    pub https: Listen,
    #[default(Listen::loopback(8080))]
    pub http: Listen,
    #[default(Listen::loopback(2222))]
    pub ssh: Listen,
    /// The number of worker threads. The default is one per core.
    pub threads: Option<NonZeroU16>,
    /// The most connections from one IPv4 address or IPv6 /64. Trusted proxies are exempt.
    #[default(CONNECTIONS)]
    pub connections_per_client: NonZeroU32,
    /// The most requests, WebSockets and other streams that can be open to one sandbox.
    #[default(CONNECTIONS)]
    pub connections_per_sandbox: NonZeroU32,
    /// The port in preview URLs, if a load balancer listens on a different port than `https`.
    pub public_port: Option<Port>,
    /// Sites that may show previews in a frame.
    pub embed_origins: Vec<Origin>,
    /// More header names to accept in place of `X-Porthole-Token`.
    pub token_headers: Vec<TokenHeader>,
    /// An HTML template to show in place of the built-in pages.
    pub error_page: Option<PathBuf>,
    /// Whom a visitor without access should ask, such as a mail address or a chat channel.
    pub contact: Option<String>,
    /// Whether to serve HTTP/3 on the UDP port of `https`.
    #[default(true)]
    pub http3: bool,
    /// Where a browser that has no token is sent, with `return_to` in the query.
    pub login_url: Option<WebUrl>,
    /// Front proxies whose `X-Forwarded-For` and `X-Forwarded-Proto` headers are trusted.
    pub trusted_proxies: Vec<Network>,
    /// Load balancers that begin each connection with the PROXY protocol.
    pub proxy_protocol_from: Vec<Network>,
    pub certificates: Vec<CertificateFiles>,
    pub issuers: Vec<Issuer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oidc: Option<Oidc>,
}

impl Edge {
    /// The domain of previews, with the HTTPS port unless that is 443.
    pub fn domain_with_port(&self) -> String {
        match self.https_port() {
            443 => self.domain.to_string(),
            port => format!("{}:{port}", self.domain),
        }
    }

    /// The files that the edge reads again when they change.
    pub fn watched_files(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let key_sets = self.issuers.iter_mut().filter_map(|issuer| match &mut issuer.jwks {
            KeySource::File(path) => Some(path),
            KeySource::Url(_) => None,
        });
        self.certificates.iter_mut().flat_map(|files| [&mut files.chain, &mut files.key]).chain(key_sets)
    }

    /// A word of the line at fault, and the reason.
    pub(super) fn validation_error(&self) -> Option<(&'static str, String)> {
        match (&self.oidc, &self.login_url) {
            (Some(_), Some(_)) => {
                Some(("login_url", "give either `login_url` or [edge.oidc], not both".into()))
            }
            (oidc, _) => oidc.as_ref()?.validation_error(),
        }
    }

    /// The port that visitors connect to for HTTPS.
    pub fn https_port(&self) -> u16 {
        self.public_port.map_or(self.https.0.port(), Port::get)
    }
}

/// The PEM files of a certificate that the operator provides. It is served for the names that it covers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[edge.certificates]] table")]
pub struct CertificateFiles {
    pub chain: PathBuf,
    pub key: PathBuf,
}

/// A platform that signs preview tokens itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[edge.issuers]] table")]
pub struct Issuer {
    pub issuer: String,
    pub audience: String,
    pub jwks: KeySource,
}

/// Where an issuer's public keys are.
#[derive(Debug, Clone, PartialEq, Display)]
pub enum KeySource {
    Url(WebUrl),
    #[display("{}", _0.display())]
    File(PathBuf),
}

written_as_text!(KeySource, "the https URL or the path of a JWKS");

impl FromStr for KeySource {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if !text.contains("://") {
            return Ok(Self::File(text.into()));
        }
        let url: WebUrl = text.parse()?;
        if !url.is_safe_from_the_network() {
            bail!("keys fetched from {text:?} could be swapped on the way: use https, or a file");
        }
        Ok(Self::Url(url))
    }
}

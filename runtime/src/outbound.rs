//! How the gateway and image pulls reach the outside: `[gateway] resolvers`, and `[gateway] proxy`, an HTTP proxy that
//! some networks require for all outgoing traffic.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::{Resolver, TokioResolver};
use http::HeaderValue;
use porthole_config::{Host, HostPattern, settings};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_RESPONSE_HEAD_BYTES: usize = 16 * 1024;

pub struct Proxy {
    pub url: settings::ProxyUrl,
    settings: settings::Gateway,
    pub authorization: Option<HeaderValue>,
}

impl Proxy {
    pub fn new(settings: &settings::Gateway) -> Result<Option<Self>> {
        let Some(url) = settings.proxy.clone() else { return Ok(None) };
        let authorization = settings.proxy_credentials.as_ref().map(|path| {
            let text =
                std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
            ensure!(text.contains(':'), "expected USER:PASSWORD in {}", path.display());
            let login = BASE64_STANDARD.encode(text.trim_end_matches(['\r', '\n']));
            Ok(HeaderValue::try_from(format!("Basic {login}"))?)
        });
        Ok(Some(Self { url, settings: settings.clone(), authorization: authorization.transpose()? }))
    }

    pub fn handles(&self, host: &Host) -> bool {
        let settings::Gateway { direct_hosts, direct_cidrs, .. } = &self.settings;
        !match host {
            Host::Name(name) => {
                direct_hosts.iter().any(|direct| direct.covers(&HostPattern::Exactly(name.clone())))
            }
            Host::Address(address) => direct_cidrs.iter().any(|direct| direct.contains(*address)),
        }
    }

    pub fn resolves(&self, host: &Host) -> bool {
        self.settings.proxy_resolves && host.name().is_some() && self.handles(host)
    }

    /// Connects to the proxy. With `tunnel`, also opens a CONNECT tunnel to that `host:port`.
    pub async fn connect(&self, addresses: &[SocketAddr], tunnel: Option<String>) -> Result<TcpStream> {
        let mut stream = TcpStream::connect(addresses).await.context("the proxy cannot be reached")?;
        let Some(target) = tunnel else { return Ok(stream) };
        let authorization = self.authorization.iter().flat_map(HeaderValue::to_str);
        let authorization: String =
            authorization.map(|value| format!("Proxy-Authorization: {value}\r\n")).collect();
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{authorization}\r\n");
        stream.write_all(request.as_bytes()).await?;

        // Read byte by byte, since the bytes after the response head belong to the upstream.
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && !head.ends_with(b"\n\n") {
            ensure!(head.len() < MAX_RESPONSE_HEAD_BYTES, "the proxy's response is too long");
            head.push(stream.read_u8().await.context("the proxy hung up")?);
        }
        let mut response = httparse::Response::new(&mut []);
        let _ = response.parse(&head);
        match response.code.context("the proxy's response is not HTTP")? {
            200..300 => Ok(stream),
            status => bail!("the proxy responded with {status}"),
        }
    }
}

pub fn resolver(settings: &settings::Gateway) -> Result<TokioResolver> {
    let mut builder = if settings.resolvers.is_empty() {
        Resolver::builder_tokio()
            .context("cannot read the system's resolvers; name some in [gateway] resolvers")?
    } else {
        let servers = settings.resolvers.iter().map(|settings::Resolver(address)| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            server
        });
        let config = ResolverConfig::from_name_servers(servers.collect());
        let mut builder = Resolver::builder_with_config(config, TokioRuntimeProvider::default());
        builder.options_mut().use_hosts_file = ResolveHosts::Never;
        builder
    };
    builder.options_mut().ip_strategy = LookupIpStrategy::Ipv4thenIpv6;
    Ok(builder.build()?)
}

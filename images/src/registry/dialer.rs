//! Sends one HTTP request of a pull. Every URL goes through here, including those of redirects and token services, so
//! that none of them can lead a tenant's pull to a private address.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use hickory_resolver::TokioResolver;
use http::header::{HOST, USER_AGENT};
use http::{HeaderMap, Request, Response};
use http_body_util::Empty;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use porthole_config::Host;
use porthole_config::address::{AddressScope, Peer};
use porthole_config::settings::{Gateway, ProxyUrl};
use porthole_runtime::outbound::{self, Proxy};
use porthole_runtime::tls;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use url::{Position, Url};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ADDRESSES_TRIED: usize = 4;

/// Reaches registries as the gateway reaches upstreams: with its resolvers, roots and proxy.
pub struct Dialer {
    resolver: TokioResolver,
    tls: TlsConnector,
    proxy: Option<Proxy>,
}

/// The addresses that a pull may connect to.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reach {
    Public,
    Any,
}

#[derive(Debug, thiserror::Error)]
#[error("{0} is a private address, which only an admin key that is not confined to a tenant can pull from")]
pub struct PrivateAddress(IpAddr);

impl Dialer {
    /// Reads the operator's files.
    pub fn new(settings: &Gateway) -> Result<Self> {
        let tls = Arc::new(tls::client_config(tls::roots_with(&settings.extra_roots)?)).into();
        Ok(Self { resolver: outbound::resolver(settings)?, tls, proxy: Proxy::new(settings)? })
    }

    pub(super) async fn get(
        &self,
        url: &Url,
        headers: HeaderMap,
        reach: Reach,
    ) -> Result<Response<Incoming>> {
        let name = url.host_str().context("a URL has no host")?.trim_matches(['[', ']']);
        let exchange = async {
            let stream = self.connect(&name.parse()?, url, reach).await?;
            let mut request = Request::get(&url[Position::BeforePath..Position::AfterQuery])
                .header(HOST, &url[Position::BeforeHost..Position::AfterPort])
                .header(USER_AGENT, concat!("porthole/", env!("CARGO_PKG_VERSION")))
                .body(Empty::new())?;
            request.headers_mut().extend(headers);
            match url.scheme() {
                "https" => {
                    send(self.tls.connect(ServerName::try_from(name.to_owned())?, stream).await?, request)
                        .await
                }
                _ => send(stream, request).await,
            }
        };
        let response = timeout(RESPONSE_TIMEOUT, exchange).await.context("it did not respond");
        response.flatten().with_context(|| format!("cannot reach {name}"))
    }

    async fn connect(&self, host: &Host, url: &Url, reach: Reach) -> Result<TcpStream> {
        ensure!(matches!(url.scheme(), "http" | "https"), "a URL has the scheme {:?}", url.scheme());
        let port = url.port_or_known_default().unwrap_or_default();
        let proxy = self.proxy.as_ref().filter(|proxy| {
            proxy.handles(host) && !porthole_config::address::is_this_machine(&host.to_string())
        });
        let is_resolved_by_proxy = reach == Reach::Any && proxy.is_some_and(|proxy| proxy.resolves(host));
        let addresses = if is_resolved_by_proxy { Vec::new() } else { self.resolve(host, port).await? };
        if reach == Reach::Public {
            let local = Vec::from_iter(if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip));
            let is_private =
                |address: &IpAddr| Peer::new(*address, &local, false).scope != AddressScope::Public;
            if let Some(address) = addresses.iter().map(SocketAddr::ip).find(is_private) {
                bail!(PrivateAddress(address));
            }
        }
        if let Some(proxy) = proxy {
            let ProxyUrl { host, port: proxy_port } = &proxy.url;
            // Given the name, the proxy could resolve it to an address that has not been checked.
            let checked = addresses.first().filter(|_| reach == Reach::Public).map(SocketAddr::to_string);
            let target = checked.unwrap_or_else(|| format!("{}:{port}", url.host_str().unwrap_or_default()));
            return proxy.connect(&self.resolve(host, proxy_port.get()).await?, Some(target)).await;
        }
        let mut outcome = Err(anyhow::anyhow!("its name has no address"));
        for address in addresses.into_iter().take(MAX_ADDRESSES_TRIED) {
            outcome = async { Ok(timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??) }.await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn resolve(&self, host: &Host, port: u16) -> Result<Vec<SocketAddr>> {
        let addresses = match host {
            Host::Name(name) => self
                .resolver
                .lookup_ip(format!("{name}."))
                .await
                .ok()
                .context("its name does not resolve")?
                .iter()
                .collect(),
            Host::Address(address) => vec![*address],
        };
        Ok(addresses.into_iter().map(|address| SocketAddr::new(address, port)).collect())
    }
}

async fn send(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Empty<Bytes>>,
) -> Result<Response<Incoming>> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await?)
}

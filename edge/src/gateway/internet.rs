//! The gateway's outward side: it resolves names, has each address judged, and connects.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hickory_proto::rr::{RData, RecordType};
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::{Resolver, TokioResolver};
use http::header::PROXY_AUTHORIZATION;
use http::{Request, Version};
use porthole_config::address::{Peer, canonical_ip};
use porthole_config::policy::{Attempt, Cause};
use porthole_config::settings::{self, Settings};
use porthole_config::{Host, HostName, Port};
use porthole_runtime::tls;
use rustls::pki_types::ServerName;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::link::{Link, Route};
use super::outbound_proxy::Proxy;
use super::trip::Trip;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::{self, Body, Protocol, Socket, UpstreamConnection};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ADDRESSES_TRIED: usize = 4;

pub(super) struct Internet {
    resolver: TokioResolver,
    /// For each [`Protocol`].
    tls: [TlsConnector; 2],
    proxy: Option<Proxy>,
    /// Where the API and the previews are served.
    porthole: Vec<SocketAddr>,
}

impl Internet {
    pub(super) fn new(Settings { gateway, api, edge, .. }: &Settings) -> Result<Self> {
        let config = tls::client_config(tls::roots_with(&gateway.extra_roots)?);
        let tls = [&["http/1.1"][..], &["h2", "http/1.1"]].map(|offered| {
            let mut config = config.clone();
            config.alpn_protocols = offered.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
            Arc::new(config).into()
        });
        let porthole =
            [api.listen, edge.https, edge.http, edge.ssh].into_iter().map(|listen| listen.0).collect();
        Ok(Self { resolver: resolver(gateway)?, tls, proxy: Proxy::new(gateway)?, porthole })
    }

    /// Whether only the proxy can look this host up.
    pub(super) fn leaves_to_proxy(&self, host: &Host) -> bool {
        self.proxy.as_ref().is_some_and(|proxy| proxy.resolves(host))
    }

    pub(super) fn is_proxied(&self, host: &Host) -> bool {
        self.proxy.as_ref().is_some_and(|proxy| proxy.carries(host))
    }

    /// The caller has checked that the policy allows the name: a query can carry data out.
    pub(super) async fn resolve(&self, host: &Host) -> Result<Vec<IpAddr>, NetError> {
        match host {
            // The final dot keeps the system's search domains out of it.
            Host::Name(name) => Ok(self.resolver.lookup_ip(format!("{name}.")).await?.iter().collect()),
            Host::Address(address) => Ok(vec![*address]),
        }
    }

    /// The same goes for this. Aliases are followed, and left out.
    pub(super) async fn records(&self, name: &HostName, kind: RecordType) -> Result<Vec<RData>, NetError> {
        let found = self.resolver.lookup(format!("{name}."), kind).await?;
        Ok(found
            .answers()
            .iter()
            .filter(|record| record.record_type() == kind)
            .map(|record| record.data.clone())
            .collect())
    }

    /// Where a connection might lead. This machine's addresses are read each time, since they can change.
    pub(super) async fn peers(&self, host: &Host, port: Port) -> Result<Vec<Peer>> {
        let addresses = self.resolve(host).await.map_err(|_| anyhow!("its name does not resolve"))?;
        let own: Vec<_> = if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect();
        let is_porthole = |address: IpAddr| {
            let mut listeners =
                self.porthole.iter().filter(|listener| listener.port() == port.get()).map(SocketAddr::ip);
            listeners.any(|bound| {
                bound.is_unspecified() || address.is_unspecified() || canonical_ip(bound) == address
            })
        };
        Ok(addresses
            .into_iter()
            .map(|address| Peer::new(address, &own, is_porthole(canonical_ip(address))))
            .collect())
    }

    /// Judges the trip before any look-up, and again at each address. With `may_end_at_proxy`, the
    /// caller will send plain HTTP, made ready by [`Self::address`].
    pub(super) async fn connect(&self, trip: &mut Trip, may_end_at_proxy: bool) -> Result<Link, Failure> {
        trip.judge_at(None)?;
        let seat = trip.sandbox.seat_upstream().map_err(|limit| trip.refuse(Cause::Limit, limit))?;
        let proxy = self.proxy.as_ref().filter(|proxy| proxy.carries(&trip.attempt.host));
        let stream = match proxy {
            Some(proxy) => self.through(proxy, trip, may_end_at_proxy).await?,
            None => self.directly(trip, TcpStream::connect).await?,
        };
        proxy::limit_unsent(&stream);
        let route = Route { peer: trip.attempt.peer, ends_at_proxy: proxy.is_some() && may_end_at_proxy };
        Ok(Link::new(Socket::new(stream), route, Arc::clone(&trip.sandbox.meter), seat))
    }

    pub(super) async fn connect_udp(&self, trip: &mut Trip) -> Result<UdpSocket, Failure> {
        trip.judge()?;
        let connect = |peer: SocketAddr| async move {
            let any: IpAddr =
                if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            let socket = UdpSocket::bind((any, 0)).await?;
            socket.connect(peer).await.map(|()| socket)
        };
        self.directly(trip, connect).await
    }

    /// Gives a request the form that its route wants. It may have been sent on another before.
    pub(super) fn address(
        &self,
        request: &mut Request<Body>,
        attempt: &Attempt,
        route: Route,
    ) -> Result<(), Failure> {
        let Some(proxy) = self.proxy.as_ref().filter(|_| request.version() != Version::HTTP_2) else {
            return Ok(());
        };
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        let origin = if route.ends_at_proxy {
            format!("http://{}", attempt.host.with_port(attempt.port))
        } else {
            String::new()
        };
        *request.uri_mut() = format!("{origin}{target}")
            .parse()
            .map_err(|_| Code::BadRequest.because("The URL is too long."))?;
        request.headers_mut().remove(PROXY_AUTHORIZATION);
        let authorization = proxy.authorization.clone().filter(|_| route.ends_at_proxy);
        request.headers_mut().extend(authorization.map(|value| (PROXY_AUTHORIZATION, value)));
        Ok(())
    }

    /// Starts HTTP on a link: over TLS if there is a name, and then always with the server verified. Over
    /// TLS, a server that lacks HTTP/2 is spoken to in HTTP/1.1.
    pub(super) async fn speak(
        &self,
        trip: &mut Trip,
        link: Link,
        name: Option<&HostName>,
        wish: Protocol,
    ) -> Result<UpstreamConnection<Route>, Failure> {
        let (cord, route) = (link.socket.reset_handle(), link.route);
        let start = async {
            let Some(name) = name else {
                return Ok(UpstreamConnection::handshake(link, cord, wish, route).await?);
            };
            let secured = self.tls[wish as usize].connect(ServerName::try_from(name.to_string())?, link);
            let secured =
                timeout(CONNECT_TIMEOUT, secured).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
            let secured = secured.with_context(|| format!("TLS to {name} failed"))?;
            let protocol = Protocol::negotiated(secured.get_ref().1.alpn_protocol());
            anyhow::Ok(UpstreamConnection::handshake(secured, cord, protocol, route).await?)
        };
        start.await.map_err(|error| {
            let advice = trip.rules.evaluator.how_to_splice(&trip.attempt).filter(|_| name.is_some());
            let advice = advice.map(|how| format!("; to leave TLS to the guest, {how}")).unwrap_or_default();
            trip.fail(Code::UpstreamFailed, format!("{error:#}{advice}"))
        })
    }

    async fn directly<T, F>(&self, trip: &mut Trip, connect: impl Fn(SocketAddr) -> F) -> Result<T, Failure>
    where
        F: Future<Output = io::Result<T>>,
    {
        let (mut allowed, mut failure) =
            (Vec::new(), Code::UpstreamFailed.because("The host has no address."));
        for peer in self.peers_of(trip).await? {
            match trip.judge_at(Some(peer)) {
                Ok(()) => allowed.push(peer),
                Err(denial) => failure = denial,
            }
        }
        for peer in allowed.into_iter().take(MAX_ADDRESSES_TRIED) {
            trip.judge_at(Some(peer))?;
            let connected =
                timeout(CONNECT_TIMEOUT, connect((peer.address, trip.attempt.port.get()).into())).await;
            match connected.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(connection) => return Ok(connection),
                Err(error) => failure = trip.fail(Code::UpstreamFailed, error.kind().to_string()),
            }
        }
        Err(failure)
    }

    async fn through(&self, proxy: &Proxy, trip: &mut Trip, ends_there: bool) -> Result<TcpStream, Failure> {
        if !proxy.resolves(&trip.attempt.host) {
            // The proxy may pick any of them.
            for peer in self.peers_of(trip).await? {
                trip.judge_at(Some(peer))?;
            }
        }
        let (tunnel, (host, port)) =
            ((!ends_there).then(|| trip.attempt.host.with_port(trip.attempt.port)), proxy.url());
        let connect = async {
            let addresses = self.resolve(host).await.context("the proxy's name does not resolve")?;
            let addresses: Vec<_> =
                addresses.into_iter().map(|address| SocketAddr::new(address, port.get())).collect();
            timeout(2 * CONNECT_TIMEOUT, proxy.connect(&addresses, tunnel))
                .await
                .context("the proxy did not answer")?
        };
        connect.await.map_err(|error| trip.fail(Code::UpstreamFailed, error.to_string()))
    }

    async fn peers_of(&self, trip: &mut Trip) -> Result<Vec<Peer>, Failure> {
        let peers = self.peers(&trip.attempt.host, trip.attempt.port).await;
        peers.map_err(|error| trip.fail(Code::UpstreamFailed, error.to_string()))
    }
}

fn resolver(settings: &settings::Gateway) -> Result<TokioResolver> {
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

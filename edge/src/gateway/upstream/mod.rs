//! The dialler for upstreams: resolves a name, has the policy evaluate each address, and connects.

mod stream;
mod tls;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hickory_proto::rr::{RData, RecordType};
use hickory_resolver::TokioResolver;
use hickory_resolver::net::NetError;
use http::header::PROXY_AUTHORIZATION;
use http::{Request, Version};
use porthole_config::address::{Peer, canonical_ip};
use porthole_config::policy::{Attempt, Cause};
use porthole_config::settings::{self, Settings};
use porthole_config::{Host, HostName, Port};
use porthole_runtime::outbound::{Proxy, resolver};
use porthole_wire::plugins::StoredSecret;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

pub(crate) use self::stream::UpstreamStream;
use self::tls::UpstreamTls;
pub(crate) use self::tls::{Offer, WANTS_CERTIFICATE};
use super::egress_attempt::EgressAttempt;
use super::sandbox::UpstreamRoute;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::{self, Body, Protocol, Socket, UpstreamConnection};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ADDRESSES_TRIED: usize = 4;

pub(crate) struct Dialer {
    resolver: TokioResolver,
    pub(crate) tls: UpstreamTls,
    proxy: Option<Proxy>,
    /// Where the API and the previews are served.
    porthole_listeners: Vec<SocketAddr>,
}

impl Dialer {
    pub(crate) fn new(Settings { gateway, api, edge, .. }: &Settings) -> Result<Self> {
        let tls = UpstreamTls::new(&gateway.extra_roots)?;
        let porthole_listeners =
            [api.listen, edge.https, edge.http, edge.ssh].into_iter().map(|listen| listen.0).collect();
        Ok(Self { resolver: resolver(gateway)?, tls, proxy: Proxy::new(gateway)?, porthole_listeners })
    }

    /// Whether the outbound proxy, rather than the gateway, resolves this host.
    pub(crate) fn is_resolved_by_proxy(&self, host: &Host) -> bool {
        self.proxy.as_ref().is_some_and(|proxy| proxy.resolves(host))
    }

    pub(crate) fn is_proxied(&self, host: &Host) -> bool {
        self.proxy.as_ref().is_some_and(|proxy| proxy.handles(host))
    }

    /// The caller must have checked that the policy allows the name, since a DNS query can exfiltrate data.
    pub(crate) async fn resolve(&self, host: &Host) -> Result<Vec<IpAddr>, NetError> {
        match host {
            // The final dot keeps the system's search domains out of it.
            Host::Name(name) => Ok(self.resolver.lookup_ip(format!("{name}.")).await?.iter().collect()),
            Host::Address(address) => Ok(vec![*address]),
        }
    }

    /// The records of one type, with aliases followed and omitted. The caller must have checked that the
    /// policy allows the name.
    pub(crate) async fn records(&self, name: &HostName, kind: RecordType) -> Result<Vec<RData>, NetError> {
        let found = self.resolver.lookup(format!("{name}."), kind).await?;
        let records = found.answers().iter().filter(|record| record.record_type() == kind);
        Ok(records.map(|record| record.data.clone()).collect())
    }

    /// Resolves a host and classifies its addresses. This machine's addresses are read each time, since they
    /// can change.
    pub(crate) async fn peers(&self, host: &Host, port: Port) -> Result<Vec<Peer>> {
        let addresses = self.resolve(host).await.map_err(|_| anyhow!("its name does not resolve"))?;
        let local_addresses: Vec<_> = if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect();
        let is_porthole = |address: IpAddr| {
            let listeners = self.porthole_listeners.iter().filter(|listener| listener.port() == port.get());
            listeners.map(SocketAddr::ip).any(|bound| {
                bound.is_unspecified() || address.is_unspecified() || canonical_ip(bound) == address
            })
        };
        let classify = |address| Peer::new(address, &local_addresses, is_porthole(canonical_ip(address)));
        Ok(addresses.into_iter().map(classify).collect())
    }

    /// Connects, after evaluating the attempt before the DNS lookup and again for each address. With
    /// `may_skip_connect`, the caller will send only plain HTTP through [`Self::adapt_to_route`], so an
    /// outbound proxy needs no CONNECT tunnel.
    pub(crate) async fn connect(
        &self,
        egress: &mut EgressAttempt,
        may_skip_connect: bool,
    ) -> Result<UpstreamStream, Failure> {
        egress.evaluate_at(None)?;
        let permit = egress.sandbox.admit_upstream().map_err(|limit| egress.refuse(Cause::Limit, limit))?;
        let proxy = self.proxy.as_ref().filter(|proxy| proxy.handles(&egress.attempt.host));
        let stream = match proxy {
            Some(proxy) => self.connect_through_proxy(proxy, egress, may_skip_connect).await?,
            None => self.connect_directly(egress, TcpStream::connect).await?,
        };
        proxy::limit_unsent(&stream);
        let route = UpstreamRoute {
            peer: egress.attempt.peer,
            ends_at_proxy: proxy.is_some() && may_skip_connect,
            wants_certificate: false,
        };
        Ok(UpstreamStream::new(Socket::new(stream), route, Arc::clone(&egress.sandbox.bandwidth), permit))
    }

    pub(crate) async fn connect_udp(&self, egress: &mut EgressAttempt) -> Result<UdpSocket, Failure> {
        egress.evaluate()?;
        let connect = |peer: SocketAddr| async move {
            let any: IpAddr =
                if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            let socket = UdpSocket::bind((any, 0)).await?;
            socket.connect(peer).await.map(|()| socket)
        };
        self.connect_directly(egress, connect).await
    }

    /// Sets or clears the absolute URL and `Proxy-Authorization` that an outbound proxy needs. A retried
    /// request may still have those of another route.
    pub(crate) fn adapt_to_route(
        &self,
        request: &mut Request<Body>,
        attempt: &Attempt,
        route: UpstreamRoute,
    ) -> Result<(), Failure> {
        let Some(proxy) = self.proxy.as_ref().filter(|_| request.version() != Version::HTTP_2) else {
            return Ok(());
        };
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        let url = match route.ends_at_proxy {
            true => format!("http://{}{target}", attempt.host.with_port(attempt.port)),
            false => target.to_owned(),
        };
        *request.uri_mut() = url.parse().map_err(|_| Code::BadRequest.because("The URL is too long."))?;
        request.headers_mut().remove(PROXY_AUTHORIZATION);
        let authorization = proxy.authorization.clone().filter(|_| route.ends_at_proxy);
        request.headers_mut().extend(authorization.map(|value| (PROXY_AUTHORIZATION, value)));
        Ok(())
    }

    /// Starts an HTTP client connection. With `name`, it uses TLS and always verifies the server, and falls
    /// back to HTTP/1.1 if the server lacks HTTP/2.
    pub(crate) async fn handshake(
        &self,
        egress: &mut EgressAttempt,
        stream: UpstreamStream,
        name: Option<&HostName>,
        preferred: Protocol,
        certificate: Option<&StoredSecret>,
    ) -> Result<UpstreamConnection<UpstreamRoute>, Failure> {
        let (reset_handle, route) = (stream.socket.reset_handle(), stream.route);
        let start = async {
            let Some(name) = name else {
                return Ok(UpstreamConnection::handshake(stream, reset_handle, preferred, route).await?);
            };
            let offer = if preferred == Protocol::Http2 { Offer::Http2 } else { Offer::Http1 };
            let tls = self.tls.connect(stream, name, offer, certificate).await?;
            let route = tls.get_ref().0.route;
            let protocol = Protocol::negotiated(tls.get_ref().1.alpn_protocol());
            anyhow::Ok(UpstreamConnection::handshake(tls, reset_handle, protocol, route).await?)
        };
        start.await.map_err(|error| {
            let advice = egress.rules.evaluator.how_to_splice(&egress.attempt).filter(|_| name.is_some());
            let advice = advice.map(|how| format!("; to leave TLS to the guest, {how}")).unwrap_or_default();
            egress.fail(Code::UpstreamFailed, format!("{error:#}{advice}"))
        })
    }

    async fn connect_directly<T, F: Future<Output = io::Result<T>>>(
        &self,
        egress: &mut EgressAttempt,
        connect: impl Fn(SocketAddr) -> F,
    ) -> Result<T, Failure> {
        let (mut allowed, mut failure) =
            (Vec::new(), Code::UpstreamFailed.because("The host has no address."));
        for peer in self.peers_of(egress).await? {
            match egress.evaluate_at(Some(peer)) {
                Ok(()) => allowed.push(peer),
                Err(denial) => failure = denial,
            }
        }
        for peer in allowed.into_iter().take(MAX_ADDRESSES_TRIED) {
            egress.evaluate_at(Some(peer))?;
            let connected =
                timeout(CONNECT_TIMEOUT, connect((peer.address, egress.attempt.port.get()).into())).await;
            match connected.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(connection) => return Ok(connection),
                Err(error) => failure = egress.fail(Code::UpstreamFailed, error.kind().to_string()),
            }
        }
        Err(failure)
    }

    async fn connect_through_proxy(
        &self,
        proxy: &Proxy,
        egress: &mut EgressAttempt,
        skips_connect: bool,
    ) -> Result<TcpStream, Failure> {
        if !proxy.resolves(&egress.attempt.host) {
            // The proxy resolves the name again and may pick any address, so every address must be allowed.
            for peer in self.peers_of(egress).await? {
                egress.evaluate_at(Some(peer))?;
            }
        }
        let tunnel = (!skips_connect).then(|| egress.attempt.host.with_port(egress.attempt.port));
        let connect = async {
            let settings::ProxyUrl { host, port } = &proxy.url;
            let addresses = self.resolve(host).await.context("the proxy's name does not resolve")?;
            let addresses = Vec::from_iter(addresses.into_iter().map(|ip| SocketAddr::new(ip, port.get())));
            let connected = timeout(2 * CONNECT_TIMEOUT, proxy.connect(&addresses, tunnel)).await;
            connected.context("the proxy did not respond")?
        };
        connect.await.map_err(|error| egress.fail(Code::UpstreamFailed, error.to_string()))
    }

    async fn peers_of(&self, egress: &mut EgressAttempt) -> Result<Vec<Peer>, Failure> {
        let peers = self.peers(&egress.attempt.host, egress.attempt.port).await;
        peers.map_err(|error| egress.fail(Code::UpstreamFailed, error.to_string()))
    }
}

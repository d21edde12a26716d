//! The gateway's outward side: it resolves names, checks their addresses, and connects.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::{Resolver, TokioResolver};
use porthole_config::{HostName, address, settings};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::sandbox::{Flow, Permit, Purpose, Sandbox};
use crate::failure::{Code, Failure};
use crate::forward::Socket;
use porthole_wire::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ADDRESSES_TRIED: usize = 4;

pub(super) struct Internet {
    resolver: TokioResolver,
    tls: TlsConnector,
}

impl Internet {
    pub(super) fn new(settings: &settings::Gateway) -> Result<Self> {
        let mut tls = tls::client_config(tls::roots_with(&settings.extra_roots)?);
        tls.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Self { resolver: resolver(settings)?, tls: Arc::new(tls).into() })
    }

    /// The caller has checked that the policy allows the name: a query can carry data out.
    pub(super) async fn resolve(&self, host: &HostName) -> Result<Vec<IpAddr>, NetError> {
        // The final dot keeps the system's search domains out of it.
        Ok(self.resolver.lookup_ip(format!("{host}.")).await?.iter().collect())
    }

    pub(super) async fn connect(
        &self,
        sandbox: &Sandbox,
        permit: &Permit,
        purpose: Purpose,
    ) -> Result<Socket, Failure> {
        let (destination, place) = (permit.destination(), sandbox.reserve()?);
        let failed = |reason| Code::UpstreamFailed.because(format!("Cannot reach {destination}: {reason}."));
        let resolved =
            self.resolve(&destination.host).await.map_err(|_| failed("its name does not resolve".into()))?;
        let own = own_addresses().map_err(|error| failed(error.to_string()))?;
        let is_public =
            |candidate| address::is_public(candidate) && !own.contains(&address::unwrapped(candidate));

        let mut last_error = None;
        for address in resolved
            .into_iter()
            .filter(|found| permit.covers_private() || is_public(*found))
            .take(MAX_ADDRESSES_TRIED)
        {
            match timeout(CONNECT_TIMEOUT, TcpStream::connect((address, destination.port.get()))).await {
                Ok(Ok(stream)) => {
                    let flow =
                        Flow { destination: destination.clone(), purpose, is_public: is_public(address) };
                    return sandbox.admit(stream, flow, place);
                }
                Ok(Err(error)) => last_error = Some(error.kind().to_string()),
                Err(_) => last_error = Some("timed out".into()),
            }
        }
        Err(last_error.map(failed).unwrap_or_else(|| {
            let reason =
                "it resolves to an address that is not public, and its rule does not say `private = true`";
            sandbox.rules().deny(destination, reason)
        }))
    }

    /// Always verifies the server.
    pub(super) async fn secure(&self, socket: Socket, host: &HostName) -> Result<TlsStream<Socket>, Failure> {
        let handshake = async {
            let name = ServerName::try_from(host.to_string())?;
            anyhow::Ok(timeout(CONNECT_TIMEOUT, self.tls.connect(name, socket)).await??)
        };
        handshake
            .await
            .map_err(|error| Code::UpstreamFailed.because(format!("TLS to {host} failed: {error}.")))
    }
}

/// Services on this machine are private even where its address is not.
fn own_addresses() -> std::io::Result<Vec<IpAddr>> {
    Ok(if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect())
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

//! Mutual TLS between machines.
//!
//! A role's certificate is for the name `<machine id>.<role>.porthole.internal`, and only the cluster's own root is
//! trusted.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use porthole_config::Name;
use porthole_runtime::authority::Authority;
use porthole_runtime::tls::PROVIDER;
use porthole_runtime::{authority, log_incompatible};
use porthole_wire::cluster::RoleIdentity;
use porthole_wire::{Incompatible, Role, Version};
use rustix::net::sockopt;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{Acceptor, WebPkiClientVerifier};
use rustls::{AlertDescription, ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::{LazyConfigAcceptor, TlsConnector, client, server};
use x509_parser::extensions::GeneralName;

const DOMAIN: &str = "porthole.internal";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Dead peers are detected by TCP keepalive. The peer's kernel answers the probes, so a busy process is not mistaken
/// for a dead one.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
const USER_TIMEOUT_MILLIS: u32 = 4000;

type BoxError = Box<dyn std::error::Error + Send + Sync>;
/// An outgoing connection to another machine, and the protocol version that it has negotiated.
pub(crate) type Connected = (client::TlsStream<TcpStream>, Version);

/// The application protocol of a connection between machines, negotiated by ALPN.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    /// A new machine joins the cluster. This is the only protocol that needs no client certificate.
    Join,
    /// A role's watch stream from control.
    Watch,
    /// An API client's connection, which a standby control forwards to the leader.
    Api,
    /// Calls and connections to a host.
    Tunnel,
    /// Since version 2. A gateway's log batches to a standby control, which answers each with whether it is stored.
    Log,
}

impl Protocol {
    const ALL: [Self; 5] = [Self::Join, Self::Watch, Self::Api, Self::Tunnel, Self::Log];

    /// Parses the negotiated ALPN name.
    pub(super) fn negotiated(alpn: Option<&[u8]>) -> io::Result<(Self, Version)> {
        let is_negotiated =
            |(protocol, version): &(Self, Version)| Some(&protocol.alpn(*version)[..]) == alpn;
        let versions = |protocol| Version::NEWEST.and_older().map(move |version| (protocol, version));
        Ok(Self::ALL.into_iter().flat_map(versions).find(is_negotiated).ok_or(io::ErrorKind::InvalidData)?)
    }

    /// This protocol's ALPN names in order of preference, newest version first.
    fn offers(self) -> impl Iterator<Item = Vec<u8>> {
        Version::NEWEST.and_older().map(move |version| self.alpn(version))
    }

    fn alpn(self, version: Version) -> Vec<u8> {
        let name = match self {
            Self::Join => "porthole-join",
            Self::Watch => "porthole-watch",
            Self::Api => "porthole-api",
            Self::Log => "porthole-log",
            Self::Tunnel if version == Version::V1 => "h2",
            Self::Tunnel => "porthole-tunnel",
        };
        if version == Version::V1 { name.into() } else { format!("{name}/{version}").into() }
    }
}

pub fn issue_identity(
    authority: &Authority,
    machine: &Name,
    role: Role,
    lifetime: Duration,
) -> Result<RoleIdentity, authority::Error> {
    // The second name has no machine id, because a joining machine must verify control before it knows any ids.
    let names = [dns_name(Some(machine), role), dns_name(None, role)];
    let (certificate, key) = authority.issue_for_mutual_tls(names.into(), lifetime)?;
    Ok(RoleIdentity { machine: machine.clone(), root: authority.certificate.clone(), certificate, key })
}

pub(crate) fn has_expired(identity: &RoleIdentity) -> bool {
    let Ok(der) = CertificateDer::from_pem_slice(identity.certificate.as_bytes()) else { return false };
    x509_parser::parse_x509_certificate(&der).is_ok_and(|(_, parsed)| !parsed.validity().is_valid())
}

/// A standby serves only [`Protocol::Log`], and nothing else serves that. A client of the other kind is closed without an
/// alert, which it would take for a mismatch of versions.
pub(super) async fn accept(
    identity: &RoleIdentity,
    stream: TcpStream,
    is_standby: bool,
) -> io::Result<server::TlsStream<TcpStream>> {
    let configure = || -> Result<_, BoxError> {
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots(&identity.root)?, Arc::clone(&PROVIDER));
        let (chain, key) = chain_and_key(identity)?;
        let mut config = ServerConfig::builder_with_provider(Arc::clone(&PROVIDER))
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(verifier.allow_unauthenticated().build()?)
            .with_single_cert(chain, key)?;
        config.alpn_protocols = Protocol::ALL.into_iter().flat_map(Protocol::offers).collect();
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    };
    enable_keepalive(&stream)?;
    let handshake = async {
        let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let is_log = |offer| matches!(Protocol::negotiated(Some(offer)), Ok((Protocol::Log, _)));
        if start.client_hello().alpn().into_iter().flatten().any(is_log) != is_standby {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        start.into_stream(configure().map_err(io::Error::other)?).await
    };
    timeout(HANDSHAKE_TIMEOUT, handshake).await?
}

fn chain_and_key(
    identity: &RoleIdentity,
) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), BoxError> {
    let certificate = CertificateDer::from_pem_slice(identity.certificate.as_bytes())?;
    Ok((vec![certificate], PrivateKeyDer::from_pem_slice(identity.key.expose().as_bytes())?))
}

/// Connects to `address`, and verifies that the server's certificate is for `name`, which comes from [`dns_name`].
pub(super) async fn connect(
    root: &str,
    identity: Option<&RoleIdentity>,
    (address, name): (SocketAddr, String),
    protocol: Protocol,
) -> io::Result<Connected> {
    let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    enable_keepalive(&stream)?;
    let configure = || -> Result<_, BoxError> {
        let builder = ClientConfig::builder_with_provider(Arc::clone(&PROVIDER))
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots(root)?);
        let mut config = match identity.map(chain_and_key).transpose()? {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key)?,
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = protocol.offers().collect();
        Ok((TlsConnector::from(Arc::new(config)), ServerName::try_from(name)?))
    };
    let (connector, name) = configure().map_err(io::Error::other)?;
    let stream = timeout(HANDSHAKE_TIMEOUT, connector.connect(name, stream)).await?;
    let stream = stream.map_err(|error| explain_alpn_failure(error, address))?;
    let (_, version) = Protocol::negotiated(stream.get_ref().1.alpn_protocol())?;
    Ok((stream, version))
}

/// Turns a failed ALPN negotiation into an error about protocol versions, and logs that error.
fn explain_alpn_failure(error: io::Error, server: SocketAddr) -> io::Error {
    let no_common_version = rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol);
    if error.get_ref().and_then(|cause| cause.downcast_ref()) != Some(&no_common_version) {
        return error;
    }
    let incompatible = Incompatible { peer: format!("the machine at {server}") };
    log_incompatible(&incompatible);
    io::Error::other(incompatible)
}

/// The DNS name in a role's certificate. Without a machine id, the name matches that role on any machine.
pub(super) fn dns_name(machine: Option<&Name>, role: Role) -> String {
    machine.map_or_else(|| format!("{role}.{DOMAIN}"), |machine| format!("{machine}.{role}.{DOMAIN}"))
}

/// Extracts the machine id and the role from a certificate that has already been verified.
pub(super) fn identity_of(certificate: &CertificateDer<'_>) -> Option<(Name, Role)> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let names = &certificate.subject_alternative_name().ok()??.value.general_names;
    let GeneralName::DNSName(name) = names.first()? else { return None };
    let machine = name.split('.').next()?.parse().ok()?;
    let role = Role::ALL.into_iter().find(|role| dns_name(Some(&machine), *role) == *name)?;
    Some((machine, role))
}

fn roots(root: &str) -> Result<Arc<RootCertStore>, BoxError> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(root.as_bytes())?)?;
    Ok(roots.into())
}

fn enable_keepalive(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(stream, KEEPALIVE_INTERVAL)?;
    Ok(sockopt::set_tcp_user_timeout(stream, USER_TIMEOUT_MILLIS)?)
}

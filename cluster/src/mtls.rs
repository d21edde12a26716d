//! A role's certificate, and the TLS that it speaks with it.
//!
//! A certificate names `<machine's id>.<role>.porthole.internal`, and only the cluster's own root is trusted.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use porthole_config::Name;
use porthole_runtime::authority;
use porthole_runtime::authority::Authority;
use porthole_runtime::tls::PROVIDER;
use porthole_wire::cluster::RoleIdentity;
use porthole_wire::{Incompatible, Role, Version};
use rustix::net::sockopt;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{AlertDescription, ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};
use x509_parser::extensions::GeneralName;

const DOMAIN: &str = "porthole.internal";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The kernels do this probing, so a machine that is merely busy is not taken for gone.
const PROBE_PAUSE: Duration = Duration::from_secs(1);
const GONE_AFTER_MILLIS: u32 = 4000;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// What a connection between two machines is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    /// The only one that takes no certificate.
    Join,
    Watch,
    /// A client's connection to the API, which a deputy passes on.
    Api,
    Tunnel,
}

impl Protocol {
    const ALL: [Self; 4] = [Self::Join, Self::Watch, Self::Api, Self::Tunnel];

    /// What the two ends of a connection have agreed on.
    pub(super) fn negotiated(alpn: Option<&[u8]>) -> io::Result<(Self, Version)> {
        let is_it = |(protocol, version): &(Self, Version)| Some(&protocol.alpn(*version)[..]) == alpn;
        let versions = |protocol| Version::NEWEST.and_older().map(move |version| (protocol, version));
        Ok(Self::ALL.into_iter().flat_map(versions).find(is_it).ok_or(io::ErrorKind::InvalidData)?)
    }

    /// The newest comes first, and so is preferred.
    fn offers(self) -> impl Iterator<Item = Vec<u8>> {
        Version::NEWEST.and_older().map(move |version| self.alpn(version))
    }

    fn alpn(self, version: Version) -> Vec<u8> {
        let name = match self {
            Self::Join => "porthole-join",
            Self::Watch => "porthole-watch",
            Self::Api => "porthole-api",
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
    // Whoever joins knows no machine's id yet.
    let names = [name_of(Some(machine), role), name_of(None, role)];
    let (certificate, key) = authority.issue_to_member(names.into(), lifetime)?;
    Ok(RoleIdentity { machine: machine.clone(), root: authority.certificate.clone(), certificate, key })
}

pub(crate) fn has_expired(identity: &RoleIdentity) -> bool {
    let Ok(der) = CertificateDer::from_pem_slice(identity.certificate.as_bytes()) else { return false };
    x509_parser::parse_x509_certificate(&der).is_ok_and(|(_, parsed)| !parsed.validity().is_valid())
}

pub(super) async fn accept(
    identity: &RoleIdentity,
    stream: TcpStream,
) -> io::Result<server::TlsStream<TcpStream>> {
    let configure = || -> Result<_, Cause> {
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots(&identity.root)?, Arc::clone(&PROVIDER));
        let (chain, key) = chain_and_key(identity)?;
        let mut config = ServerConfig::builder_with_provider(Arc::clone(&PROVIDER))
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(verifier.allow_unauthenticated().build()?)
            .with_single_cert(chain, key)?;
        config.alpn_protocols = Protocol::ALL.into_iter().flat_map(Protocol::offers).collect();
        config.send_tls13_tickets = 0;
        Ok(TlsAcceptor::from(Arc::new(config)))
    };
    watch_over(&stream)?;
    timeout(HANDSHAKE_TIMEOUT, configure().map_err(io::Error::other)?.accept(stream)).await?
}

fn chain_and_key(
    identity: &RoleIdentity,
) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), Cause> {
    let certificate = CertificateDer::from_pem_slice(identity.certificate.as_bytes())?;
    Ok((vec![certificate], PrivateKeyDer::from_pem_slice(identity.key.expose().as_bytes())?))
}

/// `name` is what [`name_of`] gives.
pub(super) async fn connect(
    root: &str,
    identity: Option<&RoleIdentity>,
    (address, name): (SocketAddr, String),
    protocol: Protocol,
) -> io::Result<(client::TlsStream<TcpStream>, Version)> {
    let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    watch_over(&stream)?;
    let configure = || -> Result<_, Cause> {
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
    let stream = stream.map_err(|error| explain(error, address))?;
    let (_, version) = Protocol::negotiated(stream.get_ref().1.alpn_protocol())?;
    Ok((stream, version))
}

fn explain(error: io::Error, server: SocketAddr) -> io::Error {
    let no_common_version = rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol);
    if error.get_ref().and_then(|cause| cause.downcast_ref()) != Some(&no_common_version) {
        return error;
    }
    let incompatible = Incompatible { peer: format!("the machine at {server}") };
    incompatible.log();
    io::Error::other(incompatible)
}

/// Without a machine's id, it stands for that role on any.
pub(super) fn name_of(machine: Option<&Name>, role: Role) -> String {
    machine.map_or_else(|| format!("{role}.{DOMAIN}"), |machine| format!("{machine}.{role}.{DOMAIN}"))
}

/// The machine's id and the role that a verified certificate names.
pub(super) fn holder_of(certificate: &CertificateDer<'_>) -> Option<(Name, Role)> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let GeneralName::DNSName(name) =
        certificate.subject_alternative_name().ok()??.value.general_names.first()?
    else {
        return None;
    };
    let machine = name.split('.').next()?.parse().ok()?;
    let role = Role::ALL.into_iter().find(|role| name_of(Some(&machine), *role) == *name)?;
    Some((machine, role))
}

fn roots(root: &str) -> Result<Arc<RootCertStore>, Cause> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(root.as_bytes())?)?;
    Ok(roots.into())
}

fn watch_over(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, PROBE_PAUSE)?;
    sockopt::set_tcp_keepintvl(stream, PROBE_PAUSE)?;
    Ok(sockopt::set_tcp_user_timeout(stream, GONE_AFTER_MILLIS)?)
}

//! The API's TLS certificates: the operator's certificate for the names that it covers, and otherwise one from the
//! local authority.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use parking_lot::Mutex;
use porthole_config::settings::Api;
use porthole_runtime::authority::Authority;
use porthole_runtime::{StateDir, tls, write_atomically};
use rustls::pki_types::ServerName;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::local_addresses;

const RENEW_AFTER: Duration = Duration::from_secs(24 * 3600);
const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub(crate) struct ApiCertificates {
    settings: Api,
    state: StateDir,
    operator_certificate: Option<Arc<CertifiedKey>>,
    /// One acceptor for each of this machine's addresses. Empty until the local authority is known.
    acceptors: watch::Sender<HashMap<IpAddr, TlsAcceptor>>,
}

/// Chooses the certificate for connections to one local address.
///
/// Each certificate has only the names that its client can have asked for. A client may trust a root from before the
/// machine got a new name or address, and that root's name constraints would reject a certificate with every name.
#[derive(Debug)]
struct Resolver {
    address: IpAddr,
    operator_certificate: Option<Arc<CertifiedKey>>,
    authority: Authority,
    names: BTreeSet<String>,
    issued: Mutex<HashMap<String, (Arc<CertifiedKey>, SystemTime)>>,
}

/// The names and addresses under which clients can reach this machine's API.
pub(crate) fn own_names(settings: &Api) -> BTreeSet<String> {
    let machine = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
    let listening = local_addresses::reachable(settings.listen.0).ip();
    let addresses = local_addresses::all().into_iter().chain(LOOPBACK).chain([listening]);
    ["localhost".into(), machine]
        .into_iter()
        .filter(|name| ServerName::try_from(name.as_str()).is_ok())
        .chain(settings.names.iter().map(ToString::to_string))
        .chain(addresses.map(|address| address.to_canonical().to_string()))
        .collect()
}

impl ApiCertificates {
    /// Reads the operator's certificate, so call this before dropping privileges.
    pub(crate) fn new(settings: &Api, state: &StateDir) -> io::Result<Self> {
        let operator_certificate =
            settings.certificate.as_ref().map(|files| tls::read_certificate(&files.chain, &files.key));
        Ok(Self {
            settings: settings.clone(),
            state: state.clone(),
            operator_certificate: operator_certificate.transpose()?,
            acceptors: watch::Sender::default(),
        })
    }

    /// Issues certificates from `authority` from now on. Also writes the API's URL and root for the command line.
    pub(crate) fn issue_from(&self, authority: &Authority) -> io::Result<()> {
        let Self { settings, state, operator_certificate, acceptors } = self;
        let names = own_names(settings);
        let authority = authority.for_hosts(&names).map_err(io::Error::other)?;
        // An equivalent file is left alone, so that control can start on a full disk.
        if !fs::read_to_string(state.api_root()).is_ok_and(|saved| authority.is_equivalent_to(&saved)) {
            write_atomically(&state.api_root(), authority.certificate.as_bytes())?;
        }
        let acceptor = |address| {
            let (operator_certificate, authority, names) =
                (operator_certificate.clone(), authority.clone(), names.clone());
            let resolver =
                Resolver { address, operator_certificate, authority, names, issued: Mutex::default() };
            let mut config = tls::server_config(Arc::new(resolver));
            config.alpn_protocols = vec![b"http/1.1".into()];
            (address, TlsAcceptor::from(Arc::new(config)))
        };
        acceptors.send_replace(names.iter().filter_map(|name| name.parse().ok()).map(acceptor).collect());
        let scheme = if settings.has_tls() { "https" } else { "http" };
        let url = format!("{scheme}://{}\n", local_addresses::reachable(settings.listen.0));
        write_atomically(&state.api_url(), url.as_bytes())
    }

    /// Performs the TLS handshake, once the local authority is known.
    pub(crate) async fn accept(&self, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
        let (address, mut acceptors) =
            (stream.local_addr().ok()?.ip().to_canonical(), self.acceptors.subscribe());
        let acceptor = {
            let acceptors = acceptors.wait_for(|acceptors| !acceptors.is_empty()).await.ok()?;
            acceptors.get(&address).or(acceptors.get(&LOOPBACK[0]))?.clone()
        };
        acceptor.accept(stream).await.ok()
    }
}

impl ResolvesServerCert for Resolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let asked = hello.server_name().unwrap_or_default();
        let operator_certificate = self.operator_certificate.clone().filter(|own| tls::covers(own, asked));
        operator_certificate.or_else(|| self.local(self.names.get(asked)))
    }
}

impl Resolver {
    /// A client that sends no SNI has connected to this address, or through a port forward on its own loopback.
    fn local(&self, name: Option<&String>) -> Option<Arc<CertifiedKey>> {
        let addresses = || BTreeSet::from_iter(LOOPBACK.into_iter().chain([self.address]));
        let names = match name {
            Some(name) => vec![name.clone()],
            None => addresses().iter().map(ToString::to_string).collect(),
        };
        let (mut issued, key) = (self.issued.lock(), names.join(" "));
        let is_fresh = |(_, time): &&(_, SystemTime)| time.elapsed().is_ok_and(|age| age < RENEW_AFTER);
        if let Some((certificate, _)) = issued.get(&key).filter(is_fresh) {
            return Some(Arc::clone(certificate));
        }
        let certificate = self.authority.certify(names);
        let certificate = certificate
            .inspect_err(|error| tracing::error!(%error, "cannot issue the API's certificate"))
            .ok()?;
        issued.insert(key, (Arc::clone(&certificate), SystemTime::now()));
        Some(certificate)
    }
}

//! The API's certificates: the operator's for the names that it covers, and else one from the local authority.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};
use std::{fs, io};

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

use crate::addresses;

const RENEW_AFTER: Duration = Duration::from_secs(24 * 3600);
const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub(crate) struct Identity {
    settings: Api,
    state: StateDir,
    operators: Option<Arc<CertifiedKey>>,
    /// One for each of this machine's addresses. There are none until there is an authority.
    acceptors: watch::Sender<HashMap<IpAddr, TlsAcceptor>>,
}

/// Chooses the certificate for connections to one address.
///
/// A certificate names only what its client can have asked for. A root that was saved before the machine got another
/// name or address would refuse one that named them all.
#[derive(Debug)]
struct Resolver {
    address: IpAddr,
    operators: Option<Arc<CertifiedKey>>,
    authority: Authority,
    names: BTreeSet<String>,
    issued: Mutex<HashMap<String, (Arc<CertifiedKey>, SystemTime)>>,
}

/// The names and addresses under which clients can reach this machine's API.
pub(crate) fn own_names(settings: &Api) -> BTreeSet<String> {
    let machine = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
    let addresses =
        addresses::own().into_iter().chain(LOOPBACK).chain([addresses::reachable(settings.listen.0).ip()]);
    ["localhost".into(), machine]
        .into_iter()
        .filter(|name| ServerName::try_from(name.as_str()).is_ok())
        .chain(settings.names.iter().map(ToString::to_string))
        .chain(addresses.map(|address| address.to_canonical().to_string()))
        .collect()
}

impl Identity {
    /// Reads the operator's certificate, while the process is still allowed to.
    pub(crate) fn new(settings: &Api, state: &StateDir) -> io::Result<Self> {
        let operators =
            settings.certificate.as_ref().map(|files| tls::read_certificate(&files.chain, &files.key));
        Ok(Self {
            settings: settings.clone(),
            state: state.clone(),
            operators: operators.transpose()?,
            acceptors: watch::Sender::default(),
        })
    }

    pub(crate) fn has_tls(&self) -> bool {
        self.settings.has_tls()
    }

    /// Also tells the command line where the API is, and whom to trust for it.
    pub(crate) fn issue_from(&self, authority: &Authority) -> io::Result<()> {
        let Self { settings, state, operators, acceptors } = self;
        let names = own_names(settings);
        let authority = authority.for_hosts(&names).map_err(io::Error::other)?;
        // An equivalent file is left alone, so that control can start on a full disk.
        if !fs::read_to_string(state.api_root()).is_ok_and(|saved| authority.is_equivalent_to(&saved)) {
            write_atomically(&state.api_root(), authority.certificate.as_bytes())?;
        }
        let acceptor = |address| {
            let (operators, authority, names) = (operators.clone(), authority.clone(), names.clone());
            let resolver = Resolver { address, operators, authority, names, issued: Mutex::default() };
            let mut config = tls::server_config(Arc::new(resolver));
            config.alpn_protocols = vec![b"http/1.1".into()];
            (address, TlsAcceptor::from(Arc::new(config)))
        };
        acceptors.send_replace(names.iter().filter_map(|name| name.parse().ok()).map(acceptor).collect());
        let scheme = if settings.has_tls() { "https" } else { "http" };
        let url = format!("{scheme}://{}\n", addresses::reachable(settings.listen.0));
        write_atomically(&state.api_url(), url.as_bytes())
    }

    /// Waits until there is an authority.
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
        let operators = self.operators.clone().filter(|own| tls::covers(own, asked));
        operators.or_else(|| self.local(self.names.get(asked)))
    }
}

impl Resolver {
    /// A client that sends no name has asked for this address, or for a port of its own loopback that leads here.
    fn local(&self, name: Option<&String>) -> Option<Arc<CertifiedKey>> {
        let addresses = || BTreeSet::from_iter(LOOPBACK.into_iter().chain([self.address]));
        let names = match name {
            Some(name) => vec![name.clone()],
            None => addresses().iter().map(ToString::to_string).collect(),
        };
        let (mut issued, key) = (self.issued.lock().unwrap_or_else(PoisonError::into_inner), names.join(" "));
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

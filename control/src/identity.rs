//! The API's certificates: the operator's for the names that it covers, and else one from the local authority.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use porthole_config::settings::Api;
use porthole_wire::authority::Authority;
use porthole_wire::tls;
use rustls::pki_types::ServerName;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

const RENEW_AFTER: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug)]
struct Identity {
    operators: Option<Arc<CertifiedKey>>,
    authority: Authority,
    names: Vec<String>,
    issued: Mutex<Option<(Arc<CertifiedKey>, SystemTime)>>,
}

pub(crate) fn acceptor(
    settings: &Api,
    operators: Option<Arc<CertifiedKey>>,
    authority: Authority,
) -> TlsAcceptor {
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let addresses =
        crate::addresses::own().into_iter().chain([crate::addresses::reachable(settings.listen.0).ip()]);
    let names =
        ["localhost".into(), machine].into_iter().filter(|name| ServerName::try_from(name.as_str()).is_ok());
    let names = names
        .chain(settings.names.iter().map(ToString::to_string))
        .chain(addresses.map(|own| own.to_string()));
    let identity = Identity { operators, authority, names: names.collect(), issued: Mutex::default() };
    let mut config = tls::server_config(Arc::new(identity));
    config.alpn_protocols = vec![b"http/1.1".into()];
    TlsAcceptor::from(Arc::new(config))
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let covers = |own: &Arc<CertifiedKey>| hello.server_name().is_some_and(|name| tls::covers(own, name));
        self.operators.clone().filter(covers).or_else(|| self.local())
    }
}

impl Identity {
    fn local(&self) -> Option<Arc<CertifiedKey>> {
        let mut issued = self.issued.lock().unwrap_or_else(PoisonError::into_inner);
        if issued.as_ref().is_none_or(|(_, time)| time.elapsed().is_ok_and(|age| age > RENEW_AFTER)) {
            let certificate = self.authority.certify(self.names.clone());
            *issued = Some((
                certificate
                    .inspect_err(|error| tracing::error!(%error, "cannot issue the API's certificate"))
                    .ok()?,
                SystemTime::now(),
            ));
        }
        issued.as_ref().map(|(certificate, _)| Arc::clone(certificate))
    }
}

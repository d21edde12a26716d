//! TLS to upstreams: verifies the server, and presents a client certificate if an injection has one.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use porthole_config::HostName;
use porthole_runtime::tls::{self, PROVIDER};
use porthole_wire::plugins::StoredSecret;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, Resumption, WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::stream::UpstreamStream;

const HANDSHAKE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);
pub(crate) const WANTS_CERTIFICATE: &str =
    "the server asked for a client certificate, which an injection's `client_certificate` provides";

tokio::task_local! {
    static WAS_ASKED_FOR_CERTIFICATE: Cell<bool>;
}

/// The application protocols to offer by ALPN.
#[derive(Clone, Copy)]
pub(crate) enum Offer {
    Http1,
    Http2,
    Nothing,
}

/// One configuration for each [`Offer`].
pub(crate) struct UpstreamTls([Arc<ClientConfig>; 3]);

impl UpstreamTls {
    pub(super) fn new(extra_roots: &[PathBuf]) -> Result<Self> {
        let roots = tls::roots_with(extra_roots)?;
        let mut config = tls::client_config(roots.clone());
        let listed = extra_roots.iter().flat_map(CertificateDer::pem_file_iter).flatten().flatten();
        // Without any root there is no verifier to wrap, and nothing is listed.
        if let Ok(inner) =
            WebPkiServerVerifier::builder_with_provider(roots.into(), Arc::clone(&PROVIDER)).build()
        {
            config
                .dangerous()
                .set_certificate_verifier(Arc::new(Verifier { inner, listed: listed.collect() }));
        }
        config.client_auth_cert_resolver = Arc::new(NoCertificate);
        Ok(Self([&["http/1.1"][..], &["h2", "http/1.1"], &[]].map(|offered| {
            let mut config = config.clone();
            config.alpn_protocols = offered.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
            Arc::new(config)
        })))
    }

    /// In TLS 1.3 a server refuses a client only after the handshake, so the stream's route notes whether the server
    /// asked for a certificate in vain.
    pub(crate) async fn connect(
        &self,
        stream: UpstreamStream,
        name: &HostName,
        offer: Offer,
        certificate: Option<&StoredSecret>,
    ) -> Result<TlsStream<UpstreamStream>> {
        let mut config = Arc::clone(&self.0[offer as usize]);
        if let Some(secret) = certificate {
            let config = Arc::make_mut(&mut config);
            config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(read_certificate(secret)?));
            // The session cache is shared, and another sandbox that resumed this session would have this identity.
            config.resumption = Resumption::disabled();
        }
        let handshake = TlsConnector::from(config).connect(ServerName::try_from(name.to_string())?, stream);
        let handshake = async {
            (timeout(HANDSHAKE_TIMEOUT, handshake).await, WAS_ASKED_FOR_CERTIFICATE.with(Cell::get))
        };
        let (outcome, was_asked) = WAS_ASKED_FOR_CERTIFICATE.scope(Cell::new(false), handshake).await;
        match outcome.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(mut tls) => {
                tls.get_mut().0.route.wants_certificate = was_asked;
                Ok(tls)
            }
            Err(error) if was_asked => Err(anyhow!("TLS to {name} failed: {error}; {WANTS_CERTIFICATE}")),
            Err(error) => Err(error).with_context(|| format!("TLS to {name} failed")),
        }
    }
}

/// The parsers' errors could quote the secret, so none is passed on.
fn read_certificate(secret: &StoredSecret) -> Result<CertifiedKey> {
    let (pem, name) = (secret.value.as_pem(), &secret.name.name);
    let no_key = || format!("the secret `{name}` has no unencrypted private key in PEM");
    // The headers of a key with a passphrase would fail the search for certificates.
    ensure!(!pem.expose().contains("Proc-Type: 4,ENCRYPTED"), no_key());
    let pem = pem.expose().as_bytes();
    let chain = CertificateDer::pem_slice_iter(pem)
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|chain| !chain.is_empty());
    let chain = chain.with_context(|| format!("the secret `{name}` has no certificate in PEM"))?;
    let key = PrivateKeyDer::from_pem_slice(pem).ok().with_context(no_key)?;
    CertifiedKey::from_der(chain, key, &PROVIDER).map_err(|error| match error {
        Error::InconsistentKeys(_) => {
            anyhow!("the key in the secret `{name}` is not that of its first certificate")
        }
        _ => {
            anyhow!("the secret `{name}` must hold an X.509 v3 certificate, and an RSA, ECDSA or Ed25519 key")
        }
    })
}

#[derive(Debug)]
struct NoCertificate;

impl ResolvesClientCert for NoCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let _ = WAS_ASKED_FOR_CERTIFICATE.try_with(|was_asked| was_asked.set(true));
        None
    }

    fn has_certs(&self) -> bool {
        false
    }
}

/// Also accepts a server whose own certificate is in `extra_roots`. `openssl req -x509` marks such a certificate as a
/// CA's, which webpki refuses for a server.
#[derive(Debug)]
struct Verifier {
    inner: Arc<WebPkiServerVerifier>,
    listed: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let is_current =
            || x509_parser::parse_x509_certificate(own).is_ok_and(|(_, parsed)| parsed.validity().is_valid());
        match self.listed.contains(own) && is_current() {
            true => verify_server_name(&ParsedCertificate::try_from(own)?, name)
                .map(|()| ServerCertVerified::assertion()),
            false => self.inner.verify_server_cert(own, intermediates, name, ocsp, now),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.inner.verify_tls12_signature(message, own, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.inner.verify_tls13_signature(message, own, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.inner.supported_verify_schemes()
    }
}

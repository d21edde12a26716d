//! The rustls configurations that the roles share, and the loading of certificates.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::body::Body;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ParsedCertificate, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));

const SUPPORTED: &str = "the provider supports the default versions";

pub type HttpClient<B> = Client<HttpsConnector<HttpConnector>, B>;

pub fn client_config(roots: RootCertStore) -> ClientConfig {
    let builder =
        ClientConfig::builder_with_provider(Arc::clone(&PROVIDER)).with_safe_default_protocol_versions();
    builder.expect(SUPPORTED).with_root_certificates(roots).with_no_client_auth()
}

/// A server configuration that offers HTTP/2 and HTTP/1 by ALPN.
pub fn server_config(certificates: Arc<dyn ResolvesServerCert>) -> ServerConfig {
    let builder =
        ServerConfig::builder_with_provider(Arc::clone(&PROVIDER)).with_safe_default_protocol_versions();
    let mut config = builder.expect(SUPPORTED).with_no_client_auth().with_cert_resolver(certificates);
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), b"http/1.0".to_vec()];
    config
}

/// Reads a certificate chain and its private key from two PEM files.
pub fn read_certificate(chain: &Path, key: &Path) -> io::Result<Arc<CertifiedKey>> {
    let read = || -> Result<_, Box<dyn std::error::Error>> {
        let certificates = CertificateDer::pem_file_iter(chain)?.collect::<Result<_, _>>()?;
        Ok(Arc::new(CertifiedKey::from_der(certificates, PrivateKeyDer::from_pem_file(key)?, &PROVIDER)?))
    };
    read().map_err(|error| {
        io::Error::other(format!("cannot use {} with the key {}: {error}", chain.display(), key.display()))
    })
}

/// The system's root certificates, plus those in the given PEM files.
pub fn roots_with(files: &[PathBuf]) -> io::Result<RootCertStore> {
    let mut roots = roots_in(files)?;
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Ok(roots)
}

/// The system's root certificates, in PEM.
pub fn system_roots_pem() -> String {
    rustls_native_certs::load_native_certs().certs.iter().map(to_pem).collect()
}

pub fn to_pem(certificate: &CertificateDer<'_>) -> String {
    let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

/// Only the root certificates in the given PEM files.
pub fn roots_in(files: &[PathBuf]) -> io::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for path in files {
        let mut add = || -> Result<(), Box<dyn std::error::Error>> {
            let certificates = CertificateDer::pem_file_iter(path)?.collect::<Result<Vec<_>, _>>()?;
            if certificates.is_empty() {
                return Err("it holds no certificate in PEM".into());
            }
            Ok(certificates.into_iter().try_for_each(|certificate| roots.add(certificate))?)
        };
        let file = path.display();
        add().map_err(|error| io::Error::other(format!("cannot use the roots in {file}: {error}")))?;
    }
    Ok(roots)
}

/// Whether `certificate` is valid for the server name `name`.
pub fn covers(certificate: &CertifiedKey, name: &str) -> bool {
    let verify = || {
        let leaf = ParsedCertificate::try_from(certificate.cert.first()?).ok()?;
        rustls::client::verify_server_name(&leaf, &ServerName::try_from(name).ok()?).ok()
    };
    verify().is_some()
}

/// An HTTP/1.1 client for both `https` and `http` URLs.
pub fn http_client<B: Body<Data: Send> + Send>(tls: ClientConfig) -> HttpClient<B> {
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().build();
    Client::builder(TokioExecutor::new()).build(connector)
}

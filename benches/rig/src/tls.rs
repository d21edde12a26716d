//! TLS settings with one version, cipher and key exchange, so that no proxy gains from its own defaults.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

/// `identity` holds a certificate and its key.
pub(crate) fn acceptor(identity: &Path) -> Result<TlsAcceptor> {
    let server = ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?;
    let server = server
        .with_no_client_auth()
        .with_single_cert(chain(identity)?, PrivateKeyDer::from_pem_file(identity)?)?;
    Ok(Arc::new(server).into())
}

pub(crate) fn client(roots: &Path, protocol: &str) -> Result<Arc<ClientConfig>> {
    let client = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?;
    let mut client = client.with_root_certificates(store(roots)?).with_no_client_auth();
    client.alpn_protocols = vec![protocol.into()];
    client.resumption = Resumption::disabled();
    Ok(Arc::new(client))
}

/// Mutual TLS settings for a client and a server that both present `identity`.
pub(crate) fn mutual(identity: &Path, roots: &Path) -> Result<(ClientConfig, ServerConfig)> {
    let (chain, key, roots) = (chain(identity)?, PrivateKeyDer::from_pem_file(identity)?, store(roots)?);
    let verifier = WebPkiClientVerifier::builder_with_provider(Arc::clone(&roots), provider()).build()?;
    let client = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?;
    let server = ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?;
    Ok((
        client.with_root_certificates(roots).with_client_auth_cert(chain.clone(), key.clone_key())?,
        server.with_client_cert_verifier(verifier).with_single_cert(chain, key)?,
    ))
}

fn chain(identity: &Path) -> Result<Vec<CertificateDer<'static>>> {
    Ok(CertificateDer::pem_file_iter(identity)?.collect::<Result<_, _>>()?)
}

fn store(roots: &Path) -> Result<Arc<RootCertStore>> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(CertificateDer::pem_file_iter(roots)?.flatten());
    Ok(Arc::new(store))
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![aws_lc_rs::kx_group::X25519],
        ..aws_lc_rs::default_provider()
    })
}

//! How Porthole speaks TLS, as a server and as a client.

use std::sync::{Arc, LazyLock};

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::server::ResolvesServerCert;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

pub(crate) static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));

const SUPPORTED: &str = "the provider supports the default versions";

pub fn client_config(roots: RootCertStore) -> ClientConfig {
    let builder =
        ClientConfig::builder_with_provider(Arc::clone(&PROVIDER)).with_safe_default_protocol_versions();
    builder.expect(SUPPORTED).with_root_certificates(roots).with_no_client_auth()
}

/// For a server of HTTP/2 and HTTP/1.
pub(crate) fn server_config(certificates: Arc<dyn ResolvesServerCert>) -> ServerConfig {
    let builder =
        ServerConfig::builder_with_provider(Arc::clone(&PROVIDER)).with_safe_default_protocol_versions();
    let mut config = builder.expect(SUPPORTED).with_no_client_auth().with_cert_resolver(certificates);
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), b"http/1.0".to_vec()];
    config
}

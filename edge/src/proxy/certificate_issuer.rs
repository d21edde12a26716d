//! Issues server certificates from one of Porthole's certificate authorities, and caches them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use porthole_runtime::authority::{Authority, DerivedKey};
use porthole_runtime::tls;
use quick_cache::sync::Cache;
use rustls::ServerConfig;
use rustls::sign::{CertifiedKey, SingleCertAndKey};

const CACHE_CAPACITY: usize = 4096;
const RENEW_AFTER: Duration = Duration::from_secs(24 * 3600);

pub struct CertificateIssuer {
    authority: Authority,
    cache: Cache<String, (Arc<CertifiedKey>, SystemTime)>,
}

impl CertificateIssuer {
    pub fn new(authority: Authority) -> Self {
        Self { authority, cache: Cache::new(CACHE_CAPACITY) }
    }

    pub(crate) fn derive_key(&self, purpose: DerivedKey) -> [u8; 32] {
        self.authority.derive_key(purpose)
    }

    /// `name` may be a wildcard.
    pub(crate) fn certificate(&self, name: &str) -> Result<Arc<CertifiedKey>> {
        // Age is measured by the wall clock, which keeps running while the machine is suspended.
        let is_fresh =
            |(_, issued_at): &(_, SystemTime)| issued_at.elapsed().is_ok_and(|age| age < RENEW_AFTER);
        if let Some((certificate, _)) = self.cache.get(name).filter(is_fresh) {
            return Ok(certificate);
        }
        // An authority with name constraints has a root for each domain.
        let issuer = self.authority.for_domain(name.trim_start_matches("*."))?;
        let certificate = issuer.certify(vec![name.to_owned()])?;
        self.cache.insert(name.to_owned(), (Arc::clone(&certificate), SystemTime::now()));
        Ok(certificate)
    }

    /// A TLS configuration for a single connection to the server `name`, offering HTTP/2 and HTTP/1.1.
    pub fn server_config(&self, name: &str) -> Result<Arc<ServerConfig>> {
        let mut config = tls::server_config(Arc::new(SingleCertAndKey::from(self.certificate(name)?)));
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        Ok(Arc::new(config))
    }
}

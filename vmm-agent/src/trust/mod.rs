//! Builds the CA bundle that guests trust, in each format that their programs read.

mod java;
mod nss;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use porthole_runtime::tls::to_pem;
use porthole_wire::helper::{GatewayRoot, Trust};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

/// Where Linux distributions keep their CA bundle.
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

/// The system's root certificates and the operator's extra ones. A guest verifies servers itself when TLS is
/// spliced, so it needs every root that the gateway trusts.
pub(crate) struct Roots(Vec<CertificateDer<'static>>);

impl Roots {
    pub(crate) fn read(extra: &[PathBuf]) -> Result<Self> {
        let system = SYSTEM_BUNDLES.iter().find_map(|path| fs::read(path).ok()).unwrap_or_default();
        let mut roots = certificates(&system);
        for path in extra {
            let pem = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            roots.extend(certificates(&pem));
        }
        Ok(Self(roots))
    }

    pub(crate) fn client_config(&self) -> rustls::ClientConfig {
        let mut store = rustls::RootCertStore::empty();
        store.add_parsable_certificates(self.0.iter().cloned());
        porthole_runtime::tls::client_config(store)
    }

    /// Adds the gateway's interception root, and encodes the result for guests.
    pub(crate) fn with(&self, interception_root: &str) -> Trust {
        let own = certificates(interception_root.as_bytes());
        let known_hosts =
            interception_root.find("@cert-authority").map_or("", |start| &interception_root[start..]);
        let gateway_root =
            own.first().map(|der| gateway_root(der, known_hosts)).transpose().unwrap_or_else(|error| {
                tracing::error!(%error, "only variables will name the gateway's root in guests");
                None
            });
        let roots = [self.0.clone(), own].concat();
        let java_store = BASE64_STANDARD.encode(java::key_store(&roots));
        Trust { bundle: roots.iter().map(to_pem).collect(), java_store, gateway_root }
    }
}

/// Skips every other kind of PEM section, since the file may hold a private key too.
fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).flatten().collect()
}

fn gateway_root(der: &CertificateDer<'_>, known_hosts: &str) -> Result<GatewayRoot> {
    let (_, root) = x509_parser::parse_x509_certificate(der)?;
    let name = root.subject().iter_common_name().next().context("the root has no common name")?.as_str()?;
    Ok(GatewayRoot {
        pem: to_pem(der),
        known_hosts: known_hosts.into(),
        hashed_name: hashed_name(name)?,
        chromium_policy: serde_json::json!({ "CACertificates": [BASE64_STANDARD.encode(der)] }).to_string(),
        nss_database: BASE64_STANDARD.encode(nss::database(der, &root)?),
    })
}

/// The file name that `openssl rehash` gives a root whose subject is only this common name: a digest of the
/// lower-cased subject's DER.
fn hashed_name(common_name: &str) -> Result<String> {
    const COMMON_NAME: [u8; 5] = [6, 3, 0x55, 4, 3];
    let (utf8_string, sequence, set) = (0x0c, 0x30, 0x31);
    let wrap =
        |tag: u8, content: &[u8]| anyhow::Ok([&[tag, i8::try_from(content.len())? as u8], content].concat());
    let attribute =
        [&COMMON_NAME[..], &wrap(utf8_string, common_name.to_ascii_lowercase().as_bytes())?].concat();
    let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, &wrap(set, &wrap(sequence, &attribute)?)?);
    Ok(format!("{:08x}.0", u32::from_le_bytes(hash.as_ref()[..4].try_into()?)))
}

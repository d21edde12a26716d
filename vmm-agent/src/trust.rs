//! The roots that a guest is given: in PEM, and for Java, which reads only its own format.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use porthole_guest::Trust;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

/// Where distributions keep their roots.
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

/// The system's and the operator's. A guest verifies the servers to which TLS is spliced, and so needs
/// all the roots that the gateway has.
pub(crate) struct Roots(Vec<CertificateDer<'static>>);

impl Roots {
    pub(crate) fn read(extra: &[PathBuf]) -> Result<Self> {
        let system = SYSTEM_BUNDLES.iter().find_map(|path| fs::read(path).ok()).unwrap_or_default();
        let mut roots = certificates(&system);
        for path in extra {
            roots.extend(certificates(
                &fs::read(path).with_context(|| format!("cannot read {}", path.display()))?,
            ));
        }
        Ok(Self(roots))
    }

    pub(crate) fn client_config(&self) -> rustls::ClientConfig {
        let mut store = rustls::RootCertStore::empty();
        store.add_parsable_certificates(self.0.iter().cloned());
        porthole_wire::tls::client_config(store)
    }

    pub(crate) fn with(&self, interception_root: &str) -> Trust {
        let roots = [self.0.clone(), certificates(interception_root.as_bytes())].concat();
        Trust {
            bundle: roots.iter().map(pem).collect(),
            java_store: BASE64_STANDARD.encode(java_key_store(&roots)),
        }
    }
}

/// Passes over all else, since such a file may hold a key as well.
fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).flatten().collect()
}

fn pem(root: &CertificateDer<'_>) -> String {
    let lines: String = root.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

/// JKS, which every Java reads, with the customary password.
fn java_key_store(roots: &[CertificateDer<'_>]) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
    const TRUSTED_CERTIFICATE: [u8; 4] = [0, 0, 0, 2];
    const NO_DATE: [u8; 8] = [0; 8];
    let number = |number: usize| (number as u32).to_be_bytes();
    let text = |text: &str| [&number(text.len())[2..], text.as_bytes()].concat();

    let mut store = [&MAGIC_AND_VERSION[..], &number(roots.len())].concat();
    for (position, root) in roots.iter().enumerate() {
        store.extend(
            [
                &TRUSTED_CERTIFICATE[..],
                &text(&format!("root-{position}")),
                &NO_DATE,
                &text("X.509"),
                &number(root.len()),
                root,
            ]
            .concat(),
        );
    }
    let password: Vec<u8> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    // The format demands these words.
    let checksum = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password[..], b"Mighty Aphrodite", &store].concat());
    [&store, checksum.as_ref()].concat()
}

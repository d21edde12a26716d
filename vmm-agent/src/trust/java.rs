//! Writes a Java trust store.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls::pki_types::CertificateDer;

/// Uses the JKS format, which every Java version reads, with the customary password.
pub(super) fn key_store(roots: &[CertificateDer<'_>]) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
    const TRUSTED_CERTIFICATE: [u8; 4] = [0, 0, 0, 2];
    const NO_DATE: [u8; 8] = [0; 8];
    let number = |number: usize| (number as u32).to_be_bytes();
    let text = |text: &str| [&number(text.len())[2..], text.as_bytes()].concat();

    let mut store = [&MAGIC_AND_VERSION[..], &number(roots.len())].concat();
    for (position, root) in roots.iter().enumerate() {
        let (alias, kind) = (text(&format!("root-{position}")), text("X.509"));
        store.extend([&TRUSTED_CERTIFICATE[..], &alias, &NO_DATE, &kind, &number(root.len()), root].concat());
    }
    let password: Vec<u8> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    // The JKS format requires this phrase in the checksum.
    let checksum = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password[..], b"Mighty Aphrodite", &store].concat());
    [&store, checksum.as_ref()].concat()
}

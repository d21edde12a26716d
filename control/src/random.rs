//! Random keys and ids.

use porthole_config::SandboxId;

pub(crate) fn bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has randomness");
    bytes
}

/// `N` random characters that are valid in a host name. Each character has five bits of entropy.
pub(crate) fn text<const N: usize>() -> String {
    base32(&bytes::<N>())
}

pub(crate) fn id() -> SandboxId {
    text::<{ SandboxId::LENGTH }>().parse().expect("this is what an id is")
}

/// Encodes five bits of each byte as one character. The result cannot be decoded.
pub(crate) fn base32(bytes: &[u8]) -> String {
    const ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";
    bytes.iter().map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect()
}

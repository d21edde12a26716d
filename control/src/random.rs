//! Randomness for keys and ids.

use porthole_config::SandboxId;

pub(crate) fn bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has randomness");
    bytes
}

/// `N` characters that are safe in a host name, of five bits each.
pub(crate) fn text<const N: usize>() -> String {
    spell(&bytes::<N>())
}

pub(crate) fn id() -> SandboxId {
    text::<{ SandboxId::LENGTH }>().parse().expect("this is what an id is")
}

pub(crate) fn spell(bytes: &[u8]) -> String {
    const ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";
    bytes.iter().map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect()
}

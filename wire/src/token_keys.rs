//! What control sends the edge so that it can verify preview tokens.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// An Ed25519 key that verifies preview tokens.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PublicKey {
    /// The `kid` in the header of the tokens that this key verifies.
    pub id: String,
    /// The key's bytes in unpadded base64url, as in a JWK.
    pub x: String,
}

/// Which of a sandbox's preview tokens have been revoked.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocations {
    /// How many times all of the sandbox's tokens have been revoked at once.
    pub generation: u64,
    /// When all tokens were last revoked, in seconds since the Unix epoch.
    pub last: Option<u64>,
    /// The tokens that have been revoked individually since all tokens last were.
    pub ids: BTreeSet<String>,
}

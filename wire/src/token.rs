//! What the edge needs to verify preview tokens.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PublicKey {
    pub id: String,
    /// The point, in unpadded base64url.
    pub x: String,
}

/// Which of a sandbox's tokens have been ended early.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocations {
    /// How often all of them were.
    pub generation: u64,
    /// When they last were, in seconds since the Unix epoch.
    pub last: Option<u64>,
    /// Single tokens, since then.
    pub ids: BTreeSet<String>,
}

//! A certificate authority, as control sends it to the roles that issue certificates.

use porthole_config::Secret;
use serde::{Deserialize, Serialize};

/// A certificate authority's root certificate and private key, in PEM.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AuthorityPem {
    pub certificate: String,
    #[serde(serialize_with = "Secret::serialize_exposed")]
    pub key: Secret,
}

//! OCI images.

use jiff::Timestamp;
use porthole_config::{Digest, Name, Secret};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewImage {
    /// An image of this name is replaced. Its sandboxes keep the old image.
    pub name: Name,
    /// A registry's reference, such as `python:3.12`. The operator can also name a path on the host: `oci:FOLDER[:TAG]`,
    /// `oci-archive:FILE[:TAG]` or `docker-archive:FILE[:TAG]`.
    pub source: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credentials: Option<RegistryCredentials>,
    /// The host that gets the image first, and on whose disk a path is. The default is control's own machine, or else
    /// any host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<Name>,
}

/// Used for one pull, and not stored.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RegistryCredentials {
    pub username: String,
    #[serde(serialize_with = "Secret::serialize_exposed")]
    #[schema(value_type = String)]
    pub password: Secret,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Image {
    /// An image that was pulled for a sandbox has its source as its name.
    pub name: String,
    pub source: String,
    /// Of the manifest for this platform.
    pub digest: Digest,
    /// The bytes of its layers, as they are downloaded.
    pub size: u64,
    pub created_at: Timestamp,
    /// When the image was added, or a sandbox was last created from it.
    pub used_at: Timestamp,
}

/// An image that a host is getting.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ImagePull {
    pub source: String,
    pub host: Name,
    /// Once this reaches `total_bytes`, the host is unpacking the image.
    pub received_bytes: u64,
    pub total_bytes: u64,
}

//! Since version 2. The protocol with which control manages a host's image cache, on the connection that
//! `ToHost::Images` returns.
//!
//! Each request and each answer is a line of JSON. An answer is a `Result<ImageAnswer, Refusal>`. The images that a
//! connection has named are not collected while the connection is open.

use porthole_config::{Digest, Name, Size};
use serde::{Deserialize, Serialize};

use crate::migration::{ArchiveKey, MigrationId};

/// Above a manifest or a configuration of the greatest size, as a JSON string.
pub const MAX_LINE_BYTES: u64 = 64 << 20;

/// An image in a host's cache. Tenants share nothing, since knowing a digest must not give access to its contents.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ImageId {
    pub tenant: Name,
    /// Of the manifest.
    pub digest: Digest,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub digest: Digest,
    pub size: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ImageRequest {
    /// Asks for [`ImageAnswer::Missing`]. If no blob is missing, the host first unpacks the image.
    Prepare { tenant: Name, manifest: String, purpose: Purpose, max_size: Size },
    /// Stores a blob, whose bytes follow the request.
    Put { tenant: Name, blob: Blob },
    /// The blob's bytes follow the answer.
    Get { tenant: Name, blob: Blob },
    /// Copies an image's blobs from the host's own disk, and asks for [`ImageAnswer::Loaded`].
    Load { tenant: Name, source: String, max_size: Size },
    /// Deletes the other images, unless a sandbox uses them or a connection has named them since this one was opened.
    Retain(Vec<ImageId>),
    /// Copies an image's blobs to the archive, or answers [`ImageAnswer::Missing`].
    Upload(ArchivedImage),
    /// Copies an image's blobs from the archive, unless none is missing.
    Fetch(ArchivedImage),
}

/// An object in the archive that holds an image's blobs, in the order of its manifest.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ArchivedImage {
    pub id: MigrationId,
    pub key: ArchiveKey,
    pub tenant: Name,
    pub manifest: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    Process,
    Vm,
    /// Whichever drivers the host has.
    Any,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ImageAnswer {
    Done,
    /// Empty once the image is ready.
    Missing(Vec<Blob>),
    Loaded {
        manifest: String,
        configuration: String,
    },
}

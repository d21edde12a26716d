//! Reads and rewrites the headers of a preview's requests and responses.

pub(super) mod cookies;
pub(super) mod request;
pub(super) mod response;

mod fetch_metadata;
mod text;

pub(super) use self::fetch_metadata::{FetchMetadata, SEC_FETCH_MODE};
pub(super) use self::text::header_value;

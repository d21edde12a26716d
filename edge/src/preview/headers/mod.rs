//! Reads and rewrites the headers of a preview's requests and responses.

pub(super) mod cookies;
pub(super) mod request;
pub(super) mod response;

mod fetch_metadata;
mod text;

pub(super) use self::fetch_metadata::{FetchMetadata, SEC_FETCH_MODE, SEC_FETCH_SITE};
pub(super) use self::text::{header_value, split_url, take_parameter};

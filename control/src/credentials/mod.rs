//! The installation's own credentials: the first API key, the local roots, and the keys that standbys hold.

pub(crate) mod first_api_key;
pub(crate) mod provisioning;
pub(crate) mod roots;

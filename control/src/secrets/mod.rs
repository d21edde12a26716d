//! Secrets whose values change without an API call: from an external source, or by a plugin's rotation.

pub(crate) mod locks;
pub(crate) mod sources;

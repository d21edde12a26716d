//! What an API key may do, and the end of its open calls when the key is revoked.

pub(crate) mod call_rates;
pub(crate) mod revocation;
pub(crate) mod rights;

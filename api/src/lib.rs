//! The types of Porthole's HTTP API, and a client for it.

pub mod backup_keys;
pub mod client;
pub mod json_stream;
pub mod model;

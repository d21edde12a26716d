//! The types of Porthole's HTTP API, and a client for it.

pub mod client;
pub mod json_stream;
pub mod model;

//! Gets images onto hosts, and has hosts collect the images that are no longer wanted.
//!
//! Control downloads and the host unpacks, so that no root process talks to a registry, and no host sees credentials.

pub(crate) mod archive;
pub(crate) mod collector;
pub(crate) mod progress;
pub(crate) mod pull;

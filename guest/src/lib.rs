//! The parts of the helper that also run outside a guest.

pub mod accounts;
pub mod tar_reader;
pub mod tree;

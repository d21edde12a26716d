//! Operations that the helper inside a guest carries out. Each wakes the sandbox, and keeps it awake until it is done.

pub(crate) mod files;
pub(crate) mod job;
pub(crate) mod programs;

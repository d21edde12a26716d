//! Operations on sandboxes and their snapshots.

pub(crate) mod create;
pub(crate) mod describe;
pub(crate) mod lifecycle;
pub(crate) mod settings;
pub(crate) mod snapshots;

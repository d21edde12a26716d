//! The handlers of the API. Each parses its request, calls one operation, and builds the response.
//! The doc comments here become the descriptions in `openapi.json`.

pub(super) mod access;
pub(super) mod approvals;
pub(super) mod backups;
pub(super) mod files;
pub(super) mod hosts;
pub(super) mod images;
pub(super) mod lifecycle;
pub(super) mod log;
pub(super) mod plugins;
pub(super) mod policies;
pub(super) mod previews;
pub(super) mod programs;
pub(super) mod sandboxes;
pub(super) mod secrets;
pub(super) mod ssh;
pub(super) mod system;

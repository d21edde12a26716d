//! E2B's guest API: processes and files. Control serves it, and the guest's helper does the work.

pub(super) mod auth;
pub(super) mod filesystem;
mod form;
pub(super) mod processes;
pub(super) mod transfers;
pub(super) mod watching;

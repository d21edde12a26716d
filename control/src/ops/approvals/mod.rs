//! Lists, shows and decides the requests that wait for a person's approval.

pub(crate) mod decisions;
pub(crate) mod grants;
pub(crate) mod reports;
pub(crate) mod views;

mod audit;
mod webhook;

//! The queries, as methods of a transaction. Each file has one table, or a few related tables.

pub(crate) mod api_keys;
pub(crate) mod audit;
pub(crate) mod authorities;
pub(crate) mod e2b;
pub(crate) mod images;
pub(crate) mod machines;
pub(crate) mod plugins;
pub(crate) mod policies;
pub(crate) mod positions;
pub(crate) mod search;
pub(crate) mod secrets;
pub(crate) mod snapshots;
pub(crate) mod ssh_keys;
pub(crate) mod statuses;
pub(crate) mod tokens;

mod archived_images;
mod certificates;
mod cold_sandboxes;
mod events;
mod locations;
mod quotas;
mod retention;
mod sandboxes;
mod tenants;
mod token_budgets;

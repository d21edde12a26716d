//! The operations behind the API and the roles' reports that need a decision.

pub(crate) mod api_keys;
pub(crate) mod approvals;
pub(crate) mod backups;
pub(crate) mod cold_sandboxes;
pub(crate) mod dashboard_sessions;
pub(crate) mod deletion;
pub(crate) mod domain_proofs;
pub(crate) mod egress_log;
pub(crate) mod events;
pub(crate) mod guest;
pub(crate) mod images;
pub(crate) mod machines;
pub(crate) mod migration;
pub(crate) mod monitoring;
pub(crate) mod plugins;
pub(crate) mod policies;
pub(crate) mod policy_analysis;
pub(crate) mod previews;
pub(crate) mod quarantine;
pub(crate) mod rule_suggestions;
pub(crate) mod sandboxes;
pub(crate) mod secrets;
pub(crate) mod signing;
pub(crate) mod snapshot_archive;
pub(crate) mod ssh;
pub(crate) mod tenants;
pub(crate) mod token_budgets;

pub(crate) mod labels;

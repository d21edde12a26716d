//! The leader's work for a cluster's membership: registering itself, admitting machines, and issuing identities.

pub(crate) mod admission;
pub(crate) mod identities;
pub(crate) mod registration;

//! The path of every transaction: queue it, commit it, and publish its changes to the roles.

mod departures;
mod erased_result;
mod lanes;
mod publisher;
mod queue;

#[cfg(test)]
mod tests;

pub(crate) use self::lanes::{LaneKey, pace};
pub(crate) use self::publisher::{Publisher, members_of};
pub(crate) use self::queue::WriteQueue;

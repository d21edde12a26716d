//! The watch streams: what control sends to each role, and the roles' acknowledgements.

pub(crate) mod messages;
pub(crate) mod snapshots;

mod change_set;
mod encoding;
mod gateway_resolver;
mod grants;
mod recent_requests;
mod stream;
mod watchers;

#[cfg(test)]
mod tests;

pub(crate) use self::change_set::ChangeSet;
pub(crate) use self::encoding::{EncodedChange, encode};
pub(crate) use self::gateway_resolver::Resolver;
pub(crate) use self::grants::Grant;
pub(crate) use self::recent_requests::RecentRequests;
pub(crate) use self::stream::{PendingAck, WatchStream};
pub(crate) use self::watchers::{Watcher, Watchers, unconfirmed};

//! How the machines of a cluster know and reach each other.

pub mod joining;
pub mod tunnel;

mod membership;
mod papers;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use porthole_config::Name;
use porthole_config::settings::Duty;
use serde::{Deserialize, Serialize};

pub use self::membership::{Accepted, Membership, Peer};
pub use self::papers::{Papers, Protocol};

/// Every machine that has joined and has not been removed.
pub type Roster = Arc<[Member]>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub name: Name,
    /// What its certificates say. Unlike the name, it is never used again.
    pub id: Name,
    pub duties: BTreeSet<Duty>,
    pub control: Option<SocketAddr>,
    pub tunnel: Option<SocketAddr>,
}

/// What control tells a role of its place in the cluster. What is left out stays as it is.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Standing {
    pub papers: Option<Papers>,
    pub roster: Option<Roster>,
}

//! Messages about a cluster's members, and about a role's identity among them.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use porthole_config::settings::MachineRole;
use porthole_config::{Name, Secret};
use serde::{Deserialize, Serialize};

/// Every machine that has joined and has not been removed.
pub type ClusterMembers = Arc<[Member]>;

/// One machine of a cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub name: Name,
    /// The id in the machine's certificates. Unlike a name, an id is never reused.
    pub id: Name,
    #[serde(rename = "duties")]
    pub roles: BTreeSet<MachineRole>,
    /// Where the machine's control listens for other machines, if it runs one.
    pub control: Option<SocketAddr>,
    /// Where the machine's tunnel listens, if it runs a host.
    pub tunnel: Option<SocketAddr>,
}

/// From control to a role, in the watch stream: the role's identity and the cluster's members. A field that is `None`
/// leaves the role's current value unchanged.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct MembershipUpdate {
    #[serde(rename = "papers")]
    pub identity: Option<RoleIdentity>,
    #[serde(rename = "roster")]
    pub members: Option<ClusterMembers>,
}

/// A role's credentials for mutual TLS. `root`, `certificate` and `key` are in PEM.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RoleIdentity {
    /// The id of the role's machine.
    pub machine: Name,
    pub root: String,
    pub certificate: String,
    #[serde(serialize_with = "Secret::serialize_exposed")]
    pub key: Secret,
}

impl MembershipUpdate {
    pub fn member(&self, id: &Name) -> Option<&Member> {
        self.members.as_ref()?.iter().find(|member| member.id == *id)
    }

    /// The name of the receiving role's machine, if that machine is a member.
    pub fn own_name(&self) -> Option<Name> {
        self.member(&self.identity.as_ref()?.machine).map(|member| member.name.clone())
    }

    /// Whether the role's machine has been removed from the cluster: it has an identity, but is not a member.
    pub fn is_removed(&self) -> bool {
        self.identity.is_some() && self.own_name().is_none()
    }
}

//! The members of a cluster, and a role's identity in it.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use porthole_config::settings::MachineRole;
use porthole_config::{Name, Secret};
use serde::{Deserialize, Serialize};

/// Every machine that has joined and has not been removed.
pub type ClusterMembers = Arc<[Member]>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub name: Name,
    /// What its certificates say. Unlike the name, it is never used again.
    pub id: Name,
    pub duties: BTreeSet<MachineRole>,
    pub control: Option<SocketAddr>,
    pub tunnel: Option<SocketAddr>,
}

/// What control tells a role of its place in the cluster. What is left out stays as it is.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct MembershipUpdate {
    #[serde(rename = "papers")]
    pub identity: Option<RoleIdentity>,
    #[serde(rename = "roster")]
    pub members: Option<ClusterMembers>,
}

/// Root, certificate and key are PEM.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RoleIdentity {
    /// Its id.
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

    pub fn own_name(&self) -> Option<Name> {
        self.member(&self.identity.as_ref()?.machine).map(|member| member.name.clone())
    }

    pub fn is_dismissed(&self) -> bool {
        self.identity.is_some() && self.own_name().is_none()
    }
}

//! The roles: the processes that make up Porthole.

use derive_more::Display;
use porthole_config::settings::{MachineRole, Settings};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display)]
#[display("{}", self.name())]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Control,
    Edge,
    Gateway,
    Host,
    /// Only in a cluster: relays other machines' calls to this machine's host.
    Tunnel,
}

impl Role {
    /// In dependency order: a role needs only roles that come before it.
    pub const ALL: [Self; 5] = [Self::Control, Self::Host, Self::Gateway, Self::Tunnel, Self::Edge];

    /// The roles that a machine with these settings runs.
    pub fn enabled_by(settings: &Settings) -> Vec<Self> {
        let runs = |role: &Self| match &settings.cluster {
            Some(cluster) => cluster.roles.contains(&role.machine_role()),
            None => *role != Self::Tunnel,
        };
        Self::ALL.into_iter().filter(runs).collect()
    }

    /// The entry of the setting `[cluster] roles` that makes a machine run this role.
    pub fn machine_role(self) -> MachineRole {
        match self {
            Self::Control => MachineRole::Control,
            Self::Edge => MachineRole::Edge,
            Self::Gateway | Self::Host | Self::Tunnel => MachineRole::Host,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Control => "control",
            Self::Edge => "edge",
            Self::Gateway => "gateway",
            Self::Host => "host",
            Self::Tunnel => "tunnel",
        }
    }
}

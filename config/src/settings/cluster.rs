//! The table `[cluster]`: this machine's part among many.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Period, Port};

/// Control is heard from every two seconds.
const SHORTEST_PERIOD: u64 = 5;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [cluster]")]
pub struct Cluster {
    pub roles: BTreeSet<MachineRole>,
    /// Where the other machines reach this one. An edge alone needs none.
    pub address: Option<IpAddr>,
    pub control_port: Port,
    pub tunnel_port: Port,
    /// A role that has not heard from control for this long refuses everything.
    pub max_silence: Period,
    /// How long an edge remembers a sandbox that nobody visits.
    pub keep_routes: Period,
    /// Of the certificates that a control issues to the roles.
    pub certificate_lifetime: Period,
}

/// What a machine is there for. A host brings its gateway and its end of the tunnel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Duty)]
pub enum MachineRole {
    Control,
    Edge,
    Host,
}

displayed_as_serialized!(MachineRole);

impl Cluster {
    pub fn control(&self) -> Option<SocketAddr> {
        self.listener(MachineRole::Control, self.control_port)
    }

    pub fn tunnel(&self) -> Option<SocketAddr> {
        self.listener(MachineRole::Host, self.tunnel_port)
    }

    /// A word of the line that is at fault, and why.
    pub(super) fn flaw(&self, has_postgres: bool) -> Option<(&'static str, String)> {
        let is_short = |period| matches!(period, Period::Seconds(..SHORTEST_PERIOD));
        let (word, reason) = if self.roles.is_empty() {
            ("roles", "expected at least one of control, edge and host")
        } else if self.address.is_none() && self.roles != [MachineRole::Edge].into() {
            ("cluster", "a control or a host needs `address`, where the other machines reach it")
        } else if self.address.is_some_and(|address| address.is_unspecified()) {
            ("address", "expected the one address at which the other machines reach this one")
        } else if self.roles.contains(&MachineRole::Control) && !has_postgres {
            ("cluster", "a control in a cluster needs [store] url")
        } else if is_short(self.max_silence) {
            ("max_silence", "expected at least 5s, or never")
        } else if is_short(self.certificate_lifetime) || self.certificate_lifetime == Period::Never {
            ("certificate_lifetime", "expected at least 5s, and an end")
        } else {
            return None;
        };
        Some((word, reason.into()))
    }

    fn listener(&self, duty: MachineRole, port: Port) -> Option<SocketAddr> {
        self.address.filter(|_| self.roles.contains(&duty)).map(|address| (address, port.get()).into())
    }
}

impl MachineRole {
    pub const ALL: [Self; 3] = [Self::Control, Self::Edge, Self::Host];
}

impl Default for Cluster {
    fn default() -> Self {
        let port = |number| Port::new(number).expect("this is a port");
        Self {
            roles: MachineRole::ALL.into(),
            address: None,
            control_port: port(7071),
            tunnel_port: port(7072),
            max_silence: Period::Seconds(3600),
            keep_routes: Period::Seconds(3600),
            certificate_lifetime: Period::Seconds(30 * 86_400),
        }
    }
}

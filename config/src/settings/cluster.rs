//! The table `[cluster]`: this machine's roles and addresses in a cluster.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use utoipa::ToSchema;

use crate::{Period, Port};

/// Control sends a heartbeat every two seconds, so a shorter period could expire in normal operation.
const MIN_PERIOD_SECONDS: u64 = 5;

#[derive(Debug, Clone, SmartDefault, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [cluster]")]
pub struct Cluster {
    #[default(MachineRole::ALL.into())]
    pub roles: BTreeSet<MachineRole>,
    /// The address at which other machines reach this machine. A machine that is only an edge needs no
    /// address.
    pub address: Option<IpAddr>,
    #[default(Port::new(7071).expect("this is a port"))]
    pub control_port: Port,
    #[default(Port::new(7072).expect("this is a port"))]
    pub tunnel_port: Port,
    /// A role that has not heard from control for this long refuses everything.
    #[default(Period::Seconds(3600))]
    pub max_silence: Period,
    /// How long an edge remembers a sandbox that nobody visits.
    #[default(Period::Seconds(3600))]
    pub keep_routes: Period,
    /// The lifetime of the certificates that control issues to the roles.
    #[default(Period::Seconds(30 * 86_400))]
    pub certificate_lifetime: Period,
}

/// A machine's role in a cluster. A host also runs a gateway and a tunnel.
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

    /// A keyword by which to find the invalid line, and the error message.
    pub(super) fn validation_error(&self, has_postgres: bool) -> Option<(&'static str, String)> {
        let is_short = |period| matches!(period, Period::Seconds(..MIN_PERIOD_SECONDS));
        let (keyword, reason) = if self.roles.is_empty() {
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
            ("certificate_lifetime", "expected at least 5s, and not `never`")
        } else {
            return None;
        };
        Some((keyword, reason.into()))
    }

    fn listener(&self, role: MachineRole, port: Port) -> Option<SocketAddr> {
        self.address.filter(|_| self.roles.contains(&role)).map(|address| (address, port.get()).into())
    }
}

impl MachineRole {
    pub const ALL: [Self; 3] = [Self::Control, Self::Edge, Self::Host];
}

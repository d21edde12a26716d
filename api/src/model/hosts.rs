//! The machines of a cluster. The API calls every machine a host, whichever roles it runs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use jiff::Timestamp;
use porthole_config::settings::MachineRole;
use porthole_config::{Name, Period};
use porthole_wire::Role;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Machine {
    pub name: Name,
    pub roles: BTreeSet<MachineRole>,
    /// The address at which other machines reach this machine.
    #[schema(value_type = Option<String>)]
    pub address: Option<std::net::IpAddr>,
    pub labels: BTreeMap<String, String>,
    /// Whether all the machine's roles are running and up to date.
    pub ready: bool,
    /// A draining host is given no more sandboxes.
    pub draining: bool,
    /// Whether the machine's control is the leader.
    #[serde(rename = "in_office")]
    pub is_leader: bool,
    /// The host's last reported number of sandboxes, without cold sandboxes. Like the memory fields, present only in
    /// a cluster.
    pub sandboxes: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub memory_bytes_used: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewMachine {
    pub name: Name,
    /// The default is `host`.
    #[serde(default)]
    pub roles: BTreeSet<MachineRole>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// How long the join token is valid. The default is one hour.
    pub ttl: Option<Period>,
}

/// A join token works once, and is shown only in this response.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct JoinToken {
    pub name: Name,
    pub token: String,
    pub expires_at: Timestamp,
}

/// An omitted field keeps its value, and `null` removes a label.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MachineChange {
    pub labels: BTreeMap<String, Option<String>>,
    pub draining: Option<bool>,
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RemovalQuery {
    /// Discard the disks of the machine's sandboxes, and its snapshots. Without this, the removal is refused if there
    /// are any.
    pub force: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Drained {
    pub moved: u64,
    /// What could not be moved, with the reason. A sandbox is named `tenant/name`.
    pub left: BTreeMap<String, String>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Move {
    /// The default is the least loaded host that fits.
    pub host: Option<Name>,
}

/// A role, and in a cluster the machine that it runs on.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct RoleInstance {
    pub role: Role,
    pub host: Option<Name>,
}

impl fmt::Display for RoleInstance {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.role.fmt(formatter)?;
        self.host.iter().try_for_each(|host| write!(formatter, " on {host}"))
    }
}

impl From<RoleInstance> for String {
    fn from(instance: RoleInstance) -> Self {
        instance.to_string()
    }
}

impl TryFrom<String> for RoleInstance {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (role, host) =
            text.split_once(" on ").map_or((&*text, None), |(role, host)| (role, host.parse().ok()));
        let role = Role::ALL.into_iter().find(|known| known.name() == role);
        Ok(Self { role: role.ok_or(format!("{text:?} is no role"))?, host })
    }
}

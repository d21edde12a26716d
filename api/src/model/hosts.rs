//! The machines of a cluster. The API calls each a host, whichever roles it runs.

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
    /// Where the other machines reach it.
    #[schema(value_type = Option<String>)]
    pub address: Option<std::net::IpAddr>,
    pub labels: BTreeMap<String, String>,
    /// Whether each of its roles is running and up to date.
    pub ready: bool,
    /// It is given no further sandboxes.
    pub draining: bool,
    /// Whether its control is the one that has the store.
    pub in_office: bool,
    /// These three are what a host in a cluster last reported. Sandboxes on the shelf are not counted.
    pub sandboxes: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub memory_bytes_used: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewMachine {
    pub name: Name,
    /// `host` unless set.
    #[serde(default)]
    pub roles: BTreeSet<MachineRole>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// For how long the token holds. An hour unless set.
    pub ttl: Option<Period>,
}

/// The token is shown only here, and works once.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct JoinToken {
    pub name: Name,
    pub token: String,
    #[schema(value_type = String, format = DateTime)]
    pub expires_at: Timestamp,
}

/// What is left out stays as it is, and `null` removes a label.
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
    /// Give up its sandboxes' disks and its snapshots. Without this they are a reason to refuse.
    pub force: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Drained {
    pub moved: u64,
    /// Each as `tenant/name`, with the reason.
    pub left: BTreeMap<String, String>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Move {
    /// The least full of those that fit, unless set.
    pub host: Option<Name>,
}

/// A role, and in a cluster the machine that it runs on.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Post {
    pub role: Role,
    pub host: Option<Name>,
}

impl fmt::Display for Post {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.role.fmt(formatter)?;
        self.host.iter().try_for_each(|host| write!(formatter, " on {host}"))
    }
}

impl From<Post> for String {
    fn from(post: Post) -> Self {
        post.to_string()
    }
}

impl TryFrom<String> for Post {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (role, host) =
            text.split_once(" on ").map_or((&*text, None), |(role, host)| (role, host.parse().ok()));
        Role::ALL
            .into_iter()
            .find(|known| known.name() == role)
            .map(|role| Self { role, host })
            .ok_or(format!("{text:?} is no role"))
    }
}

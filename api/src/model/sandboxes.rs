//! Sandboxes, their forks and snapshots, and their lifecycle events.

use std::collections::BTreeMap;

use jiff::Timestamp;
pub use porthole_config::event::{Change, EventKind};
use porthole_config::lifecycle::{Goal, IdleStatus, Sleep, Status};
use porthole_config::link::{Link, SlotInfo};
use porthole_config::log::Traffic;
use porthole_config::policy::Restriction;
use porthole_config::sandbox::{Driver, Hook, Mount, Spec};
use porthole_config::{EnvName, Name, Period, SandboxId, Size};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::images::RegistryCredentials;

pub type Labels = BTreeMap<String, String>;

pub const MAX_LABELS: usize = 64;
/// The most sandboxes in one page of a list, and the default.
pub const MAX_SANDBOXES_PER_PAGE: u32 = 1000;

// Control recognises a repeated creation by the digest of this JSON. So keep the order of the fields, and give a new
// field `skip_serializing_if`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSandbox {
    pub name: Name,
    /// Resume from this snapshot. The snapshot determines the driver, image, command and resources.
    pub snapshot: Option<Name>,
    /// The default is `process`.
    pub driver: Option<Driver>,
    /// An OCI image's name or source, as for `POST /v1/images`. For a VM, this can also be the absolute path of an image
    /// folder on the host, and the default is the host's base image.
    pub image: Option<String>,
    /// A sandbox with no policy can reach nothing.
    pub policy: Option<Name>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    #[serde(default)]
    pub env: BTreeMap<EnvName, String>,
    /// Maps a secret that the policy names to the stored secret to use instead.
    #[serde(default)]
    pub secrets: BTreeMap<Name, Name>,
    #[serde(default)]
    pub mounts: Vec<Mount>,
    /// Runs each time the sandbox starts. With an OCI image, it follows the entrypoint and replaces the image's command.
    #[serde(default)]
    pub command: Vec<String>,
    pub cpus: Option<u8>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
    #[serde(default)]
    pub sleep: SleepChange,
    /// Only for the `external` driver, like `link` and `helper`.
    pub hook: Option<Hook>,
    pub link: Option<Link>,
    /// Whether the guest runs `porthole-guest serve`.
    pub helper: Option<bool>,
    /// The default is the least loaded host that fits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<Name>,
    /// The labels that a host must have to be given the sandbox, at creation or in a move.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub host_labels: BTreeMap<String, String>,
    /// Replaces an OCI image's entrypoint, and drops the image's command.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entrypoint: Option<Vec<String>>,
    /// `USER[:GROUP]`: who runs the sandbox's programs. The default is the image's user, or else root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The working folder of the sandbox's programs. The default is the image's, or else the user's home.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// For the image's registry, if the image has to be pulled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credentials: Option<RegistryCredentials>,
}

impl NewSandbox {
    /// A request that leaves every setting at its default.
    pub fn named(name: Name) -> Self {
        serde_json::from_value(serde_json::json!({ "name": name })).expect("only the name is required")
    }
}

/// An omitted field keeps its value, and `null` removes a policy, label, variable or secret.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxChange {
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub policy: Option<Option<Name>>,
    pub labels: BTreeMap<String, Option<String>>,
    /// Applies to `exec` at once, and to the sandbox's command at the next start.
    pub env: BTreeMap<EnvName, Option<String>>,
    #[schema(value_type = BTreeMap<String, Option<String>>)]
    pub secrets: BTreeMap<Name, Option<Name>>,
    /// Applies at the next start, like `memory` and `disk`.
    pub cpus: Option<u8>,
    pub memory: Option<Size>,
    /// A disk can only grow.
    pub disk: Option<Size>,
    pub sleep: SleepChange,
    pub hook: Option<Hook>,
    pub helper: Option<bool>,
}

/// Tells a field that is `null` from a field that is omitted.
pub(super) fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// An omitted field keeps its value. `Sleep` describes the fields.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SleepChange {
    pub pause_after: Option<Period>,
    pub hibernate_after: Option<Period>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archive_after: Option<Period>,
    pub stop_after: Option<Period>,
    pub delete_after: Option<Period>,
    pub lifetime: Option<Period>,
    pub wake: Option<bool>,
    pub busy_cpu: Option<u16>,
    pub sleep_while_waiting: Option<bool>,
}

impl SleepChange {
    /// Applies this change to `sleep`.
    pub fn over(self, sleep: Sleep) -> Sleep {
        Sleep {
            pause_after: self.pause_after.unwrap_or(sleep.pause_after),
            hibernate_after: self.hibernate_after.unwrap_or(sleep.hibernate_after),
            archive_after: self.archive_after.unwrap_or(sleep.archive_after),
            stop_after: self.stop_after.unwrap_or(sleep.stop_after),
            delete_after: self.delete_after.unwrap_or(sleep.delete_after),
            lifetime: self.lifetime.unwrap_or(sleep.lifetime),
            wake: self.wake.unwrap_or(sleep.wake),
            busy_cpu: self.busy_cpu.unwrap_or(sleep.busy_cpu),
            sleep_while_waiting: self.sleep_while_waiting.unwrap_or(sleep.sleep_while_waiting),
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Sandbox {
    pub id: SandboxId,
    pub name: Name,
    #[serde(flatten)]
    pub status: Status,
    #[serde(flatten)]
    pub idle_status: IdleStatus,
    #[serde(flatten)]
    pub spec: Spec,
    pub sleep: Sleep,
    /// Null while the sandbox is archived, or after its host has been removed.
    pub host: Option<Name>,
    #[serde(default)]
    pub host_labels: BTreeMap<String, String>,
    /// The slot of an `external` sandbox. Absent while the host is unavailable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slot: Option<SlotInfo>,
    pub policy: Option<Name>,
    /// What narrows the policy: the network options that were given through E2B's API.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restriction: Option<Restriction>,
    /// Whether all web ports are public, as E2B's API can ask. Making any port private ends this.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub public: bool,
    /// Maps a secret that the policy names to the stored secret that is used instead.
    pub secrets: BTreeMap<Name, Name>,
    pub quarantined: bool,
    #[serde(flatten)]
    pub traffic: Traffic,
    pub labels: BTreeMap<String, String>,
    pub created_at: Timestamp,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StateChange {
    pub state: Goal,
    /// For an `external` sandbox: the platform has already made this change, so no hook is called.
    #[serde(default)]
    pub reported: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewLease {
    pub ttl: Period,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewForks {
    pub names: Vec<Name>,
    /// Added to the labels that the forks inherit.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    #[serde(default)]
    pub sleep: SleepChange,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Forks {
    pub sandboxes: Vec<Sandbox>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    pub name: Name,
    pub sandbox: Name,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Snapshot {
    pub name: Name,
    /// The sandbox that the snapshot was taken from, which may have been deleted since.
    pub sandbox: Name,
    /// The host that took the snapshot. Null once that host has been drained, and only the archive has the snapshot.
    pub host: Option<Name>,
    /// Whether the archive has the snapshot, so that a sandbox can be created from it on any host.
    #[serde(default)]
    pub archived: bool,
    pub created_at: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct EventQuery {
    #[param(value_type = Option<String>)]
    pub sandbox: Option<Name>,
    /// The id of the last event seen. If any later event is no longer retained, the response is 410.
    pub after: Option<i64>,
    /// Keep the response open, and stream new events.
    #[serde(default)]
    pub follow: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Event {
    pub id: i64,
    #[serde(flatten)]
    pub change: Change,
}

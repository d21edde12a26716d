//! What control sends to the edge on the watch stream.

use std::collections::{BTreeMap, BTreeSet};

use porthole_config::preview::PortSettings;
use porthole_config::{Name, Port, SandboxId, ScopedName, Secret};
use serde::{Deserialize, Serialize};

use super::authority::AuthorityPem;
use crate::plugins::PluginChange;
use crate::token_keys::{PublicKey, Revocations};

/// From control to the edge.
#[derive(Debug, Serialize, Deserialize)]
pub enum EdgeChange {
    /// The CA with which the edge issues certificates for previews.
    Authority(AuthorityPem),
    /// All keys that verify preview tokens.
    TokenKeys(Vec<PublicKey>),
    /// The host key of the edge's SSH server, in OpenSSH's private key format.
    SshHostKey(#[serde(serialize_with = "Secret::serialize_exposed")] Secret),
    /// A plugin or a secret. The edge is sent only those that previews use.
    #[serde(rename = "Kit")]
    Plugins(PluginChange),
    /// Adds or replaces a route. In a cluster, an edge ignores it unless it has that sandbox's route cached.
    Route(Route),
    /// A route that this edge asked for with `Report::LoadSandbox`, and so never ignores.
    #[serde(rename = "Found")]
    RequestedRoute(Route),
    SandboxDeleted(SandboxId),
    /// The sandbox has become cold, and the edge should drop it from memory.
    #[serde(rename = "Shelved")]
    Evicted(SandboxId),
    /// Completes the `Report::LoadSandbox` with this tag.
    #[serde(rename = "Recalled")]
    Loaded {
        tag: u64,
        has_failed: bool,
    },
    /// Adds or replaces a certificate.
    Certificate(Certificate),
    CertificateDropped {
        name: String,
    },
    /// The response to serve for the ACME HTTP-01 challenge with this token. `None` ends the challenge.
    Challenge {
        token: String,
        answer: Option<String>,
    },
    /// Since version 2. Asks for `Report::RecentRequests` with the same tag.
    ListRequests {
        tag: u64,
        id: SandboxId,
    },
}

/// A certificate that control obtained by ACME. `chain` and `key` are in PEM.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Certificate {
    /// A host name, or a wildcard.
    pub name: String,
    pub chain: String,
    #[serde(serialize_with = "Secret::serialize_exposed")]
    pub key: Secret,
}

/// What the edge needs to authorise requests to a sandbox and to reach its host.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Route {
    pub id: SandboxId,
    pub name: ScopedName,
    /// `<name>-<random>`: the first DNS label of the sandbox's previews, without the port.
    pub label: String,
    /// The ports whose settings differ from the default.
    pub ports: BTreeMap<Port, PortSettings>,
    /// Since version 2. Whether every web port is public, whatever its settings.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_public: bool,
    pub revocations: Revocations,
    /// The SHA-256 fingerprints of the keys that may log in.
    pub ssh_keys: BTreeSet<String>,
    /// `None` while the sandbox is archived, or after its host has been removed.
    #[serde(default = "on_first_machine")]
    pub host: Option<Name>,
    pub is_quarantined: bool,
}

impl Route {
    pub fn is_port_public(&self, port: Port) -> bool {
        self.is_public && may_serve_web(port) || self.ports.get(&port).is_some_and(|port| port.public)
    }
}

/// The ports that a public sandbox, or a token for all ports, opens: all but those that give a shell.
pub fn may_serve_web(port: Port) -> bool {
    port != Port::SSH && port.get() != crate::helper::PORT
}

/// The default for a route that was serialised without `host`.
fn on_first_machine() -> Option<Name> {
    Some(Name::first_machine())
}

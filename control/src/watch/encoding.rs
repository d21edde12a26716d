//! Serialises a change once for all its recipients, and says which protocol versions can receive and confirm it.

use std::sync::Arc;

use porthole_config::document::Document;
use porthole_config::policy::Sources;
use porthole_plugin_host::{digest_of, shipped};
use porthole_wire::plugins::PluginChange;
use porthole_wire::watch::{EdgeChange, GatewayChange, HostChange, OutstandingItem, StandbyChange};
use porthole_wire::{Role, Version};
use serde::{Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::error::Result;

/// The policy keys that a gateway of protocol version 1 knows, table by table. Never add to these lists.
const V1_TOP_KEYS: &str = "name mode include limits allow deny inject";
const V1_LIMITS_KEYS: &str = "connections connections_per_second dns_queries_per_second bytes_per_second";
const V1_RULE_KEYS: &str = "hosts cidrs ports protocol methods paths private inspect";
const V1_INJECTION_KEYS: &str = "hosts ports methods paths plugin digest secrets writable env config plaintext \
                                 scrub budget fetch fetch_private";
const V1_BUDGET_KEYS: &str = "requests per";
const V1_MODES: &str = "enforce audit";
const V1_PRESETS: &str = "anthropic gemini github models openai";
/// The plugins that were shipped with protocol version 1.
const V1_PLUGINS: [(&str, &str); 6] = [
    ("api-key", "sha256:f773f7439892a2a2a358e794ef985a229442020d4172c539a951ef078f02e31d"),
    ("aws-sigv4", "sha256:5356220f55c821894dd1489621fb0d5628023fbf78c31bd5ace73471b591992f"),
    ("git-guard", "sha256:d7140ac23145352a3722242b0f35718d3f245429a9fc5b08bde7994d2d8aab39"),
    ("github-app", "sha256:dca0dd099e1602552ab282686ad79f30149dd3f27ede304b8ad40d4960862b80"),
    ("oauth2", "sha256:c70f4b1d7f9de509d419be183c3ec7dc333e6d38dc077debabb49342216e35ab"),
    ("sign-in", "sha256:0f5b930ac598cf9d9c3d1ff7a106f855c68ae8cd8ad3ab5da60eb3761bf3408c"),
];

#[derive(Clone)]
pub(crate) struct EncodedChange {
    json: Arc<RawValue>,
    pub(crate) requirements: Requirements,
}

/// What a process needs in order to be sent a change, and to confirm the change.
#[derive(Clone, Default)]
pub(crate) struct Requirements {
    /// The oldest version that can parse the change. An older process gets the update without this change.
    pub(crate) sent_since: Version,
    /// The oldest version that applies the change. An older process's acknowledgement does not confirm the change.
    pub(crate) confirmed_since: Version,
    /// The change is not confirmed while any process reports this subject as outstanding.
    pub(crate) subject: Option<OutstandingItem>,
}

/// A kind of change, which is sent to exactly one role.
pub(crate) trait Change: Serialize {
    const ROLE: Role;

    fn requirements(&self) -> Requirements {
        Requirements::default()
    }

    fn encode(&self) -> EncodedChange {
        let json = serde_json::value::to_raw_value(self).expect("a change can be serialised").into();
        EncodedChange { json, requirements: self.requirements() }
    }
}

pub(crate) fn encode<C: Change>(changes: &[C]) -> Vec<EncodedChange> {
    changes.iter().map(C::encode).collect()
}

impl Requirements {
    fn since(version: Version) -> Self {
        Self { sent_since: version, ..Self::default() }
    }
}

impl EncodedChange {
    /// A process of version 1 lacks functions that today's shipped plugins import. It is given each under the digest
    /// that it knows, so that it keeps the plugin that it has loaded.
    pub(crate) fn for_version(&self, version: Version) -> Self {
        let relabelled = || {
            let Some(OutstandingItem::Plugin(plugin)) = &self.requirements.subject else { return None };
            let (name, known) = V1_PLUGINS.iter().find(|(name, _)| *name == plugin.name.as_str())?;
            let json = self.json.get().replace(&digest_of(shipped(name)?).to_string(), known);
            Some(Self {
                json: RawValue::from_string(json).ok()?.into(),
                requirements: self.requirements.clone(),
            })
        };
        (version == Version::V1).then(relabelled).flatten().unwrap_or_else(|| self.clone())
    }
}

impl Serialize for EncodedChange {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

impl Change for StandbyChange {
    const ROLE: Role = Role::Control;

    fn requirements(&self) -> Requirements {
        match self {
            Self::ValidApiKeys(_) => {
                Requirements { confirmed_since: Version::V2, ..Requirements::since(Version::V2) }
            }
            Self::Keys { .. } | Self::NextMasterKey(_) => Requirements::default(),
        }
    }
}

impl Change for EdgeChange {
    const ROLE: Role = Role::Edge;

    fn requirements(&self) -> Requirements {
        match self {
            // An edge of version 1 applies a new root only when the root comes in a snapshot.
            Self::Authority(_) => Requirements { confirmed_since: Version::V2, ..Requirements::default() },
            Self::Plugins(change) => plugin_requirements(change),
            Self::ListRequests { .. } => Requirements::since(Version::V2),
            _ => Requirements::default(),
        }
    }
}

impl Change for GatewayChange {
    const ROLE: Role = Role::Gateway;

    fn requirements(&self) -> Requirements {
        match self {
            // A gateway that cannot parse the policy is still sent it, and then denies everything to the policy's
            // sandboxes.
            Self::Policy { name, sources } => Requirements {
                confirmed_since: if is_readable_in_v1(sources) { Version::V1 } else { Version::V2 },
                subject: Some(OutstandingItem::Policy(name.clone())),
                ..Requirements::default()
            },
            // A gateway of version 1 could not load a shipped plugin again.
            Self::Plugins(PluginChange::Plugin { versions, .. }) if versions.is_empty() => {
                Requirements::since(Version::V2)
            }
            Self::Plugins(change) => plugin_requirements(change),
            Self::SecretLock { name, .. } => Requirements {
                subject: Some(OutstandingItem::Secret(name.clone())),
                ..Requirements::since(Version::V2)
            },
            Self::CollectLogs { .. } => {
                Requirements { subject: Some(OutstandingItem::Log), ..Requirements::default() }
            }
            // A gateway of version 1 would ignore the restriction. It denies everything to a sandbox that it lacks.
            Self::Egress(egress) if egress.restriction.is_some() => {
                Requirements { confirmed_since: Version::V2, ..Requirements::since(Version::V2) }
            }
            Self::RotationReceived(_) | Self::Approval(_) | Self::TokensSpent(_) => {
                Requirements::since(Version::V2)
            }
            _ => Requirements::default(),
        }
    }
}

impl Change for HostChange {
    const ROLE: Role = Role::Host;

    fn requirements(&self) -> Requirements {
        match self {
            // A host of version 1 ignores the keys, and so cannot read or write an encrypted archive.
            Self::Sandbox(definition) if !definition.archive_keys.is_empty() => {
                Requirements { confirmed_since: Version::V2, ..Requirements::default() }
            }
            _ => Requirements::default(),
        }
    }
}

fn plugin_requirements(change: &PluginChange) -> Requirements {
    match change {
        PluginChange::Plugin { name, .. } => {
            Requirements { subject: Some(OutstandingItem::Plugin(name.clone())), ..Requirements::default() }
        }
        PluginChange::Wasm(_) => Requirements::since(Version::V2),
        PluginChange::Secret(_) | PluginChange::SecretDeleted(_) => Requirements::default(),
    }
}

/// Whether a gateway of version 1 can parse a policy. Newer gateways report such a failure themselves.
fn is_readable_in_v1(Sources { document, included }: &Sources) -> bool {
    let is_among = |known: &str, word: &str| known.split(' ').any(|known| known == word);
    let has_only =
        |known, table: &Value| table.as_object().into_iter().flatten().all(|(key, _)| is_among(known, key));
    let is_readable = |document: &Document| {
        let Ok(file) = document.parse::<Value>() else { return false };
        let items = |key| file[key].as_array().into_iter().flatten();
        has_only(V1_TOP_KEYS, &file)
            && has_only(V1_LIMITS_KEYS, &file["limits"])
            && file["mode"].as_str().is_none_or(|mode| is_among(V1_MODES, mode))
            && items("allow").chain(items("deny")).all(|rule| has_only(V1_RULE_KEYS, rule))
            && items("inject").all(|injection| {
                has_only(V1_INJECTION_KEYS, injection) && has_only(V1_BUDGET_KEYS, &injection["budget"])
            })
            && items("include")
                .filter_map(Value::as_str)
                .all(|name| included.contains_key(name) || is_among(V1_PRESETS, name))
    };
    included.values().chain([document]).all(is_readable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_reads_only_the_keys_that_it_had() {
        let document = |text: &str| Document { file: "a.toml".into(), text: format!("name = 'a'\n{text}") };
        let is_readable = |own, other| {
            let included = [("other".parse().unwrap(), document(other))].into();
            is_readable_in_v1(&Sources { document: document(own), included })
        };
        let old = "mode = 'audit'\ninclude = ['other', 'github']\nlimits.connections = 5\n\
                   [[allow]]\ninspect = false\n[[inject]]\nconfig = { any = 1 }\nbudget = { requests = 1 }";
        assert!(is_readable(old, old));
        for new in [
            "new = 1",
            "mode = 'new'",
            "include = ['new']",
            "limits.new = 1",
            "[[deny]]\nnew = 1",
            "[[inject]]\nnew = 1",
            "[[inject]]\nbudget.new = 1",
        ] {
            assert!(!is_readable(new, old) && !is_readable(old, new), "{new}");
        }
    }
}

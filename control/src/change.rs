//! A change as it goes to a role: written out once, with what it takes to receive and to confirm it.

use std::sync::Arc;

use porthole_config::document::Document;
use porthole_config::policy::Sources;
use porthole_wire::plugins::PluginChange;
use porthole_wire::watch::{EdgeChange, GatewayChange, HostChange, StandbyChange, Subject};
use porthole_wire::{Role, Version};
use serde::{Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

/// The keys of a policy that a gateway of version 1 knows, by their tables. These lists never grow.
const V1_TOP_KEYS: &str = "name mode include limits allow deny inject";
const V1_LIMITS_KEYS: &str = "connections connections_per_second dns_queries_per_second bytes_per_second";
const V1_RULE_KEYS: &str = "hosts cidrs ports protocol methods paths private inspect";
const V1_INJECTION_KEYS: &str = "hosts ports methods paths plugin digest secrets writable env config plaintext \
                                 scrub budget fetch fetch_private";
const V1_BUDGET_KEYS: &str = "requests per";
const V1_MODES: &str = "enforce audit";
const V1_PRESETS: &str = "anthropic gemini github models openai";

#[derive(Clone)]
pub(crate) struct Encoded {
    json: Arc<RawValue>,
    pub(crate) terms: Terms,
}

#[derive(Clone, Default)]
pub(crate) struct Terms {
    /// An older process could not parse the change, and is sent the update without it.
    pub(crate) sent_since: Version,
    /// An older process acknowledges the update without having put the change in force.
    pub(crate) confirmed_since: Version,
    /// The change is not confirmed while a process reports this as outstanding.
    pub(crate) subject: Option<Subject>,
}

/// What one role is told, and no other.
pub(crate) trait Change: Serialize {
    const ROLE: Role;

    fn terms(&self) -> Terms {
        Terms::default()
    }

    fn encode(&self) -> Encoded {
        let json = serde_json::value::to_raw_value(self).expect("a change can be written out").into();
        Encoded { json, terms: self.terms() }
    }
}

pub(crate) fn encode<C: Change>(changes: &[C]) -> Vec<Encoded> {
    changes.iter().map(C::encode).collect()
}

impl Terms {
    fn since(version: Version) -> Self {
        Self { sent_since: version, ..Self::default() }
    }
}

impl Serialize for Encoded {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

impl Change for StandbyChange {
    const ROLE: Role = Role::Control;

    fn terms(&self) -> Terms {
        match self {
            Self::ValidApiKeys(_) => Terms { confirmed_since: Version::V2, ..Terms::since(Version::V2) },
            Self::Keys { .. } | Self::NextMasterKey(_) => Terms::default(),
        }
    }
}

impl Change for EdgeChange {
    const ROLE: Role = Role::Edge;

    fn terms(&self) -> Terms {
        match self {
            // An edge of version 1 takes up a new root only with a snapshot.
            Self::Authority(_) => Terms { confirmed_since: Version::V2, ..Terms::default() },
            Self::Kit(change) => terms_of_kit(change),
            _ => Terms::default(),
        }
    }
}

impl Change for GatewayChange {
    const ROLE: Role = Role::Gateway;

    fn terms(&self) -> Terms {
        match self {
            // A gateway that cannot read it is still sent it, and then lets its sandboxes reach nothing.
            Self::Policy { name, sources } => Terms {
                confirmed_since: if is_readable_in_v1(sources) { Version::V1 } else { Version::V2 },
                subject: Some(Subject::Policy(name.clone())),
                ..Terms::default()
            },
            Self::Kit(change) => terms_of_kit(change),
            Self::SecretLock { name, .. } => {
                Terms { subject: Some(Subject::Secret(name.clone())), ..Terms::since(Version::V2) }
            }
            Self::RotationReceived(_) => Terms::since(Version::V2),
            _ => Terms::default(),
        }
    }
}

impl Change for HostChange {
    const ROLE: Role = Role::Host;

    fn terms(&self) -> Terms {
        match self {
            // A host of version 1 ignores the keys, and so cannot read or write an encrypted archive.
            Self::Sandbox(definition) if !definition.archive_keys.is_empty() => {
                Terms { confirmed_since: Version::V2, ..Terms::default() }
            }
            _ => Terms::default(),
        }
    }
}

fn terms_of_kit(change: &PluginChange) -> Terms {
    match change {
        PluginChange::Plugin { name, .. } => {
            Terms { subject: Some(Subject::Plugin(name.clone())), ..Terms::default() }
        }
        PluginChange::Wasm(_) => Terms::since(Version::V2),
        PluginChange::Secret(_) | PluginChange::SecretDeleted(_) => Terms::default(),
    }
}

/// Later gateways say themselves when they cannot read a policy.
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
            && items("inject")
                .all(|one| has_only(V1_INJECTION_KEYS, one) && has_only(V1_BUDGET_KEYS, &one["budget"]))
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

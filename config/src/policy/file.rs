//! A policy file, as it is written.

use std::collections::BTreeMap;
use std::ops::Deref;

use serde::{Deserialize, Deserializer, de};
use toml::Spanned;

use crate::{EnvName, HostPattern, Invalid, Name, Port};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    pub(super) name: Name,
    #[serde(default, rename = "mode")]
    _mode: Mode,
    #[serde(default)]
    pub(super) allow: Vec<Spanned<Allow>>,
    #[serde(default)]
    pub(super) deny: Vec<Spanned<Deny>>,
    #[serde(default)]
    pub(super) inject: Vec<Spanned<Injection>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    #[default]
    Enforce,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[allow]] table")]
pub(super) struct Allow {
    pub(super) hosts: NonEmpty<HostPattern>,
    #[serde(default = "web_ports")]
    pub(super) ports: NonEmpty<Port>,
    #[serde(default)]
    pub(super) private: bool,
}

fn web_ports() -> NonEmpty<Port> {
    NonEmpty(vec![Port::HTTP, Port::HTTPS])
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[deny]] table")]
pub(super) struct Deny {
    pub(super) hosts: NonEmpty<HostPattern>,
    /// Every port unless set: whoever denies a host does not mean to leave its other ports open.
    ports: Option<NonEmpty<Port>>,
}

impl Deny {
    pub(super) fn covers(&self, port: Port) -> bool {
        self.ports.as_ref().is_none_or(|ports| ports.contains(&port))
    }
}

/// Runs a plugin on requests to some hosts, and grants it secrets. It allows nothing by itself.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[inject]] table")]
pub struct Injection {
    pub(super) hosts: NonEmpty<HostPattern>,
    /// Every allowed port unless set.
    ports: Option<NonEmpty<Port>>,
    pub plugin: Name,
    /// The plugin's name for a secret, and the stored secret.
    #[serde(default)]
    pub secrets: BTreeMap<String, Name>,
    /// Where the guest finds its placeholder.
    pub env: Option<EnvName>,
    #[serde(default)]
    pub config: serde_json::Map<String, serde_json::Value>,
    /// Also inject into plain HTTP, where anyone on the way can read the key.
    #[serde(default)]
    pub plaintext: bool,
}

impl Injection {
    pub(super) fn covers(&self, port: Port) -> bool {
        self.ports.as_ref().is_none_or(|ports| ports.contains(&port))
    }

    pub(super) fn check(&self) -> Result<(), Invalid> {
        if !self.secrets.is_empty() && self.hosts.contains(&HostPattern::Any) {
            refuse!(
                "an injection for \"*\" would hand its secrets to any host that a guest picks: name the hosts"
            );
        }
        Ok(())
    }
}

/// An empty list could mean all or nothing, so it is refused.
#[derive(Debug)]
pub(super) struct NonEmpty<T>(Vec<T>);

impl<T> Deref for NonEmpty<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for NonEmpty<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let items = Vec::deserialize(deserializer)?;
        if items.is_empty() {
            return Err(de::Error::custom("expected at least one entry in this list"));
        }
        Ok(Self(items))
    }
}

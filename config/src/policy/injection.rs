//! The table `[[inject]]`.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserializer, SeqAccess, Visitor};

use super::file::{Effect, List, Rule};
use super::path::{self, PathPattern};
use super::request::{Method, RequestLine, Requests};
use super::{GuestCredentials, Policy, SourceLocation};
use crate::plugin::{Digest, Setup};
use crate::{EnvName, HostPattern, Invalid, Name, Period, Port, PortRange, PortSet};

/// Runs a plugin on requests to some hosts, and grants it secrets. It allows nothing by itself.
#[derive(Debug)]
pub struct Injection {
    pub location: SourceLocation,
    pub hosts: Vec<HostPattern>,
    pub(super) ports: PortSet,
    /// As written: empty for all that are allowed.
    listed_ports: List<PortRange>,
    requests: Option<Requests<()>>,
    pub setup: Setup,
    /// The plugin's names for the secrets that it may replace.
    pub writable: Vec<String>,
    /// Where the guest finds placeholders.
    pub env: Vec<EnvName>,
    /// Also inject into plain HTTP, where anyone on the way can read the key.
    pub plaintext: bool,
    pub scrub: bool,
    pub guest_credentials: GuestCredentials,
    pub budget: Option<Budget>,
    /// The hosts that the plugin itself may call, and the same as a policy.
    pub fetch: Vec<HostPattern>,
    pub fetch_policy: Option<Arc<Policy>>,
    /// Changes when anything in it does.
    pub fingerprint: String,
    /// Changes only when it comes to be about other requests, keys or periods, so that an edit does not refill a budget.
    pub subject: String,
}

/// For each sandbox.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { requests = 100, per = \"1h\" }")]
pub struct Budget {
    pub requests: NonZeroU32,
    pub per: Period,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[inject]] table")]
pub(super) struct Written {
    hosts: List<HostPattern>,
    #[serde(default)]
    ports: List<PortRange>,
    #[serde(default)]
    methods: List<Method>,
    #[serde(default)]
    paths: List<PathPattern>,
    plugin: Name,
    digest: Option<Digest>,
    #[serde(default)]
    secrets: BTreeMap<String, Name>,
    #[serde(default)]
    writable: Vec<String>,
    #[serde(default, deserialize_with = "one_or_more")]
    env: Vec<EnvName>,
    #[serde(default)]
    config: serde_json::Map<String, serde_json::Value>,
    #[serde(default)]
    plaintext: bool,
    scrub: Option<bool>,
    #[serde(default)]
    guest_credentials: GuestCredentials,
    budget: Option<Budget>,
    #[serde(default)]
    fetch: List<HostPattern>,
    #[serde(default)]
    fetch_private: bool,
}

impl Injection {
    pub(super) fn new(
        written: Written,
        policy: &Name,
        location: &SourceLocation,
        position: usize,
    ) -> Result<Self, Invalid> {
        let fingerprint = format!("{policy} {position} {written:?}");
        let Written {
            hosts,
            ports,
            methods,
            paths,
            plugin,
            digest,
            secrets,
            writable,
            env,
            config,
            plaintext,
            scrub,
            guest_credentials,
            budget,
            fetch,
            fetch_private,
        } = written;
        if !secrets.is_empty() && hosts.iter().chain(fetch.iter()).any(|host| *host == HostPattern::Any) {
            refuse!(
                "an injection for \"*\" would hand its secrets to any host that a guest picks: name the hosts"
            );
        } else if let Some(unknown) = writable.iter().find(|name| !secrets.contains_key(*name)) {
            refuse!("`writable` names {unknown:?}, which is no key of `secrets`");
        }
        let requests = (!methods.is_empty() || !paths.is_empty()).then(|| {
            let mut requests = Requests::new(Effect::Allow);
            requests.add(&methods, &paths, ());
            requests
        });
        let rule = (!fetch.is_empty()).then(|| Rule::for_every_port(fetch.clone(), fetch_private));
        Ok(Self {
            subject: serde_json::json!([
                plugin,
                secrets,
                &*hosts,
                &*ports,
                &*methods,
                &*paths,
                budget.map(|budget| budget.per)
            ])
            .to_string(),
            location: location.clone(),
            hosts: hosts.to_vec(),
            ports: ports.or(PortSet::all),
            listed_ports: ports,
            requests,
            setup: Setup { plugin, digest, secrets, config },
            writable,
            env,
            plaintext,
            scrub: scrub.unwrap_or(true),
            guest_credentials,
            budget,
            fetch: fetch.to_vec(),
            fetch_policy: rule.map(|rule| Arc::new(Policy::allowing_only(policy, location, rule))),
            fingerprint,
        })
    }

    /// Whether it runs on a request to one of its hosts. `None` if that depends on how a server reads the
    /// request: neither is then safe, since the plugin may be a key or a guard.
    pub fn applies(&self, line: &RequestLine, has_tls: bool) -> Option<bool> {
        let may_run = has_tls || self.plaintext;
        let Some(requests) = self.requests.as_ref().filter(|_| may_run) else { return Some(may_run) };
        let (methods, paths) = line.methods().zip(path::readings(&line.path))?;
        let mut matches =
            methods.iter().flat_map(|method| paths.iter().map(|path| requests.find(method, path).is_some()));
        matches.next().filter(|first| matches.all(|other| other == *first))
    }

    /// Why it may not have a secret that is pinned to these hosts, if it may not.
    pub fn pin_violation(&self, host: &HostPattern, pins: &[HostPattern]) -> Option<String> {
        let outside =
            [host].into_iter().chain(&self.fetch).find(|host| !pins.iter().any(|pin| pin.covers(host)));
        match outside {
            _ if pins.is_empty() => None,
            Some(outside) => Some(format!("is pinned to hosts that do not take in {outside}")),
            None => (self.plaintext || !self.scrub)
                .then(|| "is pinned, which rules out `plaintext = true` and `scrub = false`".into()),
        }
    }

    /// The headers and query parameters that its `config` names as places for the key.
    pub fn key_locations(&self) -> impl Iterator<Item = &str> {
        let values = ["header", "headers", "query"].into_iter().filter_map(|key| self.setup.config.get(key));
        values
            .flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice))
            .filter_map(serde_json::Value::as_str)
    }

    pub(super) fn covers(&self, port: Port) -> bool {
        self.ports.contains(port)
    }

    /// Whether `ports` names this very port, which says that it speaks HTTP.
    pub(super) fn lists(&self, port: Port) -> bool {
        self.listed_ports.contains(&port.into())
    }
}

fn one_or_more<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<EnvName>, D::Error> {
    struct Names;

    impl<'de> Visitor<'de> for Names {
        type Value = Vec<EnvName>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            formatter.write_str("the name of an environment variable, or a list of them")
        }

        fn visit_str<E: de::Error>(self, name: &str) -> Result<Self::Value, E> {
            Ok(vec![name.parse().map_err(E::custom)?])
        }

        fn visit_seq<A: SeqAccess<'de>>(self, names: A) -> Result<Self::Value, A::Error> {
            Vec::deserialize(SeqAccessDeserializer::new(names))
        }
    }

    deserializer.deserialize_any(Names)
}

//! The keys in the caller's environment that the guest may use. Each becomes a secret, and the guest gets a placeholder.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use http::Method;
use porthole_api::client::Client;
use porthole_api::model::SecretChange;
use porthole_config::{EnvName, HostName, HostPattern, Invalid, Name, Secret};
use serde::de::IgnoredAny;

use super::agents::{AGENTS, Agent, Endpoint};
use super::report::notice;
use crate::cli::context::env_var;

const GITHUB_KEYS: [&str; 2] = ["GH_TOKEN", "GITHUB_TOKEN"];
pub(super) const GITHUB_GIT: &str = "github.com";
const GITHUB_HOSTS: [&str; 3] = ["api.github.com", "uploads.github.com", GITHUB_GIT];

/// The value of `--key`: `VARIABLE[=HOST]`.
#[derive(Clone)]
pub(super) struct KeyFlag(EnvName, Option<HostName>);

pub(super) struct Key {
    pub(super) variable: EnvName,
    value: Secret,
    /// The only places that the key is sent to.
    pub(super) endpoints: Vec<Endpoint>,
}

impl FromStr for KeyFlag {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (variable, host) =
            text.split_once('=').map_or((text, None), |(variable, host)| (variable, Some(host)));
        Ok(Self(variable.parse()?, host.map(str::parse).transpose()?))
    }
}

/// The agent's own key, and those that the user has named. With `has_services`, the policy may supply the agent's.
pub(super) fn collect(agent: Option<&Agent>, flags: &[KeyFlag], has_services: bool) -> Result<Vec<Key>> {
    let mut wanted = flags.to_vec();
    let is_wanted = |variable: &&str| flags.iter().any(|KeyFlag(named, _)| named.as_str() == *variable);
    let is_set = |variable: &&str| env_var(variable).is_some();
    if let Some(agent) = agent {
        match agent.keys.iter().copied().find(is_set) {
            _ if agent.keys.iter().any(is_wanted) => {}
            Some(own) => wanted.push(KeyFlag(own.parse()?, None)),
            None if has_services => {}
            None => notice(format!("the agent has no key; set one of {}", agent.keys.join(", "))),
        }
        if let Some(withheld) =
            GITHUB_KEYS.into_iter().find(is_set).filter(|_| !GITHUB_KEYS.iter().any(is_wanted))
        {
            notice(format!("the sandbox cannot use {withheld}; allow that with --key {withheld}"));
        }
    }
    let mut keys = Vec::<Key>::new();
    for KeyFlag(variable, host) in wanted {
        let value = env_var(variable.as_str())
            .with_context(|| format!("--key {variable}: that variable is not set"))?;
        let endpoints =
            host.map_or_else(|| known_endpoints(&variable), |host| Ok(vec![Endpoint::public(host)]))?;
        match keys.iter_mut().find(|key| key.variable == variable) {
            Some(key) => key.endpoints.extend(endpoints),
            None => keys.push(Key { variable, value: Secret::new(value.trim().into()), endpoints }),
        }
    }
    Ok(keys)
}

fn known_endpoints(variable: &EnvName) -> Result<Vec<Endpoint>> {
    if let Some(agent) = AGENTS.iter().find(|agent| agent.keys.contains(&variable.as_str())) {
        return Ok(vec![agent.endpoint()?]);
    }
    ensure!(
        GITHUB_KEYS.contains(&variable.as_str()),
        "say where that key may be sent, as in --key {variable}=api.example.com"
    );
    GITHUB_HOSTS.iter().map(|host| Ok(Endpoint::public(host.parse()?))).collect()
}

/// The name of the secret for a run's key with this index.
pub(super) fn secret_name(run: &Name, index: usize) -> String {
    format!("{run}-{index}")
}

/// Each secret is pinned to its hosts, so that no policy can send it elsewhere.
pub(super) async fn store(client: &Client, run: &Name, keys: &[Key]) -> Result<()> {
    for (index, Key { variable, value, endpoints }) in keys.iter().enumerate() {
        let hosts = endpoints.iter().map(|endpoint| HostPattern::Exactly(endpoint.host.clone())).collect();
        let secret = SecretChange { value: Some(value.clone()), hosts: Some(hosts), source: None };
        let stored = client
            .send::<IgnoredAny>(Method::PUT, &format!("/v1/secrets/{}", secret_name(run, index)), &secret)
            .await;
        stored.with_context(|| format!("cannot use {variable}"))?;
    }
    Ok(())
}

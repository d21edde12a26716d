//! What Porthole knows about coding agents: the hosts that each needs, its keys, and the settings that spare the user
//! its first-start questions.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use porthole_config::address::is_this_machine;
use porthole_config::{Host, HostName};
use serde_json::json;

use crate::cli::context::env_var;

/// From the guest's variables and working folder, makes the (path, contents) of files in the home.
type Settings = fn(&BTreeMap<&str, &str>, &Path) -> Vec<(&'static str, String)>;

pub(super) struct Agent {
    program: &'static str,
    api_host: &'static str,
    /// The variable in which the user can name another endpoint of the API.
    base_url: &'static str,
    /// The variables that may hold the agent's own key. Only the first that is set is used.
    pub(super) keys: &'static [&'static str],
    /// The caller's variables to pass on.
    passed_on: &'static [&'static str],
    env: &'static [(&'static str, &'static str)],
    pub(super) settings: Settings,
}

pub(super) const AGENTS: [Agent; 2] = [
    Agent {
        program: "claude",
        api_host: "api.anthropic.com",
        base_url: "ANTHROPIC_BASE_URL",
        keys: &["ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"],
        passed_on: &["ANTHROPIC_MODEL"],
        // Updates and telemetry would only be refused. Without IS_SANDBOX, root cannot skip the permission prompts.
        env: &[("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"), ("IS_SANDBOX", "1")],
        settings: claude_settings,
    },
    Agent {
        program: "codex",
        api_host: "api.openai.com",
        base_url: "OPENAI_BASE_URL",
        keys: &["CODEX_API_KEY", "OPENAI_API_KEY"],
        passed_on: &[],
        env: &[],
        settings: codex_settings,
    },
];

/// Where an API is.
#[derive(Clone)]
pub(super) struct Endpoint {
    pub(super) host: HostName,
    pub(super) port: u16,
    pub(super) has_tls: bool,
    /// A user's own endpoint may be on the user's own network.
    pub(super) is_custom: bool,
}

impl Endpoint {
    pub(super) fn public(host: HostName) -> Self {
        Self { host, port: 443, has_tls: true, is_custom: false }
    }
}

impl Agent {
    pub(super) fn of(program: &str) -> Option<&'static Self> {
        AGENTS.iter().find(|agent| Path::new(program).ends_with(agent.program))
    }

    pub(super) fn endpoint(&self) -> Result<Endpoint> {
        let Some(url) = env_var(self.base_url) else { return Ok(Endpoint::public(self.api_host.parse()?)) };
        let parse = || {
            let url: http::Uri = url.parse()?;
            let (host, has_tls) = (url.host().context("it has no host")?, url.scheme_str() == Some("https"));
            ensure!(has_tls || url.scheme_str() == Some("http"), "it is not an http or https URL");
            ensure!(!url.to_string().contains('@'), "the guest would see the password in it");
            let advice = "the sandbox reaches APIs by name, and has a loopback of its own; use a name other than localhost";
            let host =
                host.parse::<Host>()?.name().filter(|_| !is_this_machine(host)).context(advice)?.clone();
            Ok(Endpoint {
                host,
                port: url.port_u16().unwrap_or(if has_tls { 443 } else { 80 }),
                has_tls,
                is_custom: true,
            })
        };
        parse().with_context(|| format!("cannot use {}", self.base_url))
    }

    pub(super) fn environment(&self) -> impl Iterator<Item = (&'static str, String)> {
        let passed_on =
            self.passed_on.iter().chain([&self.base_url]).filter_map(|name| Some((*name, env_var(name)?)));
        self.env.iter().map(|(name, value)| (*name, value.to_string())).chain(passed_on)
    }
}

fn claude_settings(variables: &BTreeMap<&str, &str>, folder: &Path) -> Vec<(&'static str, String)> {
    // Claude Code knows a key by its last 20 characters.
    let approved = variables.get("ANTHROPIC_API_KEY").and_then(|key| key.get(key.len().saturating_sub(20)..));
    let state = json!({
        "hasCompletedOnboarding": true,
        "customApiKeyResponses": { "approved": Vec::from_iter(approved), "rejected": [] },
        "projects": { folder.to_string_lossy(): { "hasTrustDialogAccepted": true } },
    });
    vec![(".claude.json", state.to_string())]
}

fn codex_settings(variables: &BTreeMap<&str, &str>, folder: &Path) -> Vec<(&'static str, String)> {
    let folder = folder.to_string_lossy().into_owned();
    // Codex's own sandbox would keep its commands from the hosts that the policy allows.
    let mut config = json!({
        "sandbox_mode": "danger-full-access",
        "check_for_update_on_startup": false,
        "analytics": { "enabled": false },
        "projects": { folder: { "trust_level": "trusted" } },
    });
    if let Some(url) = variables.get("OPENAI_BASE_URL") {
        config["openai_base_url"] = json!(url);
    }
    let key = variables.get("CODEX_API_KEY").or(variables.get("OPENAI_API_KEY"));
    let login = key
        .map(|key| (".codex/auth.json", json!({ "auth_mode": "apikey", "OPENAI_API_KEY": key }).to_string()));
    [(".codex/config.toml", toml::to_string(&config).unwrap_or_default())].into_iter().chain(login).collect()
}

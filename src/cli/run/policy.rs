//! Builds a run's policy: what its agent and its keys need, and what the user has added or accepted.

use std::fs;
use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use http::Method;
use porthole_api::client::Client;
use porthole_api::model::{self, PolicyFile};
use porthole_config::document::Document;
use porthole_config::policy::{self, Mode, Policy};
use porthole_config::{Digest, Name};
use porthole_vmm_agent::file_server::POLICY_FILE;
use serde_json::{Value, json};
use toml::Table;

use super::agents::{Agent, Endpoint};
use super::keys::{GITHUB_GIT, Key, secret_name};
use super::report::notice;
use super::workspace::Workspace;
use crate::cli::context::user_folder;
use crate::config_file::read_document;
use crate::output::escaped;

/// The file name that marks a stored policy as a run's.
pub(super) const FILE: &str = "porthole-run";
/// In the user's folder. It has an empty file for each proposal that the user has accepted.
const ACCEPTED: &str = "accepted-policies";

/// The policy that `--policy` names, or else the folder's proposal if the user accepts it.
pub(super) fn choose(flag: Option<&str>, workspace: &Workspace) -> Result<Table> {
    let proposal = workspace.folder.join(POLICY_FILE);
    match flag {
        Some(flag) => match flag.parse::<Name>().ok().filter(|_| !Path::new(flag).is_file()) {
            Some(name) => Ok(Table::from_iter([("include".into(), vec![name.as_str()].into())])),
            None => read(Path::new(flag)).map(|(table, _)| table),
        },
        None if proposal.is_file() => consider(&proposal),
        None => Ok(Table::new()),
    }
}

/// Also returns what the policy does besides allowing and denying by its own rules and by presets.
fn read(file: &Path) -> Result<(Table, Option<String>)> {
    let mut document = read_document(file)?;
    let mut table: Table = document.parse()?;
    if table.remove("name").is_none() {
        document.text = format!("name = 'unnamed'\n{}", document.text.trim_start_matches('\u{feff}'));
    }
    let first_line = usize::from(document.text.starts_with("name = 'unnamed'"));
    let compiled = Policy::compile_partial(&document, |_| None::<Document>).map_err(|mut diagnostic| {
        diagnostic.line = diagnostic.line.saturating_sub(first_line).max(1);
        diagnostic
    });
    let (policy, _) = compiled?;
    let presets = policy::PRESETS.map(|(name, _)| name);
    let includes = table.get("include").and_then(toml::Value::as_array).into_iter().flatten();
    let stored = includes.filter_map(toml::Value::as_str).find(|name| !presets.contains(name));
    let more = match stored {
        Some(name) => {
            Some(format!("it includes {name:?}, which is none of the presets {}", presets.join(", ")))
        }
        None if policy.mode() == Mode::Audit => Some("it uses audit mode".into()),
        None => policy.injections().next().map(|_| "it uses secrets".into()),
    };
    Ok((table, more))
}

/// A repository is not trusted, so its policy counts only once the user has seen and accepted exactly these rules.
fn consider(file: &Path) -> Result<Table> {
    let Ok((table, more)) = read(file).inspect_err(|error| {
        notice(format!("{POLICY_FILE} is ignored: {}", escaped(&format!("{error:#}"))));
    }) else {
        return Ok(Table::new());
    };
    let alternative = format!("to use it, pass --policy {POLICY_FILE}");
    if let Some(reason) = more {
        notice(format!("{POLICY_FILE} is ignored, because {reason}; {alternative}"));
        return Ok(Table::new());
    }
    let identity = format!("{file:?}\n{table}");
    let record = user_folder()?
        .join(ACCEPTED)
        .join(Digest::from_sha256(digest(&SHA256, identity.as_bytes()).as_ref()).hex());
    if record.exists() || table.is_empty() {
        return Ok(table);
    }
    if !io::stdin().is_terminal() || !io::stderr().is_terminal() {
        notice(format!("{POLICY_FILE} proposes a wider policy, which you have not accepted; {alternative}"));
        return Ok(Table::new());
    }
    notice(format!("{POLICY_FILE} proposes these rules:\n"));
    table.to_string().lines().for_each(|line| eprintln!("    {}", escaped(line)));
    eprint!("\nAccept them for this folder? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    if !["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
        return Ok(Table::new());
    }
    fs::create_dir_all(record.with_file_name(""))
        .and_then(|()| fs::write(record, ""))
        .context("cannot remember the answer")?;
    Ok(table)
}

/// With `--ask`: whatever no rule allows or denies is put to the user.
pub(super) fn ask_by_default(table: &mut Table) {
    table.insert("mode".into(), Mode::Ask.to_string().into());
}

/// Adds the rules of the agent and of the keys to the user's own.
pub(super) fn build(run: &Name, mut table: Table, agent: Option<&Agent>, keys: &[Key]) -> Result<String> {
    let mut add = |kind: &str, rule: Value| {
        let rules = table.entry(kind).or_insert_with(|| toml::Value::Array(Vec::new()));
        rules
            .as_array_mut()
            .with_context(|| format!("`{kind}` is not a list"))?
            .push(toml::Value::try_from(rule)?);
        anyhow::Ok(())
    };
    let allow = |Endpoint { host, port, is_custom, .. }: &Endpoint| json!({ "hosts": [host], "ports": [port], "private": is_custom });
    if let Some(agent) =
        agent.filter(|agent| !keys.iter().any(|key| agent.keys.contains(&key.variable.as_str())))
    {
        add("allow", allow(&agent.endpoint()?))?;
    }
    for (index, Key { variable, endpoints, .. }) in keys.iter().enumerate() {
        for endpoint @ Endpoint { host, port, has_tls, .. } in endpoints {
            // git sends no credentials until it is asked, and has nowhere to find the placeholder.
            let config =
                if host.as_str() == GITHUB_GIT { json!({ "username": "x-access-token" }) } else { json!({}) };
            let secrets = json!({ "key": secret_name(run, index) });
            add("allow", allow(endpoint))?;
            add(
                "inject",
                json!({ "hosts": [host], "ports": [port], "plaintext": !has_tls, "plugin": "api-key", "secrets": secrets, "env": variable, "config": config }),
            )?;
        }
    }
    table.insert("name".into(), run.as_str().into());
    Ok(table.to_string())
}

pub(super) async fn apply(client: &Client, text: String) -> Result<()> {
    let applied: model::Policy =
        client.send(Method::POST, "/v1/policies", &PolicyFile { text, file: Some(FILE.into()) }).await?;
    applied.warnings.into_iter().for_each(notice);
    Ok(())
}

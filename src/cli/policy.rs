//! `porthole policy`: checks, applies and explains egress policies.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use http::Method;
use porthole_api::model::{
    Applied, Ceiling, DryRun, ExplainRequest, Explanation, Learned, Named, NewDryRun, Policy, PolicyFile,
    Revision, Rollback,
};
use porthole_config::Name;
use porthole_config::policy::{self, Outcome};
use porthole_plugin_host::{SHIPPED, shipped};
use serde_json::json;

use super::context::Context;
use super::plugin::local;
use crate::config_file::read_document;
use crate::output::{cells, escaped, table, table_with_headings};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Create or replace a policy, and close the connections that it forbids
    Apply {
        /// The policy file
        file: PathBuf,
        /// Change nothing, and show which logged traffic the policy would deny
        #[arg(long)]
        dry_run: bool,
        /// Do the dry run on this sandbox's traffic, whichever policy the sandbox had
        #[arg(long, value_name = "NAME", requires = "dry_run")]
        sandbox: Option<Name>,
    },
    /// Check a policy file for errors. Needs no running server
    Check {
        /// The policy file
        file: PathBuf,
    },
    /// Show which rule decides a sandbox's request. Exits with 1 if the request is denied, or needs approval
    Explain {
        /// The sandbox
        sandbox: Name,
        /// The destination, such as https://example.com/path, tcp://db.example.com:5432 or udp://203.0.113.9:123
        url: String,
        /// The request's HTTP method
        #[arg(long, value_name = "M")]
        method: Option<String>,
        /// A header of the request
        #[arg(long = "header", short = 'H', value_name = "NAME: VALUE")]
        headers: Vec<String>,
        /// The request's body, which counts as JSON unless a header says otherwise
        #[arg(long, short, value_name = "TEXT")]
        data: Option<String>,
    },
    /// Generate a policy that allows what a sandbox has tried to reach
    Learn {
        /// The sandbox
        sandbox: Name,
    },
    /// Show or set the ceiling: a policy that all sandboxes' traffic must pass as well as their own
    Ceiling {
        /// The policy to use as the ceiling
        policy: Option<Name>,
        /// Remove the ceiling
        #[arg(long, conflicts_with = "policy")]
        none: bool,
    },
    /// List policies
    #[command(visible_alias = "ls")]
    List,
    /// Print a policy's or a preset's source text
    Show {
        /// The policy
        name: Name,
        /// Print this revision instead of the current revision
        #[arg(long, value_name = "N")]
        revision: Option<u32>,
    },
    /// List a policy's revisions
    History {
        /// The policy
        name: Name,
    },
    /// Roll a policy back to its previous revision, or to the given revision
    Rollback {
        /// The policy
        name: Name,
        /// The revision to return to [default: the previous revision]
        revision: Option<u32>,
    },
    /// Print the built-in presets, which policies can include
    Presets,
    /// Delete a policy that is not in use
    #[command(visible_alias = "rm")]
    Delete {
        /// The policy
        name: Name,
    },
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<ExitCode> {
        let (client, output) = (|| context.client(), context.output);
        let path = |name: &Name| format!("/v1/policies/{name}");
        match self {
            Self::Apply { file, dry_run: false, .. } => {
                let document = read_document(&file)?;
                let file = PolicyFile { text: document.text, file: Some(document.file) };
                confirm(context, client()?.send(Method::POST, "/v1/policies", &file).await?)?
            }
            Self::Apply { file, sandbox, .. } => {
                let document = read_document(&file)?;
                let new = NewDryRun { text: document.text, file: Some(document.file), sandbox };
                let outcome: DryRun = client()?.send(Method::POST, "/v1/policy-dry-runs", &new).await?;
                warn(&outcome.warnings);
                warn(outcome.obstacle.as_slice());
                output.show(&outcome, format_dry_run)?
            }
            Self::Check { file } => check(context, &file).await?,
            Self::Explain { sandbox, url, method, headers, data } => {
                let path = format!("/v1/sandboxes/{sandbox}/explain");
                let explanation: Explanation = client()?
                    .send(Method::POST, &path, &ExplainRequest { url, method, headers, body: data })
                    .await?;
                output.show(&explanation, format_explanation)?;
                return Ok(if explanation.allowed { ExitCode::SUCCESS } else { ExitCode::FAILURE });
            }
            Self::Learn { sandbox } => {
                let learned: Learned =
                    context.get(&format!("/v1/sandboxes/{sandbox}/learned-policy")).await?;
                output.show(&learned, |_| &learned.text)?
            }
            Self::Ceiling { policy: None, none: false } => {
                output.show(&context.get("/v1/ceiling").await?, format_ceiling)?
            }
            Self::Ceiling { policy, .. } => {
                let applied = client()?.send(Method::PUT, "/v1/ceiling", &Ceiling { policy }).await?;
                output.confirm(&applied, format_ceiling)?
            }
            Self::List => {
                let policies: Vec<Policy> = context.get("/v1/policies").await?;
                let row = |Policy { name, mode, revision, .. }: &Policy| {
                    cells([name, mode, &revision.revision, &revision.file])
                };
                output.show_table(&policies, ["NAME", "MODE", "REVISION", "FILE"], row)?
            }
            Self::Show { name, revision: None } => {
                match (context.get::<Policy>(&path(&name)).await, policy::preset(&name)) {
                    (Ok(policy), _) => output.show(&policy, |_| &policy.text)?,
                    (Err(_), Some(preset)) => output
                        .show(&json!({ "name": name, "text": preset.text, "preset": true }), |_| {
                            &preset.text
                        })?,
                    (Err(error), None) => return Err(error),
                }
            }
            Self::Show { name, revision: Some(number) } => {
                let file: PolicyFile = context.get(&format!("{}/revisions/{number}", path(&name))).await?;
                output.show(&file, |_| &file.text)?
            }
            Self::History { name } => {
                let revisions: Vec<Revision> = context.get(&(path(&name) + "/revisions")).await?;
                let row =
                    |Revision { revision, file, created_at }: &Revision| cells([revision, created_at, file]);
                output.show_table(&revisions, ["REVISION", "APPLIED", "FILE"], row)?
            }
            Self::Rollback { name, revision } => confirm(
                context,
                client()?.send(Method::POST, &(path(&name) + "/rollback"), &Rollback { revision }).await?,
            )?,
            Self::Presets => {
                let presets = policy::PRESETS.map(|(name, text)| json!({ "name": name, "text": text }));
                output.show(&presets, |_| {
                    policy::PRESETS.map(|(name, text)| format!("# preset/{name}.toml\n{text}")).join("\n")
                })?
            }
            Self::Delete { name } => {
                let deleted = client()?.call(Method::DELETE, &path(&name)).await?;
                output.confirm(&deleted, |_: &Named| format!("the policy {name} is deleted"))?
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Checks a policy without a server. An included policy that is not a preset is read from the same folder.
async fn check(context: &Context, file: &Path) -> Result<()> {
    let read_sibling = |name: &Name| read_document(&file.with_file_name(format!("{name}.toml"))).ok();
    let (policy, mut missing) = policy::Policy::compile_partial(&read_document(file)?, |name| {
        read_sibling(name).filter(|_| policy::preset(name).is_none())
    })?;
    policy.errors().next().map_or(Ok(()), Err)?;
    let mut loaded = HashMap::new();
    for injection in policy.injections() {
        let Some(setup) = &injection.setup else { continue };
        let name = &setup.plugin;
        match shipped(name.as_str()).filter(|_| setup.digest.is_none()) {
            Some(wasm) => {
                let plugin = loaded.entry(name).or_insert_with(|| local::load(wasm).map_err(|error| error.to_string()));
                porthole_plugin_host::validate_injection(&policy, injection, plugin.clone()).await?
            }
            None => missing.push(injection.location.diagnostic(format!(
                "the plugin `{name}` is not a shipped plugin (those are {}), so it must be added first, and its settings are not checked here",
                SHIPPED.map(|(name, _)| name).join(", ")
            ))),
        }
    }

    let warnings: Vec<_> = missing.iter().chain(&policy.warnings()).map(ToString::to_string).collect();
    warn(&warnings);
    context.output.show(&json!({ "name": policy.name(), "warnings": warnings }), |_| match warnings.len() {
        0 => format!("the policy {} is valid", policy.name()),
        _ => format!("the policy {} is valid, but has warnings", policy.name()),
    })
}

fn confirm(context: &Context, applied: Applied<Policy>) -> Result<()> {
    warn(&applied.result.warnings);
    context.output.confirm(&applied, |policy| {
        format!("the policy {} is applied, at revision {}", policy.name, policy.revision.revision)
    })
}

fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
}

fn format_ceiling(ceiling: &Ceiling) -> String {
    let policy = ceiling.policy.as_ref();
    policy.map_or("there is no ceiling".into(), |policy| format!("the ceiling is the policy {policy}"))
}

fn format_explanation(Explanation { event, policy, file, intercepted, plugins, .. }: &Explanation) -> String {
    let verdict = match event.verdict {
        Outcome::Audited => "let through by audit mode".into(),
        Outcome::Asked => "held for approval".into(),
        verdict => verdict.to_string(),
    };
    let fields = [
        ("reason", event.reason.clone()),
        ("policy", policy.as_ref().map(Name::to_string)),
        ("rule", file.as_ref().map(|_| event.rule.clone())),
        ("grant", event.approval.as_ref().map(ToString::to_string)),
        ("address", event.address.map(|address| address.to_string())),
        ("tls", intercepted.then(|| "terminated by the gateway".into())),
    ];
    let fields = fields.into_iter().chain(plugins.iter().map(|plugin| ("plugin", Some(plugin.to_string()))));
    let fields = table(fields.filter_map(|(field, value)| Some([format!("  {field}"), value?])));
    format!("{} is {verdict}\n{fields}", escaped(&event.describe()))
}

fn format_dry_run(DryRun { name, judged, complete, unknown, denied, asked, .. }: &DryRun) -> String {
    let (count, which) =
        (denied.iter().map(|denied| denied.count).sum::<u64>(), if *complete { "" } else { "latest " });
    let mut text = format!(
        "nothing is changed; {name} would deny {count} of the {which}{judged} lookups, connections and requests that passed\n"
    );
    if *judged == 0 {
        text +=
            "no traffic has been logged under this policy: use --sandbox to try it on a sandbox's traffic\n";
    } else if denied.iter().any(|denied| denied.event.verdict == Outcome::Audited) {
        text += "the policy is in audit mode, so what its own rules deny would still pass\n";
    }
    if !asked.is_empty() {
        text +=
            &format!("{} more would wait for approval\n", asked.iter().map(|asked| asked.count).sum::<u64>());
    }
    if *unknown > 0 {
        text +=
            &format!("{unknown} more cannot be evaluated, because the log lacks what a rule would read\n");
    }
    let rows = denied.iter().chain(asked).map(|denied| {
        let sandboxes = match &denied.sandboxes[..] {
            [one] => one.to_string(),
            several => format!("{} sandboxes", several.len()),
        };
        let reason = denied.event.reason.as_deref().unwrap_or_default();
        cells([&denied.count, &sandboxes, &escaped(&denied.event.describe()), &reason])
    });
    let headings = ["COUNT", "SANDBOX", "WHAT", "WHY"];
    if denied.is_empty() && asked.is_empty() { text } else { text + &table_with_headings(headings, rows) }
}

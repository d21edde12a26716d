//! `porthole policy`

use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow};
use clap::Subcommand;
use http::Method;
use porthole_config::Name;
use porthole_control::model::{Applied, Named, Policy, PolicyFile};
use porthole_plugin_host::Plugins;

use super::output::headed;
use super::{Context, read_document};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Create or replace a policy; connections that it forbids are cut
    Apply { file: PathBuf },
    /// Check a policy's file; needs no running server
    Check { file: PathBuf },
    /// List policies
    List,
    /// Print a policy as it was written
    Show { name: Name },
    /// Delete a policy that no sandbox is under
    Delete { name: Name },
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let output = context.output;
        match self {
            Self::Apply { file } => {
                let document = read_document(&file)?;
                let file = PolicyFile { text: document.text, file: Some(document.file) };
                let applied: Applied<Policy> =
                    context.client()?.send(Method::POST, "/v1/policies", &file).await?;
                applied.result.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
                output.confirm(&applied, |policy| format!("the policy {} is applied", policy.name))
            }
            Self::Check { file } => {
                let plugins = Plugins::shipped()
                    .map_err(|error| anyhow!("{error:#}"))
                    .context("cannot start the plugin host")?;
                let policy = porthole_control::vet_policy(&read_document(&file)?, &plugins).await?;
                output.show(&Named { name: policy.name().clone() }, |policy| {
                    format!("the policy {} is sound", policy.name)
                })
            }
            Self::List => output.show(
                &context.client()?.call(Method::GET, "/v1/policies").await?,
                |policies: &Vec<Policy>| {
                    headed(
                        ["NAME", "FILE"],
                        policies.iter().map(|policy| [policy.name.to_string(), policy.file.clone()]),
                    )
                },
            ),
            Self::Show { name } => {
                let policy = context.client()?.call(Method::GET, &format!("/v1/policies/{name}")).await?;
                output.show(&policy, |policy: &Policy| policy.text.clone())
            }
            Self::Delete { name } => {
                let deleted = context.client()?.call(Method::DELETE, &format!("/v1/policies/{name}")).await?;
                output.confirm(&deleted, |_: &Named| format!("the policy {name} is deleted"))
            }
        }
    }
}

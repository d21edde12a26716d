//! `porthole plugin`: adds, lists and deletes plugins.

pub(super) mod local;
mod new;
mod test;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, Result};
use clap::Subcommand;
use http::Method;
use porthole_api::model::{Named, PluginInfo};
use porthole_config::Name;

use super::context::Context;
use crate::output::with_spinner;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Add or replace a plugin. The next request uses the new plugin
    Add {
        /// A WebAssembly component
        file: PathBuf,
        /// The name that policies use for the plugin [default: the file's name]
        #[arg(long)]
        name: Option<Name>,
    },
    /// List plugins, with their digests
    #[command(visible_alias = "ls")]
    List,
    /// Delete a plugin that is not in use
    #[command(visible_alias = "rm")]
    Delete {
        /// The plugin
        name: Name,
    },
    /// Create a project folder with a working example plugin
    New(new::New),
    /// Run a plugin on a sample request. Needs no running server
    Test(Box<test::Test>),
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<ExitCode> {
        let output = context.output;
        match self {
            Self::Add { file, name } => {
                let (client, name) = (context.client()?, name.map_or_else(|| name_of(&file), Ok)?);
                let request = client.add_plugin(&name, local::read(&file)?);
                let added = with_spinner(format!("compiling {name}"), request).await?;
                let digest = &added.result.digest;
                output.confirm(&added, |_| format!("the plugin {name} is added, with digest {digest}"))?
            }
            Self::List => {
                let plugins: Vec<PluginInfo> = context.get("/v1/plugins").await?;
                let row = |PluginInfo { name, digest, added_at, current, .. }: &PluginInfo| {
                    let added = added_at.map_or("shipped".into(), |time| time.to_string());
                    [name.to_string(), digest.to_string(), added + if *current { "" } else { ", replaced" }]
                };
                output.show_table(&plugins, ["NAME", "DIGEST", "ADDED"], row)?
            }
            Self::Delete { name } => {
                let deleted = context.client()?.call(Method::DELETE, &format!("/v1/plugins/{name}")).await?;
                output.confirm(&deleted, |_: &Named| format!("the plugin {name} is deleted"))?
            }
            Self::New(new) => new.run(output)?,
            Self::Test(test) => return test.run(output).await,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Derives a plugin's name from its file name. Cargo turns a crate's hyphens into underscores, so this undoes that.
fn name_of(file: &Path) -> Result<Name> {
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    stem.replace('_', "-").parse().context("give the plugin a name with --name")
}

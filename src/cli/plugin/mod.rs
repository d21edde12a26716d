//! `porthole plugin`

mod new;
mod trial;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, Result};
use clap::Subcommand;
use http::Method;
use porthole_api::model::{Named, PluginInfo};
use porthole_config::Name;
use porthole_plugin_host::{Plugin, Runtime};

use super::Context;
use super::output::{headed, waiting};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Add or replace a plugin; the next request uses it
    Add {
        /// A wasm component
        file: PathBuf,
        /// What policies call it [default: the file's name]
        #[arg(long)]
        name: Option<Name>,
    },
    /// List plugins, with their digests
    List,
    /// Delete a plugin that nothing uses
    Delete { name: Name },
    /// Make a folder with a working plugin to start from
    New(new::New),
    /// Run a plugin on a sample request; needs no running server
    Test(Box<trial::Trial>),
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<ExitCode> {
        let output = context.output;
        match self {
            Self::Add { file, name } => {
                let (client, name) = (context.client()?, name.map_or_else(|| name_of(&file), Ok)?);
                let added =
                    waiting(format!("compiling {name}"), client.add_plugin(&name, read(&file)?)).await?;
                output.confirm(&added, |plugin| format!("the plugin {name} is {}", plugin.digest))?
            }
            Self::List => {
                let plugins: Vec<PluginInfo> = context.client()?.call(Method::GET, "/v1/plugins").await?;
                let row = |PluginInfo { name, digest, added_at, current, .. }: &PluginInfo| {
                    let added = added_at.map_or("shipped".into(), |time| time.to_string());
                    [name.to_string(), digest.to_string(), added + if *current { "" } else { ", replaced" }]
                };
                output.show(&plugins, |_| headed(["NAME", "DIGEST", "ADDED"], plugins.iter().map(row)))?
            }
            Self::Delete { name } => {
                let deleted = context.client()?.call(Method::DELETE, &format!("/v1/plugins/{name}")).await?;
                output.confirm(&deleted, |_: &Named| format!("the plugin {name} is deleted"))?
            }
            Self::New(new) => new.run(output)?,
            Self::Test(trial) => return trial.run(output).await,
        }
        Ok(ExitCode::SUCCESS)
    }
}

pub(super) fn load(wasm: &[u8]) -> Result<Plugin, porthole_plugin_host::Error> {
    let runtime = Runtime::get()?;
    runtime.load(&runtime.compile(wasm)?)
}

/// Reads a plugin's settings as they stand in a policy, or as JSON.
pub(super) fn config(text: &str) -> Result<serde_json::Map<String, serde_json::Value>, String> {
    #[derive(serde::Deserialize)]
    struct Line {
        config: serde_json::Map<String, serde_json::Value>,
    }

    serde_json::from_str(text).or_else(|_| {
        let document =
            porthole_config::document::Document { file: String::new(), text: format!("config = {text}") };
        document
            .parse()
            .map(|line: Line| line.config)
            .map_err(|fault| format!("{}; write it as '{{ key = \"value\" }}'", fault.message))
    })
}

fn read(file: &Path) -> Result<Vec<u8>> {
    std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))
}

/// Cargo writes a crate's hyphens as underscores.
fn name_of(file: &Path) -> Result<Name> {
    file.file_stem()
        .unwrap_or_default()
        .to_string_lossy()
        .replace('_', "-")
        .parse()
        .context("give the plugin a name with --name")
}

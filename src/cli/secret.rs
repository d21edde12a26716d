//! `porthole secret` and `master-key`: secrets, and the key that encrypts them.

use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::{ArgGroup, Args, Subcommand};
use http::Method;
use porthole_api::model::{Named, Reencrypted, SecretChange, SecretInfo, Source};
use porthole_config::{HostPattern, Name, Period, Secret};

use super::context::Context;
use crate::config_file::MAX_FILE_BYTES;
use crate::output::or_dash;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Set a secret from standard input, a file or a command. A byte order mark and a final newline are removed
    Set(Set),
    /// Restrict a secret to certain hosts, whatever any policy says
    Pin {
        /// The secret
        name: Name,
        /// The hosts that may receive the secret
        #[arg(required = true)]
        hosts: Vec<HostPattern>,
    },
    /// Remove a secret's pins, so that policies may send the secret to any host
    Unpin {
        /// The secret
        name: Name,
    },
    /// List secrets, without their values
    #[command(visible_alias = "ls")]
    List,
    /// Delete a secret
    #[command(visible_alias = "rm")]
    Delete {
        /// The secret
        name: Name,
    },
}

#[derive(Args)]
#[command(group = ArgGroup::new("source").args(["file", "command"]))]
pub(super) struct Set {
    /// The secret's name
    name: Name,
    /// Pin the secret to these hosts. Without this flag, existing pins are kept
    #[arg(long = "host", value_name = "HOST", value_delimiter = ',')]
    hosts: Vec<HostPattern>,
    /// Have control read the value from this file, and reread the file for changes
    #[arg(long)]
    file: Option<PathBuf>,
    /// How often to reread the file or rerun the command [default: 1s for a file, 5m for a command]
    #[arg(long, value_name = "DURATION", requires = "source")]
    refresh: Option<Period>,
    /// Have control run this command, and use its output as the value
    #[arg(last = true)]
    command: Vec<String>,
}

#[derive(Subcommand)]
pub(super) enum MasterKey {
    /// Re-encrypt the store's secrets with a new master key
    Rotate,
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, output) = (context.client()?, context.output);
        let pinned = |hosts| SecretChange { hosts: Some(hosts), ..SecretChange::default() };
        let (name, change, done) = match self {
            Self::Set(Set { name, hosts, file, refresh, command }) => {
                let file = file.map(std::path::absolute).transpose()?;
                let source =
                    (file.is_some() || !command.is_empty()).then_some(Source { file, command, refresh });
                let value = source.is_none().then(read_value).transpose()?;
                let hosts = Some(hosts).filter(|hosts| !hosts.is_empty());
                (name, SecretChange { value, source, hosts }, "set")
            }
            Self::Pin { name, hosts } => (name, pinned(hosts), "pinned"),
            Self::Unpin { name } => (name, pinned(Vec::new()), "no longer pinned"),
            Self::List => {
                let secrets: Vec<SecretInfo> = client.call(Method::GET, "/v1/secrets").await?;
                return output.show_table(&secrets, ["NAME", "UPDATED", "PINNED TO", "SOURCE"], row);
            }
            Self::Delete { name } => {
                let deleted = client.call(Method::DELETE, &format!("/v1/secrets/{name}")).await?;
                return output.confirm(&deleted, |_: &Named| format!("the secret {name} is deleted"));
            }
        };
        let changed = client.send(Method::PUT, &format!("/v1/secrets/{name}"), &change).await?;
        output.confirm(&changed, |_: &Named| format!("the secret {name} is {done}"))
    }
}

impl MasterKey {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        context.output.show(&context.client()?.call(Method::POST, "/v1/master-key").await?, |Reencrypted { values }| {
            format!("{values} values are encrypted with a new master key; back up the new key, and keep the old key only with old backups")
        })
    }
}

fn row(SecretInfo { name, updated_at, hosts, source, failure }: &SecretInfo) -> [String; 4] {
    let hosts = hosts.iter().map(HostPattern::to_string).reduce(|all, host| format!("{all} {host}"));
    let source = source.as_ref().map(|Source { file, command, .. }| {
        let program = || command.first().cloned().unwrap_or_default();
        let place = file.as_ref().map_or_else(program, |file| file.display().to_string());
        let failure = failure.as_ref().map(|failure| format!(", failing: {failure}"));
        format!("{}{}", place.escape_debug(), failure.unwrap_or_default())
    });
    [name.to_string(), updated_at.to_string(), or_dash(hosts), or_dash(source)]
}

fn read_value() -> Result<Secret> {
    if io::stdin().is_terminal() {
        eprintln!("Type the value, then Enter and Ctrl-D.");
    }
    let value = io::read_to_string(io::stdin().take(MAX_FILE_BYTES));
    value.map(Secret::from_line).context("cannot read the value as UTF-8 text")
}

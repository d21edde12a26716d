//! `porthole secret` and `porthole master-key`

use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::{ArgGroup, Args, Subcommand};
use http::Method;
use porthole_api::model::{Named, Resealed, SecretChange, SecretInfo, Source};
use porthole_config::{HostPattern, Name, Period, Secret};

use super::Context;
use super::output::{headed, or_dash};
use crate::document::MAX_FILE_BYTES;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Set a secret from standard input, a file or a command, less one final newline
    Set(Set),
    /// Keep a secret to these hosts, whatever any policy says
    Pin {
        name: Name,
        #[arg(required = true)]
        hosts: Vec<HostPattern>,
    },
    /// Let policies send a secret anywhere again
    Unpin { name: Name },
    /// List secrets, without their values
    List,
    /// Delete a secret
    Delete { name: Name },
}

#[derive(Args)]
#[command(group = ArgGroup::new("source").args(["file", "command"]))]
pub(super) struct Set {
    name: Name,
    /// Pin it to this host; pins that it has stay unless this is given
    #[arg(long = "host", value_name = "HOST", value_delimiter = ',')]
    hosts: Vec<HostPattern>,
    /// Have control read it from this file, and again as that changes
    #[arg(long)]
    file: Option<PathBuf>,
    /// How often to read or run again [default: 1s for a file, 5m for a command]
    #[arg(long, value_name = "DURATION", requires = "source")]
    refresh: Option<Period>,
    /// Have control run this, and take what it prints
    #[arg(last = true)]
    command: Vec<String>,
}

#[derive(Subcommand)]
pub(super) enum MasterKey {
    /// Seal everything in the store with a new key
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
                (
                    name,
                    SecretChange { value, source, hosts: Some(hosts).filter(|hosts| !hosts.is_empty()) },
                    "set",
                )
            }
            Self::Pin { name, hosts } => (name, pinned(hosts), "pinned"),
            Self::Unpin { name } => (name, pinned(Vec::new()), "no longer pinned"),
            Self::List => {
                let secrets: Vec<SecretInfo> = client.call(Method::GET, "/v1/secrets").await?;
                return output.show(&secrets, |_| {
                    headed(["NAME", "UPDATED", "PINNED TO", "SOURCE"], secrets.iter().map(row))
                });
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
        context.output.show(&context.client()?.call(Method::POST, "/v1/master-key").await?, |Resealed { values }| {
            format!("{values} values are sealed with a new master key; back it up, and keep the old one only with old backups")
        })
    }
}

fn row(SecretInfo { name, updated_at, hosts, source, failure }: &SecretInfo) -> [String; 4] {
    let hosts = hosts.iter().map(HostPattern::to_string).reduce(|all, host| format!("{all} {host}"));
    let source = source.as_ref().map(|Source { file, command, .. }| {
        let place = file
            .as_ref()
            .map_or_else(|| command.first().cloned().unwrap_or_default(), |file| file.display().to_string());
        format!(
            "{}{}",
            place.escape_debug(),
            failure.as_ref().map(|failure| format!(", failing: {failure}")).unwrap_or_default()
        )
    });
    [name.to_string(), updated_at.to_string(), or_dash(hosts), or_dash(source)]
}

fn read_value() -> Result<Secret> {
    if io::stdin().is_terminal() {
        eprintln!("Type the value, then Enter and Ctrl-D.");
    }
    let mut value = String::new();
    io::stdin()
        .take(MAX_FILE_BYTES)
        .read_to_string(&mut value)
        .context("cannot read the value as UTF-8 text")?;
    Ok(Secret::from_line(value))
}

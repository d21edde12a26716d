//! `porthole secret`

use std::io::{self, IsTerminal, Read};

use anyhow::{Context as _, Result};
use clap::Subcommand;
use http::Method;
use porthole_config::{Name, Secret};
use porthole_control::model::{Named, SecretInfo, SecretValue};

use super::output::headed;
use super::{Context, MAX_FILE_BYTES};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Set a secret from standard input, less one final newline
    Set { name: Name },
    /// List the names of secrets
    List,
    /// Delete a secret
    Delete { name: Name },
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, output) = (context.client()?, context.output);
        match self {
            Self::Set { name } => {
                let set = client
                    .send(Method::PUT, &format!("/v1/secrets/{name}"), &SecretValue { value: read_value()? })
                    .await?;
                output.confirm(&set, |_: &Named| format!("the secret {name} is set"))
            }
            Self::List => {
                output.show(&client.call(Method::GET, "/v1/secrets").await?, |secrets: &Vec<SecretInfo>| {
                    headed(
                        ["NAME", "UPDATED"],
                        secrets.iter().map(|secret| [secret.name.to_string(), secret.updated_at.to_string()]),
                    )
                })
            }
            Self::Delete { name } => {
                let deleted = client.call(Method::DELETE, &format!("/v1/secrets/{name}")).await?;
                output.confirm(&deleted, |_: &Named| format!("the secret {name} is deleted"))
            }
        }
    }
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
    let newline = ["\r\n", "\n"].into_iter().find(|newline| value.ends_with(newline)).unwrap_or_default();
    value.truncate(value.len() - newline.len());
    Ok(Secret::new(value))
}

//! `porthole ssh-key`: the SSH keys that may log in to a sandbox.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Subcommand;
use http::Method;
use porthole_api::model::{Named, NewSshKey, SshKey};
use porthole_config::Name;

use super::context::Context;
use crate::config_file::read_document;
use crate::output::escaped;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Let a public key log in to a sandbox. The SSH user name is the sandbox's name
    Add {
        /// The sandbox
        name: Name,
        /// A public key file, such as ~/.ssh/id_ed25519.pub
        file: PathBuf,
    },
    /// List a sandbox's SSH keys
    #[command(visible_alias = "ls")]
    List {
        /// The sandbox
        name: Name,
    },
    /// Remove an SSH key and close its connections
    Remove {
        /// The sandbox
        name: Name,
        /// The key's fingerprint, as `porthole ssh-key list` shows it
        fingerprint: String,
    },
    /// Print Porthole's SSH host key, for known_hosts
    Host,
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, output) = (context.client()?, context.output);
        let path = |name: &Name| format!("/v1/sandboxes/{name}/ssh-keys");
        match self {
            Self::Add { name, file } => {
                let key = read_document(&file)?.text;
                let is_private = key.contains("PRIVATE KEY");
                ensure!(!is_private, "{} is a private key: name its .pub file", file.display());
                let added = client.send(Method::POST, &path(&name), &NewSshKey { key }).await?;
                output.confirm(&added, |key: &SshKey| format!("{} may log in to {name}", key.fingerprint))
            }
            Self::List { name } => {
                let keys: Vec<SshKey> = client.call(Method::GET, &path(&name)).await?;
                let comment = |key: &SshKey| escaped(key.key.splitn(3, ' ').nth(2).unwrap_or_default());
                let row = |key: &SshKey| [key.fingerprint.clone(), comment(key)];
                output.show_table(&keys, ["FINGERPRINT", "COMMENT"], row)
            }
            Self::Remove { name, fingerprint } => {
                let escaped: String = form_urlencoded::byte_serialize(fingerprint.as_bytes()).collect();
                let removed = client.call(Method::DELETE, &format!("{}/{escaped}", path(&name))).await?;
                output.confirm(&removed, |_: &Named| format!("the key is removed from {name}"))
            }
            Self::Host => output
                .show(&client.call(Method::GET, "/v1/ssh-host-key").await?, |key: &SshKey| key.key.clone()),
        }
    }
}

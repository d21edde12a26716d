//! `porthole snapshot`

use anyhow::Result;
use clap::Subcommand;
use http::Method;
use porthole_api::model::{Named, NewSnapshot, Snapshot};
use porthole_config::Name;

use super::Context;
use super::output::{headed, waiting};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Keep a VM's memory and disk as they are now; `sandbox create --snapshot` goes on from there
    Create {
        sandbox: Name,
        /// The snapshot's
        name: Name,
    },
    /// List snapshots
    List,
    /// Delete a snapshot; sandboxes that were made from it stay
    Delete { name: Name },
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, output) = (context.client()?, context.output);
        match self {
            Self::Create { sandbox, name } => {
                let (message, new) = (format!("copying {sandbox}"), NewSnapshot { name, sandbox });
                let taken: Snapshot =
                    waiting(message, client.send(Method::POST, "/v1/snapshots", &new)).await?;
                output.show(&taken, |_| format!("the snapshot {} is taken", taken.name))
            }
            Self::List => {
                let all: Vec<Snapshot> = client.call(Method::GET, "/v1/snapshots").await?;
                let rows = all
                    .iter()
                    .map(|one| [one.name.to_string(), one.sandbox.to_string(), one.created_at.to_string()]);
                output.show(&all, |_| headed(["NAME", "OF", "CREATED"], rows))
            }
            Self::Delete { name } => {
                let deleted = client.call(Method::DELETE, &format!("/v1/snapshots/{name}")).await?;
                output.confirm(&deleted, |_: &Named| format!("the snapshot {name} is deleted"))
            }
        }
    }
}

//! `porthole snapshot`: creates, lists and deletes snapshots of VMs.

use anyhow::Result;
use clap::Subcommand;
use http::Method;
use porthole_api::model::{Named, NewSnapshot, Snapshot};
use porthole_config::Name;

use super::context::Context;
use crate::output::{cells, with_spinner};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Save a VM's current memory and disk. `sandbox create --snapshot` starts a sandbox from the snapshot
    Create {
        /// The VM sandbox to save
        sandbox: Name,
        /// A name for the snapshot
        name: Name,
    },
    /// List snapshots
    #[command(visible_alias = "ls")]
    List,
    /// Delete a snapshot. Sandboxes that were created from it are not affected
    #[command(visible_alias = "rm")]
    Delete {
        /// The snapshot
        name: Name,
    },
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, output) = (context.client()?, context.output);
        match self {
            Self::Create { sandbox, name } => {
                let (message, new) = (format!("copying {sandbox}"), NewSnapshot { name, sandbox });
                let taken: Snapshot =
                    with_spinner(message, client.send(Method::POST, "/v1/snapshots", &new)).await?;
                output.show(&taken, |_| format!("the snapshot {} is taken", taken.name))
            }
            Self::List => {
                let all: Vec<Snapshot> = client.call(Method::GET, "/v1/snapshots").await?;
                let row = |Snapshot { name, sandbox, host, archived, created_at }: &Snapshot| {
                    let places = host.iter().map(Name::as_str).chain(archived.then_some("the archive"));
                    cells([name, sandbox, created_at, &Vec::from_iter(places).join(", ")])
                };
                output.show_table(&all, ["NAME", "OF", "CREATED", "KEPT ON"], row)
            }
            Self::Delete { name } => {
                let deleted = client.call(Method::DELETE, &format!("/v1/snapshots/{name}")).await?;
                output.confirm(&deleted, |_: &Named| format!("the snapshot {name} is deleted"))
            }
        }
    }
}

//! `porthole host` and `porthole join`

use std::io;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use http::Method;
use porthole_api::model::{Drained, JoinToken, Machine, MachineChange, Named, NewMachine};
use porthole_config::settings::MachineRole;
use porthole_config::{Name, Period};

use super::output::{headed, or_dash, pairs, waiting};
use super::values::{changes, pair};
use super::{Context, as_in_json};
use crate::daemon;

#[derive(Subcommand)]
pub(super) enum Command {
    /// List the machines, whichever roles they run
    List,
    /// Print the one-time token with which a machine joins
    Invite {
        name: Name,
        /// Of control, edge and host
        #[arg(long, value_delimiter = ',', default_value = "host", value_parser = as_in_json::<MachineRole>)]
        roles: Vec<MachineRole>,
        /// A label that sandboxes can ask for
        #[arg(long = "label", value_name = "K=V", value_parser = pair::<String, String>)]
        labels: Vec<(String, String)>,
        /// For how long the token holds [default: 1h]
        #[arg(long, value_name = "DUR")]
        ttl: Option<Period>,
    },
    /// Change a host's labels
    Set {
        name: Name,
        #[arg(long = "label", value_name = "K=V", value_parser = pair::<String, String>)]
        labels: Vec<(String, String)>,
        #[arg(long, value_name = "K")]
        remove_label: Vec<String>,
    },
    /// Give a host no further sandboxes, and move those that it has
    Drain { name: Name },
    /// Give a host that was drained sandboxes again
    Resume { name: Name },
    /// Remove a machine for good
    Remove {
        name: Name,
        /// Give up the disks of its sandboxes, which then start afresh on other hosts. Switch the machine off first
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
pub(super) struct Join {
    /// What `porthole host invite` printed [default: standard input]
    token: Option<String>,
    /// The settings, with the table [cluster]
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, output) = (context.client()?, context.output);
        let change = async |name, change: MachineChange| {
            let changed: Machine = client.send(Method::PATCH, &format!("/v1/hosts/{name}"), &change).await?;
            output.show(&changed, |_| list(std::slice::from_ref(&changed)))
        };
        match self {
            Self::List => {
                output.show(&client.call(Method::GET, "/v1/hosts").await?, |all: &Vec<_>| list(all))
            }
            Self::Invite { name, roles, labels, ttl } => {
                let new = NewMachine {
                    name,
                    roles: roles.into_iter().collect(),
                    labels: labels.into_iter().collect(),
                    ttl,
                };
                let invited: JoinToken = client.send(Method::POST, "/v1/hosts", &new).await?;
                output.show(&invited, |_| &invited.token)
            }
            Self::Set { name, labels, remove_label } => {
                change(name, MachineChange { labels: changes(remove_label, labels), draining: None }).await
            }
            Self::Resume { name } => {
                change(name, MachineChange { draining: Some(false), ..MachineChange::default() }).await
            }
            Self::Drain { name } => {
                let path = format!("/v1/hosts/{name}/drain");
                let drained: Drained =
                    waiting(format!("draining {name}"), client.call(Method::POST, &path)).await?;
                let left = String::from_iter(
                    drained.left.iter().map(|(sandbox, reason)| format!("\n{sandbox}: {reason}")),
                );
                output.show(&drained, |_| format!("sandboxes moved: {}{left}", drained.moved))?;
                ensure!(drained.left.is_empty(), "{name} still has sandboxes or snapshots");
                Ok(())
            }
            Self::Remove { name, force } => {
                let removed = client.call(Method::DELETE, &format!("/v1/hosts/{name}?force={force}")).await?;
                output.confirm(&removed, |_: &Named| format!("{name} is removed"))
            }
        }
    }
}

impl Join {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let settings = daemon::load_settings(Some(&self.config))?;
        let token = self.token.map_or_else(|| io::read_to_string(io::stdin()), Ok)?.parse()?;
        let joined = Named { name: daemon::join(&context.state, &settings, token).await? };
        context.output.show(&joined, |_| {
            format!("this machine is {}; now start `porthole up` with these settings", joined.name)
        })
    }
}

fn list(machines: &[Machine]) -> String {
    let row = |machine: &Machine| {
        let states = [
            (true, if machine.ready { "ready" } else { "away" }),
            (machine.draining, "draining"),
            (machine.in_office, "in office"),
        ];
        let memory = machine
            .memory_bytes_used
            .zip(machine.memory_bytes)
            .map(|(used, all)| format!("{} of {} MiB", used >> 20, all >> 20));
        [
            machine.name.to_string(),
            Vec::from_iter(machine.roles.iter().map(MachineRole::to_string)).join(","),
            Vec::from_iter(states.into_iter().filter_map(|(is_so, state)| is_so.then_some(state))).join(", "),
            or_dash(machine.address),
            or_dash(machine.sandboxes),
            or_dash(memory),
            pairs(&machine.labels),
        ]
    };
    headed(["NAME", "ROLES", "STATE", "ADDRESS", "SANDBOXES", "MEMORY", "LABELS"], machines.iter().map(row))
}

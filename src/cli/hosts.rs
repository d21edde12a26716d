//! `porthole host` and `join`: the machines of a cluster.

use std::io;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use http::Method;
use porthole_api::model::{Drained, JoinToken, Machine, MachineChange, Named, NewMachine};
use porthole_config::settings::MachineRole;
use porthole_config::{Name, Period};

use super::context::Context;
use crate::config_file::load_settings;
use crate::daemon::offline;
use crate::flag_values::{map_patch, parse_enum, parse_pair};
use crate::output::{joined, or_dash, pairs, table_with_headings, with_spinner};

#[derive(Subcommand)]
pub(super) enum Command {
    /// List all machines of the cluster
    #[command(visible_alias = "ls")]
    List,
    /// Print a one-time token with which a new machine joins the cluster
    Invite {
        /// A name for the machine
        name: Name,
        /// The machine's roles: any of control, edge and host, separated by commas
        #[arg(long, value_delimiter = ',', default_value = "host", value_parser = parse_enum::<MachineRole>)]
        roles: Vec<MachineRole>,
        /// Give the host a label, which sandboxes can require with --host-label
        #[arg(long = "label", value_name = "K=V", value_parser = parse_pair::<String, String>)]
        labels: Vec<(String, String)>,
        /// How long the token is valid [default: 1h]
        #[arg(long, value_name = "DUR")]
        ttl: Option<Period>,
    },
    /// Change a host's labels
    Set {
        /// The host
        name: Name,
        /// Add or change a label
        #[arg(long = "label", value_name = "K=V", value_parser = parse_pair::<String, String>)]
        labels: Vec<(String, String)>,
        /// Remove a label
        #[arg(long, value_name = "K")]
        remove_label: Vec<String>,
    },
    /// Stop placing sandboxes on a host, and migrate its sandboxes to other hosts
    Drain {
        /// The host
        name: Name,
    },
    /// Place sandboxes on a drained host again
    Resume {
        /// The host
        name: Name,
    },
    /// Permanently remove a machine from the cluster
    Remove {
        /// The machine
        name: Name,
        /// Abandon its sandboxes' disks; the sandboxes start afresh on other hosts. Power the machine off first
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
pub(super) struct Join {
    /// The token from `porthole host invite` [default: read from standard input]
    token: Option<String>,
    /// This machine's settings file, which must have a [cluster] table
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
                let (roles, labels) = (roles.into_iter().collect(), labels.into_iter().collect());
                let new = NewMachine { name, roles, labels, ttl };
                let invited: JoinToken = client.send(Method::POST, "/v1/hosts", &new).await?;
                output.show(&invited, |_| &invited.token)
            }
            Self::Set { name, labels, remove_label } => {
                change(name, MachineChange { labels: map_patch(remove_label, labels), draining: None }).await
            }
            Self::Resume { name } => {
                change(name, MachineChange { draining: Some(false), ..MachineChange::default() }).await
            }
            Self::Drain { name } => {
                let path = format!("/v1/hosts/{name}/drain");
                let drained: Drained =
                    with_spinner(format!("draining {name}"), client.call(Method::POST, &path)).await?;
                let left = drained.left.iter().map(|(sandbox, reason)| format!("\n{sandbox}: {reason}"));
                let left = String::from_iter(left);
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
        let settings = load_settings(Some(&self.config))?;
        let token = self.token.map_or_else(|| io::read_to_string(io::stdin()), Ok)?.parse()?;
        let name = offline::join(&context.state, &settings, token).await?;
        context.output.show(&Named { name }, |Named { name }| {
            format!("this machine has joined as {name}; now start `porthole up` with these settings, or the service")
        })
    }
}

fn list(machines: &[Machine]) -> String {
    let row = |machine: &Machine| {
        let states = [
            (true, if machine.ready { "ready" } else { "not ready" }),
            (machine.draining, "draining"),
            (machine.is_leader, "leader"),
        ];
        let memory = machine.memory_bytes_used.zip(machine.memory_bytes);
        let memory = memory.map(|(used, all)| format!("{} of {} MiB", used >> 20, all >> 20));
        [
            machine.name.to_string(),
            joined(&machine.roles, ","),
            joined(states.into_iter().filter_map(|(applies, state)| applies.then_some(state)), ", "),
            or_dash(machine.address),
            or_dash(machine.sandboxes),
            or_dash(memory),
            pairs(&machine.labels),
        ]
    };
    let headings = ["NAME", "ROLES", "STATE", "ADDRESS", "SANDBOXES", "MEMORY", "LABELS"];
    table_with_headings(headings, machines.iter().map(row))
}

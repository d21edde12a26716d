//! `porthole sandbox`

mod flags;
mod show;

use anyhow::Result;
use clap::{Args, Subcommand};
use http::Method;
use porthole_api::client::Client;
use porthole_api::model::{
    Forks, Move, Named, NewLease, PAGE_OF_SANDBOXES, Sandbox, Selected, Selection, StateChange,
};
use porthole_config::lifecycle::{Goal, Lease, State};
use porthole_config::{Name, Period};

use self::flags::{Create, Fork, Set};
use self::show::{details, list, summary};
use super::output::{or_dash, waiting};
use super::values::pair;
use super::{Context, as_in_json};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Create a sandbox and start it
    Create(Create),
    /// List sandboxes
    List {
        /// Only those that have this label
        #[arg(long = "label", value_name = "K=V", value_parser = pair::<String, String>)]
        labels: Vec<(String, String)>,
        /// Only those in this state
        #[arg(long, value_parser = as_in_json::<State>)]
        state: Option<State>,
    },
    /// Show a sandbox
    Show { name: Name },
    /// Print what a sandbox's command has written, and its exit status if it has ended
    Output { name: Name },
    /// Change a sandbox's policy, labels, variables, secrets, resources or timers
    Set(Set),
    /// Freeze a sandbox, with its memory; a request wakes it
    Pause { name: Name },
    /// Put a sandbox's memory on disk; a request wakes it
    Hibernate { name: Name },
    /// Let a paused or hibernated sandbox run again
    Resume { name: Name },
    /// End a sandbox's processes and keep its disk; a request starts it
    Stop { name: Name },
    /// Start a stopped sandbox
    Start { name: Name },
    /// Make children of a VM, with its memory and disk as they are now
    Fork(Fork),
    /// Carry a VM to another host, or bind an external sandbox to one
    Move {
        name: Name,
        /// The least full of those that fit, unless one is named
        host: Option<Name>,
    },
    /// Hibernate a VM and put it in the archive; a request wakes it on any host
    Archive { name: Name },
    /// Say what the platform has done to an external sandbox by itself; no hook is called
    Report {
        name: Name,
        /// running, paused, hibernated, or gone, which is stopped
        #[arg(value_parser = as_in_json::<Goal>)]
        state: Goal,
    },
    /// Keep a sandbox in use for a while
    Lease {
        name: Name,
        /// The lease's name; taking it again renews it
        #[arg(default_value = "default")]
        lease: Name,
        /// For how long, up to 1d
        #[arg(long, value_name = "DUR", required_unless_present = "end")]
        ttl: Option<Period>,
        /// Give it up
        #[arg(long, conflicts_with = "ttl")]
        end: bool,
    },
    /// Delete a sandbox, with its disk, URLs and tokens
    Delete { name: Name },
    /// Cut all traffic in and out, and keep the memory; nothing wakes it
    Quarantine(Select),
    /// End a quarantine
    Release(Select),
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(super) struct Select {
    name: Option<Name>,
    /// All that have this label
    #[arg(long = "label", value_name = "K=V", value_parser = pair::<String, String>)]
    labels: Vec<(String, String)>,
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, output) = (context.client()?, context.output);
        let path = |name: &Name| format!("/v1/sandboxes/{name}");
        let reach = async |name: Name, state| {
            let (path, change) = (path(&name) + "/state", StateChange { state, reported: false });
            output.show(
                &waiting(format!("waiting for {name}"), client.send(Method::PUT, &path, &change)).await?,
                summary,
            )
        };
        match self {
            Self::Create(create) => {
                let new = create.into_request()?;
                let created = waiting(
                    format!("starting {}", new.name),
                    client.send(Method::POST, "/v1/sandboxes", &new),
                );
                output.confirm(
                    &created.await?,
                    |new: &Sandbox| if new.slot.is_some() { details(new) } else { summary(new) },
                )
            }
            Self::Fork(fork) => {
                let (message, path, new) =
                    (format!("forking {}", fork.name), path(&fork.name) + "/forks", fork.into_request());
                let forked = waiting(message, client.send(Method::POST, &path, &new)).await?;
                output.confirm(&forked, |forks: &Forks| {
                    Vec::from_iter(forks.sandboxes.iter().map(summary)).join("\n")
                })
            }
            Self::Move { name, host } => {
                let (path, request) = (path(&name) + "/host", Move { host });
                let moved: Sandbox =
                    waiting(format!("moving {name}"), client.send(Method::PUT, &path, &request)).await?;
                let place = || format!("{} on {}", summary(&moved), or_dash(moved.host.as_ref()));
                output.show(&moved, |_| if moved.slot.is_some() { details(&moved) } else { place() })
            }
            Self::Archive { name } => {
                let path = path(&name) + "/archive";
                output.show(
                    &waiting(format!("archiving {name}"), client.call(Method::POST, &path)).await?,
                    summary,
                )
            }
            Self::List { labels, state } => {
                output.show(&all_pages(&client, &labels, state).await?, |all| list(all))
            }
            Self::Show { name } => output.show(&client.call(Method::GET, &path(&name)).await?, details),
            Self::Output { name } => {
                let command = ["cat", porthole_wire::helper::COMMAND_LOG].map(String::from).into();
                let (status, text) =
                    client.exec(&name, command, futures_util::stream::empty()).await?.finish().await?;
                anyhow::ensure!(status == 0, "{name} has no command");
                output.show(&serde_json::json!({ "output": text }), |_| &text)
            }
            Self::Set(set) => output
                .confirm(&client.send(Method::PATCH, &path(&set.name), &set.into_request()).await?, details),
            Self::Lease { name, lease, ttl: Some(ttl), .. } => {
                let taken: Lease = client
                    .send(Method::PUT, &format!("{}/leases/{lease}", path(&name)), &NewLease { ttl })
                    .await?;
                output.show(&taken, |_| format!("{name} is in use until {:.0}", taken.expires_at))
            }
            Self::Lease { name, lease, .. } => {
                let ended = client.call(Method::DELETE, &format!("{}/leases/{lease}", path(&name))).await?;
                output.show(&ended, |_: &Named| format!("the lease {lease} has ended"))
            }
            Self::Delete { name } => output
                .confirm(&client.call(Method::DELETE, &path(&name)).await?, |_: &Named| {
                    format!("{name} is deleted")
                }),
            Self::Quarantine(select) => select.send(context, "/v1/quarantine", "in quarantine").await,
            Self::Release(select) => select.send(context, "/v1/release", "released").await,
            Self::Report { name, state } => {
                let change = StateChange { state, reported: true };
                output.show(&client.send(Method::PUT, &(path(&name) + "/state"), &change).await?, summary)
            }
            Self::Pause { name } => reach(name, Goal::Paused).await,
            Self::Hibernate { name } => reach(name, Goal::Hibernated).await,
            Self::Resume { name } | Self::Start { name } => reach(name, Goal::Running).await,
            Self::Stop { name } => reach(name, Goal::Stopped).await,
        }
    }
}

impl Select {
    async fn send(self, context: &Context, path: &str, outcome: &str) -> Result<()> {
        let selection = Selection { name: self.name, labels: self.labels.into_iter().collect() };
        context.output.confirm(
            &context.client()?.send(Method::POST, path, &selection).await?,
            |selected: &Selected| {
                selected.sandboxes.iter().map(|name| format!("{name} is {outcome}\n")).collect::<String>()
            },
        )
    }
}

async fn all_pages(
    client: &Client,
    labels: &[(String, String)],
    state: Option<State>,
) -> Result<Vec<Sandbox>> {
    let mut all = Vec::<Sandbox>::new();
    loop {
        let filters = labels.iter().map(|(key, value)| ("label", format!("{key}={value}")));
        let filters = filters.chain(state.map(|state| ("state", state.to_string())));
        let after = all.last().map(|last| ("after", last.name.to_string()));
        let query =
            form_urlencoded::Serializer::new(String::new()).extend_pairs(filters.chain(after)).finish();
        let page: Vec<_> = client.call(Method::GET, &format!("/v1/sandboxes?{query}")).await?;
        let is_last = page.len() < PAGE_OF_SANDBOXES as usize;
        all.extend(page);
        if is_last {
            return Ok(all);
        }
    }
}

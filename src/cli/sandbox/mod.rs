//! `porthole sandbox`: creates sandboxes and changes their state.

mod flags;
mod format;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use http::Method;
use porthole_api::client::Client;
use porthole_api::model::{
    Applied, Forks, MAX_SANDBOXES_PER_PAGE, Move, Named, NewLease, Sandbox, Selected, Selection, StateChange,
};
use porthole_config::lifecycle::Accelerator;
use porthole_config::lifecycle::{Goal, Lease, State};
use porthole_config::{Name, Period};
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;

use self::flags::{Create, Fork, Set};
use self::format::{details, list, summary};
use super::context::Context;
use super::image::with_progress;
use crate::flag_values::{parse_enum, parse_pair};
use crate::output::{joined, or_dash, with_spinner};

/// The helper keeps far less, but a guest can replace its log.
const MAX_OUTPUT_BYTES: u64 = 16 << 20;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Create a sandbox and start it
    Create(Create),
    /// List sandboxes
    #[command(visible_alias = "ls")]
    List {
        /// List only sandboxes that have this label
        #[arg(long = "label", value_name = "K=V", value_parser = parse_pair::<String, String>)]
        labels: Vec<(String, String)>,
        /// List only sandboxes in this state
        #[arg(long, value_parser = parse_enum::<State>)]
        state: Option<State>,
    },
    /// Show a sandbox's state and settings
    Show(Target),
    /// Print the output of a sandbox's command, and its exit status if it has exited
    Output(Target),
    /// Change a sandbox's policy, labels, variables, secrets, resources or timers
    Set(Set),
    /// Freeze a sandbox and keep its memory. A request wakes it
    Pause(Targets),
    /// Save a sandbox's memory to disk and free the memory. A request wakes it
    Hibernate(Targets),
    /// Resume a paused or hibernated sandbox
    Resume(Targets),
    /// Stop a sandbox's processes and keep its disk. A request starts it
    Stop(Targets),
    /// Start a stopped sandbox
    Start(Targets),
    /// Create copies of a VM, with its current memory and disk
    Fork(Fork),
    /// Migrate a VM to another host, or assign an external sandbox to another host
    Move {
        /// The sandbox
        name: Name,
        /// The destination host [default: the least loaded host that fits]
        host: Option<Name>,
    },
    /// Hibernate a VM and move it to the archive. A request wakes it on any host
    Archive(Targets),
    /// Tell Porthole that your platform has changed an external sandbox's state. No hook is called
    Report {
        /// The sandbox
        name: Name,
        /// The new state: running, paused, hibernated, or gone (the same as stopped)
        #[arg(value_parser = parse_enum::<Goal>)]
        state: Goal,
    },
    /// Keep a sandbox awake with a lease that expires
    Lease {
        /// The sandbox
        name: Name,
        /// The lease's name. Using the same name again renews the lease
        #[arg(default_value = "default")]
        lease: Name,
        /// How long the lease lasts, up to 1d
        #[arg(long, value_name = "DUR", required_unless_present = "end")]
        ttl: Option<Period>,
        /// End the lease
        #[arg(long, conflicts_with = "ttl")]
        end: bool,
    },
    /// Delete a sandbox, with its disk, URLs and tokens
    #[command(visible_alias = "rm")]
    Delete(Targets),
    /// Block all traffic to and from a sandbox, and keep its memory. Nothing wakes it
    Quarantine(Select),
    /// Release a sandbox from quarantine
    Release(Select),
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(super) struct Select {
    /// The sandbox
    name: Option<Name>,
    /// Select all sandboxes that have this label
    #[arg(long = "label", value_name = "K=V", value_parser = parse_pair::<String, String>)]
    labels: Vec<(String, String)>,
}

#[derive(Args)]
pub(super) struct Target {
    /// The sandbox
    name: Name,
}

#[derive(Args)]
pub(super) struct Targets {
    /// The sandboxes
    #[arg(required = true, value_name = "NAME")]
    names: Vec<Name>,
}

impl Targets {
    /// Goes on after a failure, and then fails.
    async fn for_each(self, act: impl AsyncFn(&Name) -> Result<()>) -> Result<()> {
        if let [only] = &self.names[..] {
            return act(only).await;
        }
        let mut failures = Vec::new();
        for name in &self.names {
            failures.extend(act(name).await.err().map(|error| format!("{name}: {error:#}")));
        }
        ensure!(failures.is_empty(), failures.join("\nporthole: "));
        Ok(())
    }
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, output) = (context.client()?, context.output);
        let path = |name: &Name| format!("/v1/sandboxes/{name}");
        let set_state = async |targets: Targets, state| {
            let change = StateChange { state, reported: false };
            let set = async |name: &Name| {
                let path = path(name) + "/state";
                let request = client.send(Method::PUT, &path, &change);
                output.show(&with_spinner(format!("waiting for {name}"), request).await?, summary)
            };
            targets.for_each(set).await
        };
        match self {
            Self::Create(create) => {
                let new = create.into_request()?;
                let request = client.send(Method::POST, "/v1/sandboxes", &new);
                let format = |new: &Sandbox| if new.slot.is_some() { details(new) } else { summary(new) };
                let created: Applied<Sandbox> =
                    with_progress(&client, format!("starting {}", new.name), request).await?;
                if let Some(emulation @ Accelerator::Emulation { .. }) = &created.result.status.accelerator {
                    eprintln!(
                        "warning: {} runs under {emulation}. Emulation is slow, and unsafe for hostile code",
                        new.name
                    );
                }
                output.confirm(&created, format)
            }
            Self::Fork(fork) => {
                let (message, path, new) =
                    (format!("forking {}", fork.name), path(&fork.name) + "/forks", fork.into_request());
                let forked = with_spinner(message, client.send(Method::POST, &path, &new)).await?;
                output.confirm(&forked, |forks: &Forks| joined(forks.sandboxes.iter().map(summary), "\n"))
            }
            Self::Move { name, host } => {
                let (path, request) = (path(&name) + "/host", Move { host });
                let moved: Sandbox =
                    with_spinner(format!("moving {name}"), client.send(Method::PUT, &path, &request)).await?;
                let place = || format!("{} on {}", summary(&moved), or_dash(moved.host.as_ref()));
                output.show(&moved, |_| if moved.slot.is_some() { details(&moved) } else { place() })
            }
            Self::Archive(targets) => {
                let archive = async |name: &Name| {
                    let path = path(name) + "/archive";
                    let request = client.call(Method::POST, &path);
                    output.show(&with_spinner(format!("archiving {name}"), request).await?, summary)
                };
                targets.for_each(archive).await
            }
            Self::List { labels, state } => {
                output.show(&all_pages(&client, &labels, state).await?, |all| list(all))
            }
            Self::Show(Target { name }) => {
                output.show(&client.call(Method::GET, &path(&name)).await?, details)
            }
            Self::Output(Target { name }) => {
                let (log, mut bytes) = (client.download(&(path(&name) + "/output")).await?, Vec::new());
                StreamReader::new(log).take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await?;
                let text = String::from_utf8_lossy(&bytes);
                output.show(&serde_json::json!({ "output": text }), |_| &text)
            }
            Self::Set(set) => output
                .confirm(&client.send(Method::PATCH, &path(&set.name), &set.into_request()).await?, details),
            Self::Lease { name, lease, ttl: Some(ttl), .. } => {
                let path = format!("{}/leases/{lease}", path(&name));
                let taken: Lease = client.send(Method::PUT, &path, &NewLease { ttl }).await?;
                output.show(&taken, |_| format!("{name} is in use until {:.0}", taken.expires_at))
            }
            Self::Lease { name, lease, .. } => {
                let ended = client.call(Method::DELETE, &format!("{}/leases/{lease}", path(&name))).await?;
                output.show(&ended, |_: &Named| format!("the lease {lease} has ended"))
            }
            Self::Delete(targets) => {
                let delete = async |name: &Name| {
                    let deleted = client.call(Method::DELETE, &path(name)).await?;
                    output.confirm(&deleted, |_: &Named| format!("{name} is deleted"))
                };
                targets.for_each(delete).await
            }
            Self::Quarantine(select) => select.send(context, "/v1/quarantine", "in quarantine").await,
            Self::Release(select) => select.send(context, "/v1/release", "released").await,
            Self::Report { name, state } => {
                let change = StateChange { state, reported: true };
                output.show(&client.send(Method::PUT, &(path(&name) + "/state"), &change).await?, summary)
            }
            Self::Pause(targets) => set_state(targets, Goal::Paused).await,
            Self::Hibernate(targets) => set_state(targets, Goal::Hibernated).await,
            Self::Resume(targets) | Self::Start(targets) => set_state(targets, Goal::Running).await,
            Self::Stop(targets) => set_state(targets, Goal::Stopped).await,
        }
    }
}

impl Select {
    async fn send(self, context: &Context, path: &str, outcome: &str) -> Result<()> {
        let selection = Selection { name: self.name, labels: self.labels.into_iter().collect() };
        let applied = context.client()?.send(Method::POST, path, &selection).await?;
        context.output.confirm(&applied, |selected: &Selected| {
            selected.sandboxes.iter().map(|name| format!("{name} is {outcome}\n")).collect::<String>()
        })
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
        let is_last = page.len() < MAX_SANDBOXES_PER_PAGE as usize;
        all.extend(page);
        if is_last {
            return Ok(all);
        }
    }
}

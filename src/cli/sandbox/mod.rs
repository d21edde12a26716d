//! `porthole sandbox`

use std::collections::BTreeMap;
use std::fmt::Display;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context as _, Result};
use clap::{Args, Subcommand};
use http::Method;
use porthole_config::sandbox::{Driver, Goal, Mount};
use porthole_config::{EnvName, Name};
use porthole_control::model::{Named, NewSandbox, Sandbox, SandboxChange, Selected, Selection, StateChange};

use super::output::{headed, or_dash, table, waiting};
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
    },
    /// Show a sandbox
    Show { name: Name },
    /// Print what a sandbox's command has written, and its exit status if it has ended
    Output { name: Name },
    /// Change a sandbox's policy, labels, variables or secrets
    Set(Set),
    /// Freeze a sandbox, with its memory; a request wakes it
    Pause { name: Name },
    /// Let a paused sandbox run again
    Resume { name: Name },
    /// End a sandbox's processes and keep its disk; a request starts it
    Stop { name: Name },
    /// Start a stopped sandbox
    Start { name: Name },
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

#[derive(Args)]
pub(super) struct Changeable {
    /// Its egress policy; without one it reaches nothing
    #[arg(long, value_name = "NAME")]
    policy: Option<Name>,
    /// A label to find it by
    #[arg(long = "label", value_name = "K=V", value_parser = pair::<String, String>)]
    labels: Vec<(String, String)>,
    /// A variable for its programs
    #[arg(long, value_name = "K=V", value_parser = pair::<EnvName, String>)]
    env: Vec<(EnvName, String)>,
    /// Use the stored secret STORED wherever its policy names the secret NAME
    #[arg(long = "secret", value_name = "NAME=STORED", value_parser = pair::<Name, Name>)]
    secrets: Vec<(Name, Name)>,
}

#[derive(Args)]
pub(super) struct Create {
    /// Lower-case letters, digits and hyphens
    name: Name,
    /// process or qemu
    #[arg(long, default_value = "process", value_parser = as_in_json::<Driver>)]
    driver: Driver,
    /// The folder of a VM's image
    #[arg(long, value_name = "DIR")]
    image: Option<PathBuf>,
    #[command(flatten)]
    changeable: Changeable,
    /// A host folder to show in a process sandbox
    #[arg(long = "mount", value_name = "HOST:GUEST[:ro]", value_parser = mount)]
    mounts: Vec<Mount>,
    /// What it runs each time it starts
    #[arg(last = true)]
    command: Vec<String>,
}

#[derive(Args)]
pub(super) struct Set {
    name: Name,
    #[command(flatten)]
    changeable: Changeable,
    /// Take its policy away, so that it reaches nothing
    #[arg(long, conflicts_with = "policy")]
    no_policy: bool,
    /// Remove a label
    #[arg(long, value_name = "K")]
    remove_label: Vec<String>,
    /// Remove a variable
    #[arg(long, value_name = "K")]
    remove_env: Vec<EnvName>,
    /// Use the secret that its policy names again
    #[arg(long, value_name = "NAME")]
    remove_secret: Vec<Name>,
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (client, output) = (context.client()?, context.output);
        let path = |name: &Name| format!("/v1/sandboxes/{name}");
        let (name, state) = match self {
            Self::Create(create) => {
                let new = create.into_request()?;
                new.mounts.iter().for_each(warn_of_closed);
                let created = waiting(
                    format!("starting {}", new.name),
                    client.send(Method::POST, "/v1/sandboxes", &new),
                );
                return output.confirm(&created.await?, summary);
            }
            Self::List { labels } => {
                let filters = labels.iter().map(|(key, value)| ("label", format!("{key}={value}")));
                let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(filters).finish();
                return output.show(
                    &client.call(Method::GET, &format!("/v1/sandboxes?{query}")).await?,
                    |all: &Vec<_>| list(all),
                );
            }
            Self::Show { name } => {
                return output.show(&client.call(Method::GET, &path(&name)).await?, details);
            }
            Self::Output { name } => {
                let command = ["cat", porthole_guest::COMMAND_LOG].map(String::from).into();
                let (status, text) =
                    client.exec(&name, command, futures_util::stream::empty()).await?.finish().await?;
                anyhow::ensure!(status == 0, "{name} has no command");
                return output.show(&serde_json::json!({ "output": text }), |_| &text);
            }
            Self::Set(set) => {
                return output.confirm(
                    &client.send(Method::PATCH, &path(&set.name), &set.into_request()).await?,
                    details,
                );
            }
            Self::Delete { name } => {
                return output.confirm(&client.call(Method::DELETE, &path(&name)).await?, |_: &Named| {
                    format!("{name} is deleted")
                });
            }
            Self::Quarantine(select) => return select.send(context, "/v1/quarantine", "in quarantine").await,
            Self::Release(select) => return select.send(context, "/v1/release", "released").await,
            Self::Pause { name } => (name, Goal::Paused),
            Self::Resume { name } | Self::Start { name } => (name, Goal::Running),
            Self::Stop { name } => (name, Goal::Stopped),
        };
        let (path, change) = (path(&name) + "/state", StateChange { state });
        output.show(
            &waiting(format!("waiting for {name}"), client.send(Method::PUT, &path, &change)).await?,
            summary,
        )
    }
}

impl Create {
    fn into_request(self) -> Result<NewSandbox> {
        let Self {
            name,
            driver,
            image,
            changeable: Changeable { policy, labels, env, secrets },
            mounts,
            command,
        } = self;
        let image = image.map(std::path::absolute).transpose().context("--image is no path")?;
        Ok(NewSandbox {
            name,
            driver,
            image,
            policy,
            labels: labels.into_iter().collect(),
            env: env.into_iter().collect(),
            secrets: secrets.into_iter().collect(),
            mounts,
            command,
        })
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

impl Set {
    fn into_request(self) -> SandboxChange {
        let Changeable { policy, labels, env, secrets } = self.changeable;
        SandboxChange {
            policy: if self.no_policy { Some(None) } else { policy.map(Some) },
            labels: changes(self.remove_label, labels),
            env: changes(self.remove_env, env),
            secrets: changes(self.remove_secret, secrets),
        }
    }
}

fn changes<K: Ord, V>(removed: Vec<K>, set: Vec<(K, V)>) -> BTreeMap<K, Option<V>> {
    removed
        .into_iter()
        .map(|key| (key, None))
        .chain(set.into_iter().map(|(key, value)| (key, Some(value))))
        .collect()
}

pub(super) fn pair<K: FromStr<Err: Display>, V: FromStr<Err: Display>>(text: &str) -> Result<(K, V), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((
        key.parse().map_err(|error: K::Err| error.to_string())?,
        value.parse().map_err(|error: V::Err| error.to_string())?,
    ))
}

/// Here the host's path may be relative or lead through links, though not in the API.
fn mount(text: &str) -> Result<Mount> {
    let (host, rest) = text.split_once(':').context("write it as HOST:GUEST or HOST:GUEST:ro")?;
    let host = std::fs::canonicalize(host).or_else(|_| std::path::absolute(host))?;
    Ok(format!("{}:{rest}", host.display()).parse()?)
}

/// A sandbox runs as a user of its own, and so has the rights that a folder gives to others.
fn warn_of_closed(mount: &Mount) {
    let (needed, letters) = if mount.read_only { (0o4, "rX") } else { (0o6, "rwX") };
    if std::fs::metadata(&mount.host).is_ok_and(|file| file.mode() & needed != needed) {
        let verb = if mount.read_only { "read" } else { "write to" };
        eprintln!(
            "warning: the sandbox's own user cannot {verb} {0:?}; allow it with: chmod -R o+{letters} {0:?}",
            mount.host
        );
    }
}

fn summary(sandbox: &Sandbox) -> String {
    format!("{} is {}", sandbox.name, state(sandbox))
}

fn state(sandbox: &Sandbox) -> String {
    format!("{}{}", sandbox.status.state, if sandbox.quarantined { ", in quarantine" } else { "" })
}

fn list(sandboxes: &[Sandbox]) -> String {
    let row = |sandbox @ Sandbox { name, spec, policy, labels, .. }: &Sandbox| {
        [name.to_string(), state(sandbox), spec.driver.to_string(), or_dash(policy.as_ref()), pairs(labels)]
    };
    headed(["NAME", "STATE", "DRIVER", "POLICY", "LABELS"], sandboxes.iter().map(row))
}

fn details(
    sandbox @ Sandbox { id, name, status, spec, policy, traffic, labels, created_at, .. }: &Sandbox,
) -> String {
    let words = spec.command.iter().map(|word| {
        if word.contains(char::is_whitespace) { format!("{word:?}") } else { word.escape_debug().to_string() }
    });
    let fields = [
        ("name", name.to_string()),
        ("id", id.to_string()),
        ("state", state(sandbox)),
        ("failure", status.failure.clone().unwrap_or_default()),
        ("wakes", status.wakes.to_string()),
        ("driver", spec.driver.to_string()),
        ("image", spec.image.iter().map(|image| image.display().to_string()).collect()),
        ("policy", policy.as_ref().map_or("none: it reaches nothing".into(), Name::to_string)),
        ("egress", format!("{} bytes in, {} out", traffic.bytes_in, traffic.bytes_out)),
        ("command", words.collect::<Vec<_>>().join(" ")),
        ("env", pairs(&spec.env)),
        ("secrets", pairs(&sandbox.secrets)),
        ("mounts", spec.mounts.iter().map(Mount::to_string).collect::<Vec<_>>().join(" ")),
        ("labels", pairs(labels)),
        ("created", created_at.to_string()),
    ];
    table(
        fields.into_iter().filter(|(_, value)| !value.is_empty()).map(|(field, value)| [field.into(), value]),
    )
}

fn pairs(map: &BTreeMap<impl Display, impl Display>) -> String {
    map.iter()
        .map(|(key, value)| format!("{key}={}", value.to_string().escape_debug()))
        .collect::<Vec<_>>()
        .join(" ")
}

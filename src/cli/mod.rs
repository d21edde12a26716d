//! The command line. Each command that manages something is a thin call of the HTTP API.

mod access;
mod backup;
mod ca;
mod exec;
mod forward;
mod hosts;
mod log;
mod manual;
pub(crate) mod output;
mod plugin;
mod policy;
mod preview;
mod sandbox;
mod secret;
mod snapshot;
mod ssh;
mod system;
mod values;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context as _, Result};
use clap::{Args, Parser, Subcommand};
use porthole_api::client::Client;
use porthole_config::{Name, Secret};
use porthole_runtime::StateDir;
use porthole_wire::Role;

use self::output::Output;
pub(crate) use self::values::as_in_json;
use crate::{daemon, demo, doctor};

/// The network edge for VM sandboxes: private previews, egress policy, and keys that stay outside.
#[derive(Parser)]
#[command(
    version,
    after_help = "PORTHOLE_URL and PORTHOLE_API_KEY name a remote API in place of the state folder's, and PORTHOLE_CA a root to trust for it."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    /// The state folder
    #[arg(
        long,
        global = true,
        env = "PORTHOLE_DIR",
        default_value = "/var/lib/porthole",
        display_order = 101
    )]
    dir: PathBuf,
    /// The tenant to work in, with a key that is not confined to one
    #[arg(long, global = true, env = "PORTHOLE_TENANT", value_name = "NAME", display_order = 102)]
    tenant: Option<Name>,
}

#[derive(Subcommand)]
enum Command {
    /// Run all roles on this machine, in the foreground
    Up {
        #[command(flatten)]
        settings: SettingsFile,
        /// Only check the settings
        #[arg(long)]
        check: bool,
    },
    /// Move `porthole up` to its settings file and its program as they now are, dropping nothing
    Reload,
    /// Stop the sandboxes that outlived `porthole up`; their disks stay
    Down,
    /// Show the roles; exits 0 once every one is ready
    Status(system::Status),
    /// Print the dashboard's address, and the API key to sign in with
    Dashboard,
    /// Write the store to a file, while everything goes on
    Backup(backup::Backup),
    /// Go back to a backup
    Restore(backup::Restore),
    /// Make the key that opens backups where this installation is lost
    #[command(subcommand)]
    RecoveryKey(backup::RecoveryKey),
    /// Move the store from SQLite to PostgreSQL, with `porthole up` stopped; sandboxes run on
    MoveStore {
        /// The settings whose [store] url names an empty database
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Make this machine part of a cluster
    Join(hosts::Join),
    /// Make, list and revoke API keys
    #[command(subcommand)]
    Key(access::Keys),
    /// List tenants, with what each uses
    Tenants,
    /// Show which key made which change
    Audit(access::Audit),
    /// Say what this machine lacks, or put a driver through its paces
    Doctor(doctor::Doctor),
    /// Write the guests' helper out, to add to an image of your own
    Helper(system::Helper),
    /// Print the secret with which calls of hooks' URLs are signed
    HookSecret,
    /// Print the local roots, for previews and for the API; or replace them
    Ca(ca::Ca),
    /// List the certificates that are got by ACME
    Certificates,
    /// Take a tour of the main job
    Demo(demo::Demo),
    /// Create, show, pause, fork and delete sandboxes
    #[command(subcommand)]
    Sandbox(Box<sandbox::Command>),
    /// Keep a VM's memory and disk, to create sandboxes from
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Show what has happened to sandboxes
    Events(log::Events),
    /// Run a program in a sandbox, and exit with its status
    Exec(exec::Exec),
    /// Make a private link to a sandbox's ports
    Url(preview::Url),
    /// List a sandbox's live tokens
    Tokens(preview::Tokens),
    /// End a sandbox's tokens, and cut their connections
    Revoke(preview::Revoke),
    /// Show or change how a port is previewed
    Port(preview::PortArgs),
    /// List the ports on which a sandbox listens, without waking it
    Ports(preview::Ports),
    /// Carry a local port to a sandbox's port, through the edge
    Forward(forward::Forward),
    /// Let keys log in to a sandbox, and show the SSH gateway's own
    #[command(subcommand)]
    SshKey(ssh::Command),
    /// Check, apply, explain and learn egress policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Show what sandboxes tried to reach, and what came of it
    Log(log::Log),
    /// Show the bytes that each sandbox has exchanged with the outside
    Usage,
    /// Set and delete the secrets that plugins inject
    #[command(subcommand)]
    Secret(secret::Command),
    /// Add, write and try plugins
    #[command(subcommand)]
    Plugin(plugin::Command),
    /// Replace the key that seals the store's secrets
    #[command(subcommand)]
    MasterKey(secret::MasterKey),
    /// List and rotate the keys that sign tokens
    #[command(subcommand)]
    SigningKey(system::SigningKeys),
    /// Print the script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    Man { folder: PathBuf },
    /// Run the control role alone
    Control(RoleArgs),
    /// Run the edge role alone
    Edge(RoleArgs),
    /// Run the gateway role alone
    Gateway(RoleArgs),
    /// Run the host role alone; or list, invite, drain and remove the machines of a cluster
    #[command(args_conflicts_with_subcommands = true)]
    Host {
        #[command(subcommand)]
        command: Option<hosts::Command>,
        #[command(flatten)]
        role: RoleArgs,
    },
    /// Run the tunnel role alone, which a host in a cluster has
    Tunnel(RoleArgs),
    /// The demo's web server, for a machine that has no other
    #[command(hide = true)]
    DemoPage,
    /// Holds the namespaces of an installation that runs without root
    #[command(hide = true)]
    Keeper,
}

#[derive(Args)]
struct SettingsFile {
    /// A settings file; every key has a default
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Args)]
struct RoleArgs {
    #[command(flatten)]
    settings: SettingsFile,
    #[arg(long, hide = true)]
    supervised: bool,
}

/// What every command is given.
struct Context {
    state: StateDir,
    output: Output,
    tenant: Option<Name>,
}

impl Cli {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let context = Context {
            state: StateDir::new(self.dir),
            output: Output { json: self.json },
            tenant: self.tenant,
        };
        // A role must give up root before there are threads, so it starts its own runtime.
        let (role, arguments) = match self.command {
            Command::Control(arguments) => (Role::Control, arguments),
            Command::Edge(arguments) => (Role::Edge, arguments),
            Command::Gateway(arguments) => (Role::Gateway, arguments),
            Command::Host { command: None, role } => (Role::Host, role),
            Command::Tunnel(arguments) => (Role::Tunnel, arguments),
            command => {
                return tokio::runtime::Builder::new_current_thread()
                    .enable_all()
                    .build()?
                    .block_on(command.run(&context));
            }
        };
        if arguments.supervised {
            daemon::run_supervised(role, &context.state)?;
        } else {
            daemon::run_alone(
                role,
                daemon::load_settings(arguments.settings.config.as_deref())?,
                &context.state,
            )?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Command {
    async fn run(self, context: &Context) -> Result<ExitCode> {
        match self {
            Self::Status(status) => return status.run(context).await,
            Self::Doctor(doctor) => return doctor.run(context.output).await,
            Self::Helper(helper) => helper.run(context)?,
            Self::HookSecret => system::hook_secret(context).await?,
            Self::Exec(exec) => return exec.run(context).await,
            Self::Policy(command) => return command.run(context).await,
            Self::Log(log) => log.run(context).await?,
            Self::Usage => log::usage(context).await?,
            Self::Up { settings, check: false } => {
                daemon::up(settings.config.as_deref(), &context.state).await?
            }
            Self::Up { settings, check: true } => {
                system::check_settings(context, settings.config.as_deref())?
            }
            Self::Reload => system::reload(context).await?,
            Self::Dashboard => system::dashboard(context)?,
            Self::Backup(backup) => backup.run(context).await?,
            Self::Restore(restore) => restore.run(context).await?,
            Self::RecoveryKey(command) => command.run(context).await?,
            Self::MoveStore { config } => system::move_store(context, &config).await?,
            Self::Key(command) => command.run(context).await?,
            Self::Tenants => access::tenants(context).await?,
            Self::Audit(audit) => audit.run(context).await?,
            Self::Completions { shell } => manual::completions(context, shell)?,
            Self::Man { folder } => manual::pages(context, &folder)?,
            Self::Keeper => daemon::rootless::keep(context.state.root())?,
            Self::Down => system::down(context).await?,
            Self::Certificates => system::certificates(context).await?,
            Self::Ca(ca) => ca.run(context).await?,
            Self::Demo(demo) => demo.run(context.output).await?,
            Self::DemoPage => demo::serve_page().await?,
            Self::Sandbox(command) => command.run(context).await?,
            Self::Snapshot(command) => command.run(context).await?,
            Self::Events(events) => events.run(context).await?,
            Self::Ports(ports) => ports.run(context).await?,
            Self::Forward(forward) => forward.run(context).await?,
            Self::SshKey(command) => command.run(context).await?,
            Self::Url(url) => url.run(context).await?,
            Self::Tokens(tokens) => tokens.run(context).await?,
            Self::Revoke(revoke) => revoke.run(context).await?,
            Self::Port(port) => port.run(context).await?,
            Self::Secret(command) => command.run(context).await?,
            Self::Plugin(command) => return command.run(context).await,
            Self::MasterKey(command) => command.run(context).await?,
            Self::SigningKey(command) => command.run(context).await?,
            Self::Host { command: Some(command), .. } => command.run(context).await?,
            Self::Join(join) => join.run(context).await?,
            Self::Control(_) | Self::Edge(_) | Self::Gateway(_) | Self::Host { .. } | Self::Tunnel(_) => {
                unreachable!("roles run without this runtime")
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Context {
    fn client(&self) -> Result<Client> {
        let key = variable("PORTHOLE_API_KEY").map(|key| Secret::new(key.trim().into()));
        let client = match variable("PORTHOLE_URL") {
            Some(url) => {
                let key = key.context("PORTHOLE_URL is set, so PORTHOLE_API_KEY must be too")?;
                Client::remote(&url, key, variable("PORTHOLE_CA").map(PathBuf::from).as_slice())
            }
            None => Client::local(&self.state).map(|client| client.with_key(key)),
        };
        Ok(client?.in_tenant(self.tenant.clone()))
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

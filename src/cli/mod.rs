//! The command line: the list of commands, and their dispatch. Most commands are thin clients of the HTTP API.

mod access;
mod approvals;
mod backup;
mod certificates;
mod completions;
mod context;
mod copy;
mod e2b;
mod exec;
mod external;
mod forward;
mod hosts;
mod image;
mod log;
mod plugin;
mod policy;
mod preview;
mod requests;
mod run;
mod sandbox;
mod secret;
mod signing_key;
mod snapshot;
mod ssh;
mod stdio;
mod system;
mod tenant;
mod usage;
pub(crate) mod usage_errors;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand};
use porthole_config::Name;
use porthole_wire::Role;

use self::context::Context;
use crate::config_file::load_settings;
use crate::output::Output;
use crate::{daemon, demo, doctor};

/// The network edge for VM sandboxes: private previews, egress policy and key injection.
#[derive(Parser)]
#[command(
    version,
    after_help = "To use a remote API, set PORTHOLE_URL and PORTHOLE_API_KEY. PORTHOLE_CA names a PEM file with a root certificate to trust for that API."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    /// Porthole's state folder [default: /var/lib/porthole]
    #[arg(long, global = true, env = "PORTHOLE_DIR", display_order = 101)]
    dir: Option<PathBuf>,
    /// The tenant to work in, if the API key is not confined to a tenant
    #[arg(long, global = true, env = "PORTHOLE_TENANT", value_name = "NAME", display_order = 102)]
    tenant: Option<Name>,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command, such as a coding agent, in a new sandbox whose working folder is this one
    Run(run::Run),
    /// Run all roles on this machine, in the foreground
    Up {
        /// The settings file. Without a file, every setting has its default
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Check the settings and exit
        #[arg(long)]
        check: bool,
    },
    /// Apply changed settings or an upgraded binary to the running `porthole up`, without dropping connections
    Reload,
    /// Stop the sandboxes that still run after `porthole up` has exited. Their disks are kept
    Down,
    /// Show each role's status. Exits with 0 if all roles are ready
    Status(system::Status),
    /// Print the dashboard's address, and the API key to sign in with
    Dashboard,
    /// Back up the store to a file, while Porthole keeps running
    Backup(backup::Backup),
    /// Restore the store from a backup
    Restore(backup::Restore),
    /// Manage the recovery key, which decrypts backups if this installation is lost
    #[command(subcommand)]
    RecoveryKey(backup::RecoveryKey),
    /// Move the store from SQLite to PostgreSQL. Stop `porthole up` first; sandboxes keep running
    MoveStore {
        /// A settings file whose [store] url names an empty database
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Join this machine to a cluster
    Join(hosts::Join),
    /// Create, list and revoke API keys
    #[command(subcommand)]
    Key(access::Keys),
    /// List tenants, with their usage and quotas
    Tenants,
    /// Set a tenant's quota, or delete a tenant
    #[command(subcommand)]
    Tenant(tenant::Command),
    /// Show the audit log: which API key made which change
    Audit(access::Audit),
    /// Check that this machine meets Porthole's requirements, or test a driver
    Doctor(doctor::Doctor),
    /// Write the guest helper program to a file, to add to your own image
    Helper {
        /// The file to write
        file: PathBuf,
    },
    /// Print the secret that signs requests to hook URLs
    HookSecret,
    /// Print or replace the local root certificates for previews and the API
    Ca(certificates::Ca),
    /// List the certificates obtained through ACME
    Certificates,
    /// Demonstrate previews, waking, egress policy and key injection in a temporary installation
    Demo(demo::Demo),
    /// Use this installation from E2B's SDKs
    #[command(subcommand, name = "e2b")]
    E2b(e2b::Command),
    /// Create, inspect, pause, fork and delete sandboxes
    #[command(subcommand)]
    Sandbox(Box<sandbox::Command>),
    /// Add, list and delete OCI images
    #[command(subcommand)]
    Image(image::Command),
    /// Manage snapshots of a VM's memory and disk, from which sandboxes can be created
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Show sandboxes' lifecycle events
    Events(log::Events),
    /// Run a program in a sandbox, and exit with the program's exit status
    Exec(exec::Exec),
    /// List, attach to and kill the programs that `exec --detach` has started
    #[command(subcommand)]
    Process(exec::Command),
    /// Copy a file or a folder to, from or between sandboxes
    Cp(copy::Copy),
    /// Create a private preview link to a sandbox's ports
    Url(preview::Url),
    /// List a sandbox's valid preview tokens
    Tokens {
        /// The sandbox
        name: Name,
    },
    /// Revoke a sandbox's preview tokens and close their connections
    Revoke(preview::Revoke),
    /// Show or change a port's preview settings
    Port(preview::PortArgs),
    /// Let people open a port's preview after they sign in
    Share(preview::Share),
    /// List the recent requests to a sandbox's previews, and why the edge refused any
    Requests(requests::Requests),
    /// List a sandbox's listening ports, without waking the sandbox
    Ports {
        /// The sandbox
        name: Name,
    },
    /// Forward a local port to a sandbox's port, through the edge
    Forward(forward::Forward),
    /// Manage the SSH keys that may log in to a sandbox, or print the SSH host key
    #[command(subcommand)]
    SshKey(ssh::Command),
    /// Check, apply, explain and generate egress policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Show the egress log: what sandboxes tried to reach, and each verdict
    Log(log::Log),
    /// List the requests that wait for a person's approval, or show what one will send
    Approvals(approvals::Approvals),
    /// Let a waiting request pass: once, for a while, or by adding a rule
    Approve(approvals::Approve),
    /// Refuse a waiting request
    Reject {
        /// The id that `porthole approvals` lists
        #[arg(value_parser = approvals::parse_id)]
        id: String,
    },
    /// List and revoke what has been approved for a while
    #[command(subcommand)]
    Grant(approvals::GrantCommand),
    /// Show how many bytes and model tokens each sandbox has used
    Usage(usage::UsageArgs),
    /// Set and delete the secrets that plugins inject
    #[command(subcommand)]
    Secret(secret::Command),
    /// Create, test, add and delete plugins
    #[command(subcommand)]
    Plugin(plugin::Command),
    /// Rotate the master key, which encrypts the store's secrets
    #[command(subcommand)]
    MasterKey(secret::MasterKey),
    /// List and rotate the keys that sign preview tokens
    #[command(subcommand)]
    SigningKey(signing_key::Command),
    /// Print a shell's completion script
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a folder
    Man {
        /// The folder, which is created if it does not exist
        folder: PathBuf,
    },
    /// Run only the control role
    Control(RoleArgs),
    /// Run only the edge role
    Edge(RoleArgs),
    /// Run only the gateway role
    Gateway(RoleArgs),
    /// Manage a cluster's machines. With no subcommand, run only the host role
    #[command(args_conflicts_with_subcommands = true)]
    Host {
        #[command(subcommand)]
        command: Option<hosts::Command>,
        #[command(flatten)]
        role: RoleArgs,
    },
    /// Run only the tunnel role, through which other machines reach a host
    Tunnel(RoleArgs),
    /// Serve the demo's web page from inside a process sandbox
    #[command(hide = true)]
    DemoPage,
    /// Hold the namespaces of a rootless installation open
    #[command(hide = true)]
    Keeper,
    /// Remove what a run has made, once standard input ends
    #[command(hide = true)]
    RunCleanup(run::cleanup::RunCleanup),
    /// Serve one mount to a guest
    #[command(hide = true)]
    FileServer { setup: String },
}

#[derive(Args)]
struct RoleArgs {
    /// The settings file. Without a file, every setting has its default
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[arg(long, hide = true)]
    supervised: bool,
}

impl Cli {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let output = Output { json: self.json };
        let context = Context::new(self.dir, output, self.tenant);
        // A role must drop its privileges before any thread starts, so a role builds its own runtime.
        let (role, arguments) = match self.command {
            Command::Control(arguments) => (Role::Control, arguments),
            Command::Edge(arguments) => (Role::Edge, arguments),
            Command::Gateway(arguments) => (Role::Gateway, arguments),
            Command::Host { command: None, role } => (Role::Host, role),
            Command::Tunnel(arguments) => (Role::Tunnel, arguments),
            command => {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                return runtime.block_on(command.run(&context));
            }
        };
        if arguments.supervised {
            daemon::run_supervised(role, &context.state)?;
        } else {
            daemon::run_alone(role, load_settings(arguments.config.as_deref())?, &context.state)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Command {
    async fn run(self, context: &Context) -> Result<ExitCode> {
        match self {
            Self::Run(run) => return run.run(context).await,
            Self::RunCleanup(cleanup) => cleanup.run(context).await?,
            Self::Status(status) => return status.run(context).await,
            Self::Doctor(doctor) => return doctor.run(context.output).await,
            Self::Helper { file } => external::write_helper(context, &file)?,
            Self::HookSecret => external::hook_secret(context).await?,
            Self::Exec(exec) => return exec.run(context).await,
            Self::Process(command) => return command.run(context).await,
            Self::Cp(copy) => copy.run(context).await?,
            Self::Policy(command) => return command.run(context).await,
            Self::Log(log) => log.run(context).await?,
            Self::Usage(usage) => usage.run(context).await?,
            Self::Approvals(approvals) => approvals.run(context).await?,
            Self::Approve(approve) => approve.run(context).await?,
            Self::Reject { id } => {
                approvals::confirm(context, approvals::reject(&context.client()?, &id).await?)?
            }
            Self::Grant(command) => command.run(context).await?,
            Self::Up { config, check: false } => daemon::up(config.as_deref(), &context.state).await?,
            Self::Up { config, check: true } => system::check_settings(context, config.as_deref())?,
            Self::Reload => system::reload(context).await?,
            Self::Dashboard => system::dashboard(context)?,
            Self::Backup(backup) => backup.run(context).await?,
            Self::Restore(restore) => restore.run(context).await?,
            Self::RecoveryKey(command) => command.run(context).await?,
            Self::MoveStore { config } => system::move_store(context, &config).await?,
            Self::Key(command) => command.run(context).await?,
            Self::Tenants => tenant::list(context).await?,
            Self::Tenant(command) => command.run(context).await?,
            Self::Audit(audit) => audit.run(context).await?,
            Self::Completions { shell } => completions::completions(context, Cli::command(), shell)?,
            Self::Man { folder } => completions::man_pages(context, Cli::command(), &folder)?,
            Self::Keeper => daemon::rootless::run_keeper(context.state.root())?,
            Self::Down => {
                run::installation::stop_roles(&context.state).await?;
                system::down(context).await?
            }
            Self::Certificates => certificates::list(context).await?,
            Self::Ca(ca) => ca.run(context).await?,
            Self::Demo(demo) => demo.run(context.output).await?,
            Self::DemoPage => demo::serve_page().await?,
            Self::Sandbox(command) if matches!(*command, sandbox::Command::Delete(_)) => {
                command.run(context).await?;
                run::installation::stop_if_unused(&context.state).await?
            }
            Self::Sandbox(command) => command.run(context).await?,
            Self::Image(command) => {
                run::installation::start_for(context, async |context| command.run(context).await).await?
            }
            Self::FileServer { setup } => porthole_vmm_agent::file_server::run(&setup)?,
            Self::Snapshot(command) => command.run(context).await?,
            Self::Events(events) => events.run(context).await?,
            Self::Ports { name } => preview::ports(context, &name).await?,
            Self::Forward(forward) => forward.run(context).await?,
            Self::E2b(command) => command.run(context).await?,
            Self::SshKey(command) => command.run(context).await?,
            Self::Url(url) => url.run(context).await?,
            Self::Tokens { name } => preview::tokens(context, &name).await?,
            Self::Revoke(revoke) => revoke.run(context).await?,
            Self::Port(port) => port.run(context).await?,
            Self::Share(share) => share.run(context).await?,
            Self::Requests(requests) => requests.run(context).await?,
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

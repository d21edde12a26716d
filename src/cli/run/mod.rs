//! `porthole run`: runs one command in a new sandbox whose working folder is this one.

mod agents;
pub(super) mod cleanup;
pub(super) mod installation;
mod keys;
mod policy;
mod prompt;
mod report;
mod tools;
mod workspace;

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::pin::pin;
use std::process::ExitCode;

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use futures_util::{StreamExt, stream};
use http::Method;
use porthole_api::client::{Client, GuestPath};
use porthole_api::model::{Exec, FileQuery, NewSandbox, Sandbox, SleepChange, SystemStatus};
use porthole_config::lifecycle::Accelerator;
use porthole_config::sandbox::Driver;
use porthole_config::{EnvName, Name, Period, Size};
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;

use self::agents::Agent;
use self::cleanup::Cleanup;
use self::installation::Installation;
use self::keys::{Key, KeyFlag};
use self::prompt::Prompter;
use self::report::notice;
use self::tools::Tools;
use self::workspace::Workspace;
use super::context::{Context, env_var};
use super::image;
use super::stdio::{self, Keyboard};
use crate::daemon::shutdown_signal;
use crate::flag_values::{parse_enum, parse_pair};

/// The caller's variables that the guest gets too. None of them holds a credential.
const PASSED_ON: [&str; 3] = ["NO_COLOR", "TERM", "TZ"];
/// For an image's user that cannot write to its home.
const SPARE_HOME: &str = "/tmp/home";
const MAX_ENVIRONMENT_BYTES: u64 = 1 << 20;
const MAX_VM_CPUS: usize = 4;
const MAX_VM_MEMORY: u64 = 4 << 30;
/// The exit status that a shell reports after Ctrl-C.
const INTERRUPTED: u8 = 130;

#[derive(Args)]
pub(super) struct Run {
    /// An OCI image's name or source, or the folder of a VM's image [default: your installed tools, read-only]
    #[arg(long, value_name = "NAME|SOURCE|DIR")]
    image: Option<String>,
    /// What runs the guest: process, qemu, firecracker or cloud-hypervisor [default: qemu where KVM works, or else process]
    #[arg(long, value_parser = parse_enum::<Driver>)]
    driver: Option<Driver>,
    /// Also allow what this policy file, stored policy or preset allows
    #[arg(long, value_name = "FILE|NAME")]
    policy: Option<String>,
    /// Ask you about whatever no rule allows or denies, instead of refusing it
    #[arg(long)]
    ask: bool,
    /// Let the guest use the key in this variable, without seeing it. HOST is needed for a key that Porthole does not know
    #[arg(long = "key", value_name = "VARIABLE[=HOST]")]
    keys: Vec<KeyFlag>,
    /// Set an environment variable, which the guest can read
    #[arg(short, long, value_name = "K=V", value_parser = parse_pair::<EnvName, String>)]
    env: Vec<(EnvName, String)>,
    /// The memory size [default: 4GiB, or for a VM half of the machine's if that is less]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// Keep the sandbox after the command has exited
    #[arg(long)]
    keep: bool,
    /// The settings file, if Porthole has to be started
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The program, such as claude or codex, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Run {
    pub(super) async fn run(self, context: &Context) -> Result<ExitCode> {
        // Everything that can be refused or has to be asked comes before anything is started.
        ensure!(self.driver != Some(Driver::External), "the external driver cannot run a command");
        let (name, workspace, agent) = (random_name()?, Workspace::current()?, Agent::of(&self.command[0]));
        let mut own_policy = policy::choose(self.policy.as_deref(), &workspace)?;
        let keys = keys::collect(agent, &self.keys, own_policy.contains_key("service"))?;
        if self.ask {
            policy::ask_by_default(&mut own_policy);
        }
        let policy = policy::build(&name, own_policy, agent, &keys)?;

        let interrupted = shutdown_signal()?;
        let installation = Installation::find(context).await?;
        let cleanup = Cleanup::start(context, &installation, &name)?;
        // Set once there is a sandbox.
        let mut sandbox_client = None;
        let work = async {
            let client = installation.connect(context, self.config.as_deref()).await?;
            keys::store(&client, &name, &keys).await?;
            policy::apply(&client, policy).await?;
            let sandbox = self.create(&client, &name, &workspace, agent, &keys).await?;
            let client = sandbox_client.insert(client);
            let home = write_settings(client, &sandbox, &workspace, agent).await?;
            self.attach(client, &name, home, context).await
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            () = interrupted => Ok(INTERRUPTED),
        };
        if let Some(client) = &sandbox_client {
            report::summarise(client, &name, context.output)
                .await
                .unwrap_or_else(|error| notice(format!("{error:#}")));
        }
        let keep = self.keep && sandbox_client.is_some();
        if keep {
            notice(format!("the sandbox {name} is kept; remove it with: porthole sandbox delete {name}"));
        }
        drop(installation);
        cleanup.finish(keep).await?;
        outcome.map(ExitCode::from)
    }

    async fn create(
        &self,
        client: &Client,
        name: &Name,
        workspace: &Workspace,
        agent: Option<&Agent>,
        keys: &[Key],
    ) -> Result<Sandbox> {
        let image = self.image.clone().map(image::resolve_flag).transpose()?;
        let driver = match self.driver {
            Some(driver) => driver,
            None => choose_driver(client, image.as_deref()).await?,
        };
        let tools = if image.is_none() {
            Tools::of_caller(&self.command[0], workspace, driver)
        } else {
            Tools::default()
        };
        let mut env =
            BTreeMap::from_iter(PASSED_ON.into_iter().filter_map(|name| Some((name, env_var(name)?))));
        env.extend(tools.env);
        env.extend(agent.iter().flat_map(|agent| agent.environment()));
        let mut env = env
            .into_iter()
            .map(|(name, value)| Ok((name.parse()?, value)))
            .collect::<Result<BTreeMap<_, _>>>()?;
        env.extend(self.env.clone());
        if let Some(key) = keys.iter().find(|key| env.contains_key(&key.variable)) {
            anyhow::bail!("{} holds a key's placeholder, so --env cannot set it", key.variable);
        }

        let (machine_memory, machine_cpus) =
            (rustix::system::sysinfo().totalram, std::thread::available_parallelism()?.get());
        let new = NewSandbox {
            driver: Some(driver),
            credentials: image.as_deref().and_then(image::saved_credentials),
            image,
            // The image's own command is not wanted.
            entrypoint: Some(Vec::new()),
            policy: Some(name.clone()),
            env,
            mounts: [workspace.mounts.clone(), tools.mounts].concat(),
            cwd: Some(workspace.guest_folder.display().to_string()),
            cpus: driver.runs_vm().then_some(machine_cpus.min(MAX_VM_CPUS) as u8),
            memory: self.memory.or(driver.runs_vm().then_some(Size((machine_memory / 2).min(MAX_VM_MEMORY)))),
            disk: driver.runs_vm().then_some(porthole_config::sandbox::DEFAULT_OVERLAY_DISK),
            sleep: SleepChange { pause_after: Some(Period::Seconds(300)), ..SleepChange::default() },
            ..NewSandbox::named(name.clone())
        };
        let created = client.send(Method::POST, "/v1/sandboxes", &new);
        let sandbox: Sandbox = image::with_progress(client, "starting the sandbox".into(), created).await?;
        if let Some(emulation @ Accelerator::Emulation { .. }) = &sandbox.status.accelerator {
            notice(format!("the VM runs under {emulation}. Emulation is slow, and unsafe for hostile code"));
        }
        Ok(sandbox)
    }

    async fn attach(
        &self,
        client: &Client,
        name: &Name,
        home: Option<&str>,
        context: &Context,
    ) -> Result<u8> {
        let mut exec = Exec::of(&self.command);
        if let Some(home) = home {
            exec.env.insert("HOME".parse()?, home.into());
        }
        if io::stdin().is_terminal() && io::stdout().is_terminal() {
            stdio::request_terminal(&mut exec)?;
        }
        let (keyboard, mut prompter) = (Keyboard::default(), Prompter::new(client, name));
        let mut running = pin!(async {
            tokio::select! {
                status = stdio::run_attached(client, name, &exec, context.output, &keyboard) => status,
                never = report::announce_ports(client, name) => never,
            }
        });
        loop {
            // `running` is not polled during a question, so the guest cannot draw over it.
            tokio::select! {
                status = &mut running => return status,
                approval = prompter.next() => match exec.terminal.is_some() && io::stderr().is_terminal() {
                    true => prompter.ask(&approval, &keyboard).await,
                    false => Prompter::announce(&approval),
                },
            }
        }
    }
}

async fn choose_driver(client: &Client, image: Option<&str>) -> Result<Driver> {
    let status: SystemStatus = client.call(Method::GET, "/v1/status").await?;
    let obstacle = match status.roles.into_iter().find_map(|role| role.accelerator) {
        // An image folder is a VM's, so no other driver could run it.
        _ if image.is_some_and(|image| image.starts_with('/')) => return Ok(Driver::Qemu),
        None => "the host has not said whether KVM works".into(),
        Some(Accelerator::Emulation { reason }) => reason,
        Some(Accelerator::Kvm) => match porthole_vmm_agent::require_qemu() {
            Ok(()) => return Ok(Driver::Qemu),
            Err(error) => error.to_string(),
        },
    };
    notice(format!("cannot use a VM, so the sandbox shares this machine's kernel: {obstacle}"));
    Ok(Driver::Process)
}

/// Writes git's and the agent's settings into the guest's home. Returns [`SPARE_HOME`] if it had to use that.
async fn write_settings(
    client: &Client,
    sandbox: &Sandbox,
    workspace: &Workspace,
    agent: Option<&Agent>,
) -> Result<Option<&'static str>> {
    let file = |path: &str| GuestPath {
        client,
        sandbox: &sandbox.name,
        query: FileQuery { path: path.into(), user: None },
    };
    let mut files = vec![(".config/git/config", workspace.git_config())];
    if let Some(agent) = agent {
        // The placeholders are only known inside the guest.
        let (environment, mut bytes) = (file("/proc/self/environ").read_file().await?, Vec::new());
        StreamReader::new(environment).take(MAX_ENVIRONMENT_BYTES).read_to_end(&mut bytes).await?;
        let text = String::from_utf8_lossy(&bytes);
        let variables = text.split('\0').filter_map(|variable| variable.split_once('=')).collect();
        files.extend((agent.settings)(&variables, &workspace.guest_folder));
    }
    let write_to = async |home: &str| {
        for (path, text) in &files {
            let contents = stream::iter([Ok(text.clone().into())]).boxed();
            file(&format!("{home}/{path}")).write_file(contents, 0o600).await?;
        }
        anyhow::Ok(())
    };
    if write_to("~").await.is_ok() {
        return Ok(None);
    }
    write_to(SPARE_HOME).await.map(|()| Some(SPARE_HOME))
}

fn random_name() -> Result<Name> {
    let mut bytes = [0; 4];
    aws_lc_rs::rand::fill(&mut bytes).ok().context("the system has no randomness")?;
    Ok(format!("run-{:08x}", u32::from_ne_bytes(bytes)).parse()?)
}

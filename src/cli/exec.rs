//! `porthole exec` and `porthole process`: run programs in a sandbox, and manage those in the background.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use http::Method;
use porthole_api::model::{self, Process, Signal};
use porthole_config::{EnvName, Name, Period};

use super::context::Context;
use super::stdio::{self, Keyboard, LocalTerminal, Until};
use crate::flag_values::{parse_enum, parse_pair};
use crate::output::{cells, escaped};

#[derive(Args)]
pub(super) struct Exec {
    /// The sandbox, which is woken if it is asleep
    name: Name,
    /// Give the program a terminal
    #[arg(short = 't', long)]
    tty: bool,
    /// Input is always passed on. This flag changes nothing, and lets `-it` work
    #[arg(short = 'i', hide = true)]
    _interactive: bool,
    /// The working folder [default: the sandbox's, or else the user's home]
    #[arg(short = 'w', long, value_name = "DIR")]
    cwd: Option<String>,
    /// Set an environment variable
    #[arg(short, long, value_name = "K=V", value_parser = parse_pair::<EnvName, String>)]
    env: Vec<(EnvName, String)>,
    /// The user to run as, by name or number [default: the sandbox's]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Kill the program after this long, and exit with 124
    #[arg(long, value_name = "DUR")]
    timeout: Option<Period>,
    /// Start the program in the background, and print its id
    #[arg(short, long)]
    detach: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// List a sandbox's background processes
    #[command(visible_alias = "ls")]
    List {
        /// The sandbox
        name: Name,
    },
    /// Print a process's output, of which the last MiB is kept
    Output {
        #[command(flatten)]
        target: Target,
        /// Keep printing until the process exits
        #[arg(short, long)]
        follow: bool,
    },
    /// Follow a process's output, pass input to it, and exit with its status. Ctrl-C detaches, or Ctrl-] from a terminal
    Attach(Target),
    /// Kill a process and its process group
    Kill {
        #[command(flatten)]
        target: Target,
        /// The signal: HUP, INT, QUIT, KILL, USR1, USR2 or TERM
        #[arg(long, default_value = "KILL", value_parser = parse_signal)]
        signal: Signal,
    },
}

#[derive(Args)]
pub(super) struct Target {
    /// The sandbox
    name: Name,
    /// The id that `exec --detach` printed
    id: Name,
}

impl Exec {
    pub(super) async fn run(self, context: &Context) -> Result<ExitCode> {
        let Self { name, tty, cwd, env, user, timeout, detach, command, .. } = self;
        let (client, env) = (context.client()?, env.into_iter().collect());
        let mut exec = model::Exec { command, cwd, env, user, timeout, terminal: None };
        if tty {
            stdio::request_terminal(&mut exec)?;
        }
        if detach {
            let started =
                client.send(Method::POST, &format!("/v1/sandboxes/{name}/processes"), &exec).await?;
            return context
                .output
                .show(&started, |started: &Process| escaped(&started.id))
                .map(|()| ExitCode::SUCCESS);
        }
        stdio::run_attached(&client, &name, &exec, context.output, &Keyboard::default())
            .await
            .map(ExitCode::from)
    }
}

impl Command {
    pub(super) async fn run(self, context: &Context) -> Result<ExitCode> {
        let (client, output) = (context.client()?, context.output);
        match self {
            Self::List { name } => {
                let all: Vec<Process> = context.get(&format!("/v1/sandboxes/{name}/processes")).await?;
                output.show_table(&all, ["ID", "STATE", "STARTED", "COMMAND"], |process| {
                    let (started, command) =
                        (format!("{:.0}", process.started_at), process.command.join(" "));
                    cells([&escaped(&process.id), &state(process), &started, &escaped(&command)])
                })?;
            }
            Self::Output { target, follow } => {
                stdio::print(client.process_output(&target.path(), follow).await?, output, Until::End)
                    .await?;
            }
            Self::Attach(target) => {
                let process: Process = context.get(&target.path()).await?;
                let terminal = if process.terminal { LocalTerminal::make_raw()? } else { None };
                let (input, detached) = stdio::detachable_input(terminal.as_ref())?;
                let running = client.attach(&target.path(), input).await?;
                tokio::select! {
                    status = stdio::print(running, output, Until::Exit) => return status.map(ExitCode::from),
                    () = detached => {}
                }
            }
            Self::Kill { target, signal } => {
                let path = format!(
                    "{}?{}",
                    target.path(),
                    serde_urlencoded::to_string(model::KillQuery { signal })?
                );
                let process = client.call(Method::DELETE, &path).await?;
                output.show(&process, |process| format!("{}: {}", target.id, state(process)))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Target {
    fn path(&self) -> String {
        format!("/v1/sandboxes/{}/processes/{}", self.name, self.id)
    }
}

fn state(process: &Process) -> String {
    process.exit.map_or("running".into(), |status| format!("exited with {status}"))
}

fn parse_signal(text: &str) -> Result<Signal, String> {
    parse_enum(text.to_uppercase().trim_start_matches("SIG"))
}

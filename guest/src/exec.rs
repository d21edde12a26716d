//! Runs one job for the API or SSH, and streams its input, output and exit status over the host's connection.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::net::{Shutdown, TcpStream};
use std::thread;

use porthole_helper_protocol::{Frame, Job, Options, ProcessOperation, Program, Reply, Task, Terminal};
use rustix::process::Signal;

use crate::background::Launcher;
use crate::children::Children;
use crate::frames::{finish, finish_operation, reply, send, send_json};
use crate::kind::Kind;
use crate::running::{Running, forward_input};
use crate::{background, files, sftp, usage, users};

const OWN_PROGRAM: &str = "/proc/self/exe";

/// `env` is the sandbox's variables.
pub(crate) fn serve(
    host: &TcpStream,
    Job { task, terminal, options }: Job,
    mut env: BTreeMap<String, String>,
    kind: Kind,
    children: &Children,
) -> io::Result<()> {
    reply(host, Reply::Done)?;
    let Options { user, preferred_user, creates_folders_anywhere, cwd, env: own_env, timeout_seconds } =
        options;
    let user = user.or_else(|| preferred_user.filter(|user| users::look_up(Some(user)).is_ok()));
    env.extend(own_env.clone());
    let mut program = Program { command: Vec::new(), env, user, cwd };
    program.command = match task {
        Task::Program(command) => command,
        Task::Sftp => vec![OWN_PROGRAM.into(), sftp::ARGUMENT.into()],
        Task::Shell(line) => shell_command(line, &mut program),
        Task::Files(operation) => {
            if creates_folders_anywhere {
                // If this fails, so does the operation, which then says why.
                let _ = files::create_folders_for(&operation, program.user.as_deref());
            }
            program.command =
                vec![OWN_PROGRAM.into(), files::ARGUMENT.into(), serde_json::to_string(&operation)?];
            return hand_over(host, &program, children).or_else(|error| finish_operation(host, Err(error)));
        }
        Task::Processes(operation) => {
            if matches!(operation, ProcessOperation::Run { .. }) {
                set_login_variables(&mut program);
            }
            let launcher = Launcher { children, program, own_env, terminal, timeout_seconds };
            return background::serve(host, operation, launcher);
        }
        Task::Usage => {
            let usage = usage::measure(kind, children.home());
            return finish_operation(host, usage.and_then(|usage| send_json(host, &usage)));
        }
    };
    run_in_foreground(host, program, terminal, timeout_seconds, children)
}

fn run_in_foreground(
    host: &TcpStream,
    program: Program,
    terminal: Option<Terminal>,
    timeout_seconds: Option<u64>,
    children: &Children,
) -> io::Result<()> {
    let (mut running, input) = match Running::start(children, program, terminal, timeout_seconds) {
        Ok(started) => started,
        Err(error) => {
            send(host, &Frame::Stderr(format!("porthole: {error}\n").into()))?;
            return finish(
                host,
                &Frame::Exit(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }),
            );
        }
    };
    let (mut from_host, has_terminal) = (host.try_clone()?, running.has_terminal);
    let relay_input = move || {
        forward_input(&from_host, &input, has_terminal);
        drop(input);
        io::copy(&mut from_host, &mut io::sink())
    };
    let outcome = thread::Builder::new()
        .spawn(relay_input)
        .and_then(|_| running.read_until_exit(Some(host), |frame| send(host, &frame)))
        .and_then(|status| send(host, &Frame::Exit(status)));
    if outcome.is_err() {
        let _ = rustix::process::kill_process_group(
            running.pid,
            if has_terminal { Signal::HUP } else { Signal::KILL },
        );
    }
    let _ = host.shutdown(Shutdown::Write);
    running.discard_output().and(outcome)
}

/// Runs a program that takes over the connection, as its standard input.
fn hand_over(host: &TcpStream, program: &Program, children: &Children) -> io::Result<()> {
    let (_, discarded) = io::pipe()?;
    let stdio = [host.try_clone()?.into(), discarded.try_clone()?.into(), discarded.into()];
    children.spawn(program, stdio)?.1.read_exact(&mut [0])
}

fn shell_command(line: Option<String>, program: &mut Program) -> Vec<String> {
    let shell = set_login_variables(program);
    match line {
        Some(line) => vec![shell, "-c".into(), line],
        None => vec![shell, "-l".into()],
    }
}

/// Returns the user's shell.
fn set_login_variables(program: &mut Program) -> String {
    let account = users::look_up(program.user.as_deref()).ok();
    let (name, shell) = account.map_or((None, None), |account| (account.name, account.shell));
    let name = name.unwrap_or("root".into());
    let shell = shell.filter(|shell| File::open(shell).is_ok()).unwrap_or("/bin/sh".into());
    for (variable, value) in [("USER", &name), ("LOGNAME", &name), ("SHELL", &shell)] {
        program.env.entry(variable.into()).or_insert_with(|| value.clone());
    }
    shell
}

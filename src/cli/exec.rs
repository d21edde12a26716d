//! `porthole exec`: runs a program in a sandbox, and relays its standard streams.

use std::io::{self, Read, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Args;
use futures_util::Stream;
use porthole_api::client::{Output, Running};
use porthole_api::model::ExecEvent;
use porthole_config::Name;
use tokio::sync::mpsc;

use super::context::Context;

/// The exit status that a shell reports for a program killed by SIGPIPE.
const BROKEN_PIPE: u8 = 141;

#[derive(Args)]
pub(super) struct Exec {
    /// The sandbox, which is woken if it is asleep
    name: Name,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Exec {
    pub(super) async fn run(self, context: &Context) -> Result<ExitCode> {
        let running = context.client()?.exec(&self.name, self.command, stdin()).await?;
        let is_broken_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
        match if context.output.json { print_events(running).await } else { print_output(running).await } {
            Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => Ok(BROKEN_PIPE.into()),
            status => status.map(ExitCode::from),
        }
    }
}

async fn print_output(mut running: Running) -> Result<u8> {
    loop {
        match running.next_output().await? {
            Output::Stdout(bytes) => io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())?,
            Output::Stderr(bytes) => io::stderr().write_all(&bytes)?,
            Output::Exit(status) => return Ok(status),
        }
    }
}

async fn print_events(mut running: Running) -> Result<u8> {
    loop {
        let event = running.next_event().await?;
        writeln!(io::stdout(), "{}", serde_json::to_string(&event)?)?;
        match event {
            ExecEvent::Exit(status) => return Ok(status),
            ExecEvent::Error(reason) => bail!(reason),
            ExecEvent::Stdout(_) | ExecEvent::Stderr(_) => {}
        }
    }
}

/// Reads standard input on a plain thread, because tokio cannot shut down while one of its own threads is
/// blocked on a terminal.
fn stdin() -> impl Stream<Item = Vec<u8>> {
    let (sender, mut chunks) = mpsc::channel(4);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 32 * 1024];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
            if sender.blocking_send(buffer[..length].to_vec()).is_err() {
                break;
            }
        }
    });
    futures_util::stream::poll_fn(move |context| chunks.poll_recv(context))
}

//! Connects this process's standard streams and terminal to a program in a sandbox.

use std::io::{self, IsTerminal, Read, Write};
use std::sync::Arc;

use anyhow::{Result, bail};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use parking_lot::Mutex;
use porthole_api::client::{self, BROKEN, Client, Running};
use porthole_api::model::{Exec, ExecInput, Terminal};
use porthole_config::Name;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::context::env_var;
use crate::output::Output;

/// The exit status that a shell reports for a program killed by SIGPIPE.
const BROKEN_PIPE: u8 = 141;
/// Ctrl-]
const DETACH_KEY: u8 = 0x1d;
const DEFAULT_SIZE: Terminal = Terminal { columns: 80, rows: 24 };

type Input = BoxStream<'static, ExecInput>;

/// Asks for a terminal like this process's own.
pub(super) fn request_terminal(exec: &mut Exec) -> Result<()> {
    exec.terminal = Some(window_size());
    for variable in ["TERM", "COLORTERM"] {
        if let Some(value) = env_var(variable) {
            exec.env.entry(variable.parse()?).or_insert(value);
        }
    }
    Ok(())
}

/// Runs a program on this process's streams, and returns its exit status.
pub(super) async fn run_attached(
    client: &Client,
    sandbox: &Name,
    exec: &Exec,
    output: Output,
    keyboard: &Keyboard,
) -> Result<u8> {
    let terminal = if exec.terminal.is_some() { LocalTerminal::make_raw()? } else { None };
    let running = client.exec(sandbox, exec, input(terminal.as_ref(), None, keyboard.clone())?).await?;
    print(running, output, Until::Exit).await
}

/// Also returns a future that completes when the user presses the key that detaches from a terminal.
pub(super) fn detachable_input(
    terminal: Option<&LocalTerminal>,
) -> Result<(Input, WaitForCancellationFutureOwned)> {
    let detached = CancellationToken::new();
    Ok((
        input(terminal, terminal.map(|_| detached.clone()), Keyboard::default())?,
        detached.cancelled_owned(),
    ))
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Until {
    Exit,
    /// The output may end while the program still runs.
    End,
}

/// Returns the program's exit status, or 0 if it still runs.
pub(super) async fn print(mut running: Running, output: Output, until: Until) -> Result<u8> {
    while let Some(event) = running.next_event().await? {
        let json = output.json.then(|| serde_json::to_string(&event)).transpose()?;
        let printed = json.iter().try_for_each(|json| writeln!(io::stdout(), "{json}"));
        let printed = match event.try_into()? {
            client::Output::Exit(status) => return Ok(status),
            _ if output.json => printed,
            client::Output::Stdout(bytes) => {
                io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())
            }
            client::Output::Stderr(bytes) => io::stderr().write_all(&bytes),
        };
        match printed {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(BROKEN_PIPE),
            printed => printed?,
        }
    }
    if until == Until::Exit { bail!(BROKEN) } else { Ok(0) }
}

/// Lets this process read the user's keys for a moment, in place of the attached program.
#[derive(Clone, Default)]
pub(super) struct Keyboard(Arc<Mutex<KeyRoutes>>);

#[derive(Default)]
struct KeyRoutes {
    program: Option<mpsc::WeakSender<ExecInput>>,
    borrower: Option<mpsc::Sender<Vec<u8>>>,
}

impl Keyboard {
    pub(super) fn borrow(&self) -> mpsc::Receiver<Vec<u8>> {
        let (sender, keys) = mpsc::channel(64);
        self.0.lock().borrower = Some(sender);
        keys
    }

    /// Also resizes the program's terminal and back, which makes a full-screen program draw itself again.
    pub(super) fn give_back(&self) {
        let mut routes = self.0.lock();
        routes.borrower = None;
        let (size, program) = (window_size(), routes.program.as_ref().and_then(mpsc::WeakSender::upgrade));
        for size in [Terminal { columns: size.columns.max(2) - 1, ..size }, size] {
            program.iter().for_each(|program| _ = program.try_send(ExecInput::Resize(size)));
        }
    }
}

/// This process's terminal in raw mode, which passes every key to the program. Dropping this restores the terminal.
pub(super) struct LocalTerminal(Termios);

impl LocalTerminal {
    /// `None` if standard input is not a terminal.
    pub(super) fn make_raw() -> Result<Option<Self>> {
        if !io::stdin().is_terminal() {
            return Ok(None);
        }
        let original = termios::tcgetattr(io::stdin())?;
        let mut raw = original.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Some(Self(original)))
    }
}

impl Drop for LocalTerminal {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

fn window_size() -> Terminal {
    let size = termios::tcgetwinsize(io::stdout()).or_else(|_| termios::tcgetwinsize(io::stdin())).ok();
    let size = size.filter(|size| size.ws_col > 0 && size.ws_row > 0);
    size.map_or(DEFAULT_SIZE, |size| Terminal { columns: size.ws_col, rows: size.ws_row })
}

/// Standard input and, for a terminal, its size now and after each change.
fn input(
    terminal: Option<&LocalTerminal>,
    detached: Option<CancellationToken>,
    keyboard: Keyboard,
) -> Result<Input> {
    let (sender, mut chunks) = mpsc::channel(4);
    keyboard.0.lock().program = Some(sender.downgrade());
    // A plain thread, because tokio cannot shut down while one of its own threads is blocked on a terminal.
    std::thread::spawn(move || {
        let mut buffer = vec![0; 32 * 1024];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
            let borrower = keyboard.0.lock().borrower.clone();
            if let Some(borrower) = borrower {
                let _ = borrower.try_send(buffer[..length].into());
            } else if let Some(detached) = detached.as_ref().filter(|_| buffer[..length] == [DETACH_KEY]) {
                detached.cancel();
            } else if sender.blocking_send(ExecInput::stdin(&buffer[..length])).is_err() {
                break;
            }
        }
    });
    let stdin = stream::poll_fn(move |context| chunks.poll_recv(context));
    if terminal.is_none() {
        return Ok(stdin.boxed());
    }
    let mut changes = signal(SignalKind::window_change())?;
    let changes = stream::iter([()]).chain(stream::poll_fn(move |context| changes.poll_recv(context)));
    Ok(stream::select(stdin, changes.map(|()| ExecInput::Resize(window_size()))).boxed())
}

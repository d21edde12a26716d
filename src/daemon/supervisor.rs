//! Starts the four roles as processes, and starts again any that dies.

use std::fs::File;
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use porthole_config::settings::Settings;
use porthole_wire::{Role, StateDir};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::copies::Copies;
use super::state;

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A role that has lived this long has not crashed for the reason that it last did.
const HEALTHY_AFTER: Duration = Duration::from_secs(2);

pub(crate) struct Supervisor {
    keepers: JoinSet<()>,
    /// Each role's first start: it became ready, or it ended.
    first_starts: mpsc::Receiver<Result<()>>,
    stopping: watch::Sender<bool>,
    _lock: File,
}

impl Supervisor {
    /// The state folder has been entered.
    pub(crate) fn start(state: &StateDir, settings: &Settings) -> Result<Self> {
        let lock = state::lock("up")?;
        let mut settings = settings.clone();
        let copies = Copies::make(state, &mut settings)?;
        let settings = serde_json::to_string(&settings)? + "\n";
        let (first_start, first_starts) = mpsc::channel(Role::ALL.len());
        let (stopping, mut keepers) = (watch::Sender::new(false), JoinSet::new());
        for role in Role::ALL {
            let (state, settings, first_start) = (state.clone(), settings.clone(), Some(first_start.clone()));
            keepers
                .spawn(Keeper { role, state, settings, first_start, stopping: stopping.subscribe() }.keep());
        }
        tokio::spawn(copies.keep_current());
        Ok(Self { keepers, first_starts, stopping, _lock: lock })
    }

    /// Fails if a role cannot start at all. That role has said why.
    pub(crate) async fn until_ready(&mut self) -> Result<()> {
        while let Some(outcome) = self.first_starts.recv().await {
            outcome?;
        }
        Ok(())
    }

    /// Ends the roles. Sandboxes stay as they are.
    pub(crate) async fn stop(self) {
        self.stopping.send_replace(true);
        self.keepers.join_all().await;
    }
}

struct Keeper {
    role: Role,
    state: StateDir,
    /// As they were at the start, so that a later slip in the file cannot keep a role down.
    settings: String,
    first_start: Option<mpsc::Sender<Result<()>>>,
    stopping: watch::Receiver<bool>,
}

impl Keeper {
    async fn keep(mut self) {
        let (role, mut pause) = (self.role, FIRST_PAUSE);
        loop {
            let started = Instant::now();
            let ending = match self.run_once().await {
                Ok(None) => return,
                Ok(Some(status)) => status.to_string(),
                Err(error) => format!("{error:#}"),
            };
            if let Some(first_start) = self.first_start.take() {
                return drop(
                    first_start.send(Err(anyhow!("the {role} role could not start ({ending})"))).await,
                );
            }
            pause =
                if started.elapsed() > HEALTHY_AFTER { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
            tracing::warn!(%role, "ended ({ending}); starting it again");
            tokio::select! {
                () = tokio::time::sleep(pause) => {}
                _ = self.stopping.changed() => return,
            }
        }
    }

    /// `None` if it was stopped on purpose.
    async fn run_once(&mut self) -> Result<Option<ExitStatus>> {
        // This very program, even if its file has been replaced. In a group of its own, so that Ctrl-C
        // reaches the supervisor alone.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("porthole")
            .args([self.role.name(), "--supervised"])
            .env("PORTHOLE_DIR", self.state.root());
        command.env_remove("PORTHOLE_API_KEY").process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn()?;
        let (mut lifeline, mut output) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        lifeline.write_all(self.settings.as_bytes()).await?;

        loop {
            tokio::select! {
                status = child.wait() => return Ok(Some(status?)),
                Ok(_) = output.read_u8() => self.first_start = None,
                // Every role is built to be killed at any moment.
                _ = self.stopping.changed() => return Ok(child.kill().await.map(|()| None)?),
            }
        }
    }
}

//! The supervisor: starts this machine's roles as child processes, restarts any that die, and replaces them in a reload.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use futures_util::future::{join, join_all, pending, try_join_all};
use jiff::Timestamp;
use porthole_config::settings::Settings;
use porthole_edge::QuicSocket;
use porthole_runtime::StateDir;
use porthole_runtime::drain::RoleReport;
use porthole_wire::{Role, Version};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::child::{Child, Exited, Instruction};
use super::generation::Generation;
use super::inherited_fd::InheritedFd;
use super::state_dir;

const MIN_BACKOFF: Duration = Duration::from_millis(25);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// A process that ran this long resets the restart backoff.
const HEALTHY_AFTER: Duration = Duration::from_secs(2);
/// While the restart backoff is at most this long, connections stay queued for the role. Beyond it, they are closed.
const MAX_BACKOFF_WITH_QUEUEING: Duration = Duration::from_millis(500);
/// The timeout for each step of replacing a role. It exceeds the longest call that an old role may have to finish.
const STEP_TIMEOUT: Duration = Duration::from_secs(900);

/// Dropping the supervisor kills the roles, but not the sandboxes.
#[derive(Serialize, Deserialize)]
pub(crate) struct Supervisor {
    #[serde(rename = "retirees")]
    draining: Vec<DrainingProcess>,
    #[serde(rename = "posts")]
    roles: Vec<SupervisedRole>,
    generation: Generation,
    state: StateDir,
    lock: InheritedFd,
}

/// A role, and the process that currently runs it.
#[derive(Serialize, Deserialize)]
struct SupervisedRole {
    role: Role,
    #[serde(rename = "holder")]
    process: Option<Child>,
    /// The index of the QUIC socket on which an edge serves HTTP/3. Each reload advances it modulo the number of
    /// sockets, which for every role also limits how many old processes can be draining.
    #[serde(rename = "lane")]
    quic_index: u8,
    /// The pids of this role's draining processes, as of the last reload.
    #[serde(default)]
    predecessors: Vec<u32>,
}

/// A process that a reload has replaced, and that is finishing its open connections.
#[derive(Serialize, Deserialize)]
struct DrainingProcess {
    process: Child,
    #[serde(rename = "lane")]
    quic_index: u8,
    deadline: Option<Timestamp>,
}

impl Supervisor {
    /// Starts all roles. Call [`state_dir::prepare`] first.
    pub(crate) fn start(state: &StateDir, settings: &Settings) -> Result<Self> {
        let lock = InheritedFd(state_dir::lock("up")?.into());
        let generation = Generation::new(state, settings.clone(), None)?;
        generation.copies.remove_unused();
        let new_role = |role| SupervisedRole { role, process: None, quic_index: 0, predecessors: Vec::new() };
        let mut roles = Vec::from_iter(Role::enabled_by(settings).into_iter().map(new_role));
        roles.iter_mut().try_for_each(|role| role.spawn(state, &generation))?;
        Ok(Self { draining: Vec::new(), roles, generation, state: state.clone(), lock })
    }

    /// Waits until every role is ready. Fails if a role cannot start.
    pub(crate) async fn until_ready(&mut self) -> Result<()> {
        let Self { roles, generation, state, .. } = self;
        let unready = watch::Sender::new(roles.len());
        let start = async |role: &mut SupervisedRole| -> Result<Infallible> {
            role.until_ready(state, generation).await?;
            unready.send_modify(|count| *count -= 1);
            // Keep supervising this role, since other roles may need it in order to become ready.
            role.supervise(state, generation).await
        };
        let mut watcher = unready.subscribe();
        tokio::select! {
            failure = try_join_all(roles.iter_mut().map(start)) => failure.map(drop),
            _ = watcher.wait_for(|count| *count == 0) => Ok(()),
        }
    }

    /// Restarts roles that die, enforces drain deadlines and refreshes the edge's file copies. Cancel-safe.
    pub(crate) async fn supervise(&mut self) -> ! {
        let Self { draining, roles, generation, state, .. } = self;
        draining.retain(|old| !old.process.has_exited());
        tokio::join!(
            join_all(draining.iter_mut().map(DrainingProcess::enforce_deadline)),
            join_all(roles.iter_mut().map(|role| role.supervise(state, generation))),
            generation.copies.refresh_periodically()
        )
        .2
    }

    /// Replaces every role with a process of this binary and these settings. On failure, rolls all roles back.
    pub(super) async fn reload(&mut self, settings: Settings) -> Result<()> {
        let next = Generation::new(&self.state, settings, Some(&self.generation));
        let reload = async {
            let next = next?;
            let successors = self.prepare(&next, self.roles.len()).await?;
            let previous = std::mem::replace(&mut self.generation, next);
            // A control of protocol version 1 keeps its socket open while it drains. A role that reconnected before
            // the new control had bound its socket would wait in the old backlog, and receive no changes.
            if previous.version == Version::V1 {
                let _ = std::fs::remove_file(StateDir::socket(Role::Control, Version::V1));
            }
            let Err((touched, error)) = self.replace(successors, Some(&previous)).await else {
                return Ok(());
            };

            // Roll back. A role whose rollback fails is restarted like any role that has died.
            self.generation = previous;
            if let Ok(predecessors) = self.prepare(&self.generation, touched).await {
                let _ = self.replace(predecessors, None).await;
            }
            Err(error)
        };
        let outcome = reload.await;
        self.generation.copies.remove_unused();
        outcome
    }

    pub(super) fn state(&self) -> &StateDir {
        &self.state
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = &InheritedFd> {
        let current = self.roles.iter().flat_map(|role| &role.process);
        let processes = current.chain(self.draining.iter().map(|old| &old.process));
        processes.map(|process| &process.socket).chain(self.generation.descriptors()).chain([&self.lock])
    }

    /// Spawns replacements for the first `count` roles, and waits until each has loaded its settings and files.
    async fn prepare(&self, generation: &Generation, count: usize) -> Result<Vec<Child>> {
        let prepare = async |role: &SupervisedRole| {
            let mut successor =
                Child::spawn(role.role, &self.state, generation, role.next_quic_index(), true)?;
            with_timeout(successor.wait_for_report(RoleReport::Prepared)).await.map(|()| successor)
        };
        try_join_all(self.roles.iter().take(count).map(prepare)).await
    }

    /// Replaces the roles one at a time, supervising the others meanwhile. An error comes with the number of roles
    /// that need rolling back.
    async fn replace(
        &mut self,
        successors: Vec<Child>,
        previous: Option<&Generation>,
    ) -> Result<(), (usize, anyhow::Error)> {
        let Self { draining, roles, generation, state, .. } = self;
        for (position, successor) in successors.into_iter().enumerate() {
            let (done, rest) = roles.split_at_mut(position);
            let Some((role, waiting)) = rest.split_first_mut() else { break };
            let done = done.iter_mut().map(|role| (role, &*generation));
            let others = done.chain(waiting.iter_mut().map(|role| (role, previous.unwrap_or(generation))));
            // `pending` keeps this future from completing on a machine that has no other role.
            let others = join_all(others.map(|(role, generation)| role.supervise(state, generation)));
            let supervise_others = join(others, pending::<()>());
            tokio::select! {
                replaced = role.replace(successor, draining, generation) => replaced.map_err(|error| (position + 1, error))?,
                _ = supervise_others => {}
            }
        }
        Ok(())
    }
}

impl SupervisedRole {
    fn spawn(&mut self, state: &StateDir, generation: &Generation) -> Result<()> {
        let process = Child::spawn(self.role, state, generation, self.quic_index, false)?;
        self.process.insert(process).send_start(generation, &self.predecessors);
        Ok(())
    }

    async fn until_ready(&mut self, state: &StateDir, generation: &Generation) -> Result<()> {
        while let Some(process) = &mut self.process {
            match process.wait_for_report(RoleReport::Ready).await {
                Err(error) if Exited::is_sigkill(&error) => tracing::warn!("{error}; starting it again"),
                outcome => return outcome,
            }
            sleep(MIN_BACKOFF).await;
            self.spawn(state, generation)?;
        }
        Ok(())
    }

    async fn supervise(&mut self, state: &StateDir, generation: &Generation) -> ! {
        let (role, mut backoff, mut started) = (self.role, MIN_BACKOFF, Instant::now());
        loop {
            if let Some(process) = &mut self.process {
                let failure = process.wait_for_failure().await;
                tracing::warn!("{failure}; starting it again");
                // Back off only for a crash loop: a role that exits by itself soon after it starts.
                if Exited::is_sigkill(&failure) || started.elapsed() > HEALTHY_AFTER {
                    backoff = MIN_BACKOFF;
                }
            }
            self.process = None;
            if backoff > MAX_BACKOFF_WITH_QUEUEING {
                generation.ports.close_queued(role);
            }
            sleep(backoff).await;
            (backoff, started) = (MAX_BACKOFF.min(2 * backoff), Instant::now());
            if let Err(error) = self.spawn(state, generation) {
                tracing::warn!(%role, "cannot start the role: {error:#}");
            }
        }
    }

    async fn replace(
        &mut self,
        mut successor: Child,
        draining: &mut Vec<DrainingProcess>,
        generation: &Generation,
    ) -> Result<()> {
        if let Some(mut process) = self.process.take() {
            process.send(Instruction::Drain);
            // A process that exits instead of reporting, as the host does, has also released its lock.
            if with_timeout(process.wait_for_report(RoleReport::Released)).await.is_ok() {
                let deadline =
                    generation.drain.duration().and_then(|drain| Timestamp::now().checked_add(drain).ok());
                draining.push(DrainingProcess { process, quic_index: self.quic_index, deadline });
            }
        }
        self.quic_index = self.next_quic_index();
        // An old process that still uses this QUIC socket index must make room.
        let has_same_index =
            |old: &&mut DrainingProcess| (old.process.role, old.quic_index) == (self.role, self.quic_index);
        draining.iter_mut().filter(has_same_index).for_each(DrainingProcess::kill);
        let replaced = draining.iter().map(|old| &old.process).filter(|process| process.role == self.role);
        self.predecessors = replaced.filter_map(Child::id).collect();
        successor.send_start(generation, &self.predecessors);
        let ready = with_timeout(successor.wait_for_report(RoleReport::Ready)).await;
        ready.with_context(|| format!("the new {} role could not start", self.role))?;
        self.process = Some(successor);
        Ok(())
    }

    fn next_quic_index(&self) -> u8 {
        (self.quic_index + 1) % QuicSocket::COUNT
    }
}

impl DrainingProcess {
    async fn enforce_deadline(&mut self) {
        let left = self.deadline.map(|deadline| deadline.duration_since(Timestamp::now()));
        let left = left.map_or(Duration::MAX, |left| left.try_into().unwrap_or_default());
        if timeout(left, self.process.wait_for_exit()).await.is_err() {
            self.kill();
        }
    }

    fn kill(&mut self) {
        tracing::info!(role = %self.process.role, "killing a replaced process, which closes its remaining connections");
        self.process.kill();
    }
}

async fn with_timeout(step: impl Future<Output = Result<()>>) -> Result<()> {
    timeout(STEP_TIMEOUT, step).await.unwrap_or_else(|_| Err(anyhow!("timed out after {STEP_TIMEOUT:?}")))
}

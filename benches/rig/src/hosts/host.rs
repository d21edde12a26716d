//! The host role of a simulated host.

use std::collections::{HashMap, VecDeque};
use std::error::Error;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use porthole_cluster::tunnel::{Purpose, Stream, TunnelServer, write_version};
use porthole_cluster::watch_client::Follower;
use porthole_cluster::{Accepted, Membership};
use porthole_config::SandboxId;
use porthole_config::lifecycle::{Goal, IdleStatus, State, Status};
use porthole_runtime::channel::{self, Sender};
use porthole_wire::Version;
use porthole_wire::host::{Answer, FromHost, Refusal, Request, ToHost};
use porthole_wire::watch::{HostChange, Load, Report, Update};
use tokio::net::TcpListener;
use tokio::sync::Mutex;

const MEMORY: u64 = 512 << 30;

#[derive(Clone, Default)]
pub(super) struct Host(Arc<Mutex<HostState>>);

#[derive(Default)]
struct HostState {
    sandboxes: HashMap<SandboxId, State>,
    /// The sandboxes that have started, in the order in which they next pause or wake.
    started: VecDeque<SandboxId>,
    control: Option<Sender<Report>>,
}

impl Host {
    /// Returns how many changes of state that took: a real host reports two for a pause, and one for a wake.
    pub(super) async fn pause_or_wake(&self) -> Result<u64> {
        let host = &mut *self.0.lock().await;
        let id = host.started.pop_front().context("a host has no sandbox")?;
        let is_running = host.sandboxes.get(&id) == Some(&State::Running);
        let states: &[_] = if is_running { &[State::Pausing, State::Paused] } else { &[State::Running] };
        host.enter(&id, states).await?;
        host.started.push_back(id);
        Ok(states.len() as u64)
    }

    /// Accepts one connection at a time, which is enough because control is the only caller.
    pub(super) async fn accept_calls(self, listener: TcpListener, membership: Arc<Membership>) -> Result<()> {
        loop {
            // A leader may be killed at any moment.
            let Ok(Accepted { stream, peer, .. }) = membership.accept(listener.accept().await?.0).await
            else {
                continue;
            };
            ensure!(
                peer.is_some_and(|peer| membership.name_of(&peer).is_some()),
                "the caller is not a member"
            );
            let Ok(mut far_end) = TunnelServer::accept(stream).await else { continue };
            let Some((Purpose::Messages, messages)) = far_end.next().await else { continue };
            tokio::select! {
                answered = self.reply_to_calls(messages) => answered?,
                _ = far_end.next() => {}
            }
        }
    }

    async fn reply_to_calls(&self, mut stream: Stream) -> Result<()> {
        write_version(&mut stream, Version::NEWEST).await?;
        let (caller, mut calls) =
            channel::over::<FromHost, ToHost>(stream, Version::NEWEST, channel::MAX_FROM_CALLER)?;
        while let Some((message, _)) = calls.receive().await {
            let (tag, sandbox, request) = match message {
                ToHost::Call { tag, sandbox, request } => (tag, sandbox, request),
                ToHost::Images { tag } => {
                    caller.send(FromHost::Reply { tag, result: Err(Refusal::HostUnavailable) }).await?;
                    continue;
                }
                _ => break,
            };
            let host = &mut *self.0.lock().await;
            let result = match request {
                _ if !host.sandboxes.contains_key(&sandbox) => Err(Refusal::NoSandbox),
                Request::Inspect => Ok(Answer::IdleStatus(IdleStatus::default())),
                Request::SetState(Goal::Running) => {
                    host.enter(&sandbox, &[State::Starting, State::Running]).await?;
                    host.started.push_back(sandbox.clone());
                    caller.send(FromHost::Awake { sandbox }).await?;
                    Ok(Answer::Done)
                }
                request => bail!("{request:?} is not simulated"),
            };
            caller.send(FromHost::Reply { tag, result }).await?;
        }
        Ok(())
    }
}

impl HostState {
    async fn enter(&mut self, id: &SandboxId, states: &[State]) -> Result<()> {
        for state in states {
            self.sandboxes.insert(id.clone(), *state);
            self.control.as_ref().context("control is not connected")?.send(status(id, *state)).await?;
        }
        Ok(())
    }
}

impl Follower for Host {
    type Change = HostChange;

    async fn apply(
        &mut self,
        update: Update<HostChange>,
        reports: &Sender<Report>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let HostState { sandboxes, control, .. } = &mut *self.0.lock().await;
        let (before, is_first) = (sandboxes.len(), update.is_first());
        *control = Some(reports.clone());
        for (id, state) in sandboxes.iter().filter(|_| is_first) {
            reports.send(status(id, *state)).await?;
        }
        for change in update.changes {
            match change {
                HostChange::Sandbox(definition) => _ = sandboxes.entry(definition.id).or_default(),
                HostChange::SandboxDeleted(id) => {
                    sandboxes.remove(&id);
                    reports.send(Report::Removed { id }).await?;
                }
                _ => {}
            }
        }
        if is_first || sandboxes.len() != before {
            let load = Load { memory: MEMORY, sandboxes: sandboxes.len() as u64, ..Load::default() };
            reports.send(Report::Load(load)).await?;
        }
        Ok(())
    }
}

fn status(id: &SandboxId, state: State) -> Report {
    Report::Status { id: id.clone(), status: Status { state, ..Status::default() }, at: Timestamp::now() }
}

//! `rig hosts`: simulated hosts. Each host joins the cluster, watches control as host, gateway and tunnel, and accepts
//! control's calls, all with the real code over mutual TLS. It reports what a real host would, but runs no guests.

use std::collections::HashMap;
use std::error::Error;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use porthole_cluster::join::Token;
use porthole_cluster::tunnel::{Purpose, Stream, TunnelServer, write_version};
use porthole_cluster::watch_client::{Follower, follow};
use porthole_cluster::{Accepted, Membership};
use porthole_config::lifecycle::{Goal, IdleStatus, State, Status};
use porthole_config::settings::{Cluster, MachineRole, Settings};
use porthole_config::{Port, SandboxId};
use porthole_runtime::channel::Sender;
use porthole_runtime::{StateDir, channel};
use porthole_wire::host::{Answer, FromHost, Refusal, Request, ToHost};
use porthole_wire::watch::{GatewayChange, HostChange, Load, Report, TunnelChange, Update};
use porthole_wire::{Role, Version};
use serde::de::DeserializeOwned;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio::task::{JoinSet, LocalSet};

use crate::net;

const MEMORY: u64 = 512 << 30;

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// Simulate a host for each join token, until killed.
#[derive(clap::Args)]
pub(crate) struct Hosts {
    /// The address of the first host's tunnel. The other hosts use the following ports.
    address: SocketAddr,
    /// A file with a join token on each line.
    tokens: PathBuf,
    /// The folder for the hosts' certificates.
    folder: PathBuf,
}

#[derive(Clone, Default)]
struct Host(Arc<Mutex<HostState>>);

#[derive(Default)]
struct HostState {
    sandboxes: HashMap<SandboxId, State>,
    control: Option<Sender<Report>>,
}

/// A role that acknowledges its watch stream and otherwise ignores it.
struct PassiveRole<C>(PhantomData<C>);

impl Hosts {
    pub(crate) async fn serve(self) -> Result<()> {
        let mut joined = Vec::new();
        for (port, token) in (self.address.port()..).zip(std::fs::read_to_string(&self.tokens)?.lines()) {
            joined.push(self.join(port, token.parse()?).await?);
        }
        let run_all = async {
            let mut tasks = JoinSet::new();
            for ([own, gateway, tunnel], listener) in joined {
                let host = Host::default();
                tasks.spawn_local(host.clone().accept_calls(listener, Arc::clone(&tunnel)));
                tasks.spawn_local(watch_as(host, own));
                tasks.spawn_local(watch_as(PassiveRole::<GatewayChange>(PhantomData), gateway));
                tasks.spawn_local(watch_as(PassiveRole::<TunnelChange>(PhantomData), tunnel));
            }
            tasks.join_next().await.context("there is no token")??
        };
        LocalSet::new().run_until(run_all).await
    }

    async fn join(&self, port: u16, token: Token) -> Result<([Arc<Membership>; 3], TcpListener)> {
        const ROLES: [Role; 3] = [Role::Host, Role::Gateway, Role::Tunnel];
        let state = StateDir::new(self.folder.join(port.to_string()));
        ROLES.iter().try_for_each(|role| std::fs::create_dir_all(state.of(*role)))?;
        let cluster = Cluster {
            roles: [MachineRole::Host].into(),
            address: Some(self.address.ip()),
            tunnel_port: Port::new(port).context("the port is 0")?,
            ..Cluster::default()
        };
        token.redeem(&cluster, &state).await?;
        let settings = Settings { cluster: Some(cluster), ..Settings::default() };
        let [host, gateway, tunnel] =
            ROLES.map(|role| Membership::open(&settings, &state, role)?.context("the host has not joined"));
        Ok(([host?, gateway?, tunnel?], net::listen((self.address.ip(), port).into())?))
    }
}

async fn watch_as(role: impl Follower, membership: Arc<Membership>) -> Result<()> {
    follow(role, Some(&membership), || {}).await
}

impl Host {
    /// Accepts one connection at a time, which is enough because control is the only caller.
    async fn accept_calls(self, listener: TcpListener, membership: Arc<Membership>) -> Result<()> {
        loop {
            let Accepted { stream, peer, .. } = membership.accept(listener.accept().await?.0).await?;
            ensure!(
                peer.is_some_and(|peer| membership.name_of(&peer).is_some()),
                "the caller is not a member"
            );
            let mut far_end = TunnelServer::accept(stream).await?;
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
        while let Some((ToHost::Call { tag, sandbox, request }, _)) = calls.receive().await {
            let HostState { sandboxes, control } = &mut *self.0.lock().await;
            let result = match (sandboxes.get_mut(&sandbox), request) {
                (None, _) => Err(Refusal::NoSandbox),
                (Some(_), Request::Inspect) => Ok(Answer::IdleStatus(IdleStatus::default())),
                (Some(state), Request::SetState(Goal::Running)) => {
                    for next in [State::Starting, State::Running] {
                        *state = next;
                        let status = Status { state: next, ..Status::default() };
                        let report = Report::Status { id: sandbox.clone(), status, at: Timestamp::now() };
                        control.as_ref().context("control is not connected")?.send(report).await?;
                    }
                    caller.send(FromHost::Awake { sandbox }).await?;
                    Ok(Answer::Done)
                }
                (_, request) => bail!("{request:?} is not simulated"),
            };
            caller.send(FromHost::Reply { tag, result }).await?;
        }
        Ok(())
    }
}

impl Follower for Host {
    type Change = HostChange;

    async fn apply(&mut self, update: Update<HostChange>, reports: &Sender<Report>) -> Outcome {
        let HostState { sandboxes, control } = &mut *self.0.lock().await;
        let (before, is_first) = (sandboxes.len(), update.is_first());
        *control = Some(reports.clone());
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

impl<C: DeserializeOwned> Follower for PassiveRole<C> {
    type Change = C;

    async fn apply(&mut self, _: Update<C>, _: &Sender<Report>) -> Outcome {
        Ok(())
    }
}

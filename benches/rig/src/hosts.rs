//! Simulated hosts. Each joins, follows control in all three of its roles and takes control's calls at a tunnel of
//! its own, with the real code and over mutual TLS. It says what a real host would, and runs nothing.

use std::collections::HashMap;
use std::error::Error;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use porthole_cluster::join::Token;
use porthole_cluster::tunnel::{FarEnd, Purpose, Stream, write_version};
use porthole_cluster::watch_client::{Follower, follow};
use porthole_cluster::{Accepted, Membership};
use porthole_config::lifecycle::{Goal, State, Status, Wakefulness};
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

use crate::link;

const MEMORY: u64 = 512 << 30;

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// Be one host for each token, until ended.
#[derive(clap::Args)]
pub(crate) struct Hosts {
    /// Of the first one's tunnel. The others have the ports that follow.
    address: SocketAddr,
    /// A file with a join token on each line.
    tokens: PathBuf,
    /// For their certificates.
    folder: PathBuf,
}

#[derive(Clone, Default)]
struct Host(Arc<Mutex<Fleet>>);

#[derive(Default)]
struct Fleet {
    sandboxes: HashMap<SandboxId, State>,
    control: Option<Sender<Report>>,
}

/// A role that only reads what it is told, and acknowledges it.
struct Listener<C>(PhantomData<C>);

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
                tasks.spawn_local(host.clone().take_calls(listener, Arc::clone(&tunnel)));
                tasks.spawn_local(play(host, own));
                tasks.spawn_local(play(Listener::<GatewayChange>(PhantomData), gateway));
                tasks.spawn_local(play(Listener::<TunnelChange>(PhantomData), tunnel));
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
            tunnel_port: Port::new(port).context("0 is no port")?,
            ..Cluster::default()
        };
        token.redeem(&cluster, &state).await?;
        let settings = Settings { cluster: Some(cluster), ..Settings::default() };
        let [host, gateway, tunnel] =
            ROLES.map(|role| Membership::open(&settings, &state, role)?.context("it has not joined"));
        Ok(([host?, gateway?, tunnel?], link::listen((self.address.ip(), port).into())?))
    }
}

async fn play(role: impl Follower, membership: Arc<Membership>) -> Result<()> {
    follow(role, Some(&membership), || {}).await
}

impl Host {
    /// Only control calls, so one connection at a time will do.
    async fn take_calls(self, listener: TcpListener, membership: Arc<Membership>) -> Result<()> {
        loop {
            let Accepted { stream, peer, .. } = membership.accept(listener.accept().await?.0).await?;
            ensure!(peer.is_some_and(|peer| membership.name_of(&peer).is_some()), "a stranger has called");
            let mut far_end = FarEnd::accept(stream).await?;
            let Some((Purpose::Messages, messages)) = far_end.next().await else { continue };
            tokio::select! {
                answered = self.answer_all(messages) => answered?,
                _ = far_end.next() => {}
            }
        }
    }

    async fn answer_all(&self, mut stream: Stream) -> Result<()> {
        write_version(&mut stream, Version::NEWEST).await?;
        let (caller, mut calls) =
            channel::over::<FromHost, ToHost>(stream, Version::NEWEST, channel::MAX_FROM_CALLER)?;
        while let Some((ToHost::Call { tag, sandbox, request }, _)) = calls.receive().await {
            let Fleet { sandboxes, control } = &mut *self.0.lock().await;
            let result = match (sandboxes.get_mut(&sandbox), request) {
                (None, _) => Err(Refusal::NoSandbox),
                (Some(_), Request::Inspect) => Ok(Answer::Wakefulness(Wakefulness::default())),
                (Some(state), Request::Reach(Goal::Running)) => {
                    for next in [State::Starting, State::Running] {
                        *state = next;
                        let status = Status { state: next, ..Status::default() };
                        let report = Report::Status { id: sandbox.clone(), status, at: Timestamp::now() };
                        control.as_ref().context("control is away")?.send(report).await?;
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
        let Fleet { sandboxes, control } = &mut *self.0.lock().await;
        let before = sandboxes.len();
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
        if update.is_snapshot || sandboxes.len() != before {
            let load = Load { memory: MEMORY, sandboxes: sandboxes.len() as u64, ..Load::default() };
            reports.send(Report::Load(load)).await?;
        }
        Ok(())
    }
}

impl<C: DeserializeOwned> Follower for Listener<C> {
    type Change = C;

    async fn apply(&mut self, _: Update<C>, _: &Sender<Report>) -> Outcome {
        Ok(())
    }
}

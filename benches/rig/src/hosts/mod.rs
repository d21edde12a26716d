//! `rig hosts`: simulated hosts. Each host joins the cluster, watches control as host, gateway and tunnel, and accepts
//! control's calls, all with the real code over mutual TLS. It reports what a real host would, but runs no guests.

mod gateway;
mod host;

use std::cell::Cell;
use std::error::Error;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use porthole_cluster::Membership;
use porthole_cluster::join::Token;
use porthole_cluster::watch_client::{Follower, follow};
use porthole_config::Port;
use porthole_config::settings::{Cluster, MachineRole, Settings};
use porthole_runtime::StateDir;
use porthole_runtime::channel::Sender;
use porthole_wire::Role;
use porthole_wire::watch::{Report, TunnelChange, Update};
use tokio::io::{AsyncBufReadExt, BufReader, stdin};
use tokio::net::TcpListener;
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{Instant, sleep};

use self::gateway::Gateway;
use self::host::Host;
use crate::net;

const TICK: Duration = Duration::from_millis(5);

/// Simulate a host for each join token, until killed. Each line of input is a command:
///
/// `states COUNT RATE` pauses and wakes sandboxes, at RATE changes of state a second, until COUNT have been reported or the
/// next line comes. It then prints how many changes it has reported, and how many of those were events.
///
/// `log COUNT` has each gateway log COUNT entries, as fast as control takes them.
#[derive(clap::Args)]
pub(crate) struct Hosts {
    /// The address of the first host's tunnel. The other hosts use the following ports.
    address: SocketAddr,
    /// A file with a join token on each line.
    tokens: PathBuf,
    /// The folder for the hosts' certificates.
    folder: PathBuf,
}

struct Tunnel;

impl Hosts {
    pub(crate) async fn serve(self) -> Result<()> {
        let mut joined = Vec::new();
        for (port, token) in (self.address.port()..).zip(std::fs::read_to_string(&self.tokens)?.lines()) {
            joined.push(self.join(port, token.parse()?).await?);
        }
        let run_all = async {
            let (mut tasks, mut hosts, mut unlogged) = (JoinSet::new(), Vec::new(), Vec::new());
            for ([own, gateway, tunnel], listener) in joined {
                let host = Host::default();
                tasks.spawn_local(host.clone().accept_calls(listener, Arc::clone(&tunnel)));
                tasks.spawn_local(watch_as(host.clone(), own));
                let simulated = Gateway::new(&gateway);
                unlogged.push(Rc::clone(&simulated.unlogged));
                tasks.spawn_local(watch_as(simulated, gateway));
                tasks.spawn_local(watch_as(Tunnel, tunnel));
                hosts.push(host);
            }
            tasks.spawn_local(obey(hosts, unlogged));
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

async fn obey(hosts: Vec<Host>, unlogged: Vec<Rc<Cell<u64>>>) -> Result<()> {
    let mut lines = BufReader::new(stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["states", count, rate] => {
                let (count, rate, started) = (count.parse::<u64>()?, rate.parse::<f64>()?, Instant::now());
                let (mut changes, mut events, mut hosts) = (0, 0, hosts.iter().cycle());
                while changes < count {
                    if changes as f64 <= started.elapsed().as_secs_f64() * rate {
                        changes += hosts.next().context("there is no host")?.pause_or_wake().await?;
                        events += 1;
                        continue;
                    }
                    tokio::select! {
                        () = sleep(TICK) => {}
                        _ = lines.next_line() => break,
                    }
                }
                println!("{changes} {events}");
            }
            ["log", count] => {
                let count = count.parse()?;
                unlogged.iter().for_each(|unlogged| unlogged.set(count));
            }
            _ => bail!("{line:?} is no command"),
        }
    }
    Ok(())
}

impl Follower for Tunnel {
    type Change = TunnelChange;

    async fn apply(
        &mut self,
        _: Update<TunnelChange>,
        _: &Sender<Report>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        Ok(())
    }
}

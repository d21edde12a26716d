//! The tunnel role: the way to this machine's host from the others. It passes their calls on, and carries the
//! connections that come of them. It holds nothing but its certificate.

use std::collections::HashMap;
use std::error::Error;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use porthole_cluster::tunnel::{FarEnd, Purpose, Stream, write_version};
use porthole_cluster::watch_client::Follower;
use porthole_cluster::{Accepted, Membership, Protocol, watch_client};
use porthole_config::settings::Settings;
use porthole_runtime::channel::Sender;
use porthole_runtime::drain::RoleProcess;
use porthole_runtime::metrics::PREVIEW_BYTES;
use porthole_runtime::{StateDir, channel, drain};
use porthole_wire::host::{FromHost, ToHost};
use porthole_wire::watch::{Report, TunnelChange, Update};
use porthole_wire::{Role, Version};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::proxy::{self, Socket, Workers};

/// After this a connection is closed whose caller has not come for it.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Tunnel {
    membership: Arc<Membership>,
    listener: std::net::TcpListener,
}

/// The connections that the host has passed back, by the tags of their calls.
#[derive(Clone, Default)]
struct Unclaimed(Arc<Mutex<HashMap<u64, (OwnedFd, Instant)>>>);

struct Unconcerned;

impl Tunnel {
    pub fn prepare(settings: &Settings, state: &StateDir, listener: std::net::TcpListener) -> Result<Self> {
        let membership = Membership::open(settings, state, Role::Tunnel)?.context("there is no [cluster]")?;
        Ok(Self { membership, listener })
    }

    pub async fn run(self, process: &RoleProcess) -> Result<()> {
        let Self { membership, listener } = self;
        let (listener, workers) = (TcpListener::from_std(listener)?, Workers::start(None)?);
        let (informed, is_informed) = tokio::sync::oneshot::channel();
        let accept = async {
            // The list of machines on disk may be of any age.
            let _ = is_informed.await;
            process.ready();
            loop {
                workers.serve(porthole_runtime::tcp::accept(&listener).await.0, |stream| {
                    serve(stream, Arc::clone(&membership))
                });
            }
        };
        let serve = async {
            drain::until_draining(accept).await;
            process.release_and_drain().await;
        };
        tokio::select! {
            never = watch_client::follow(Unconcerned, Some(&membership), || _ = informed.send(())) => never,
            () = serve => Ok(()),
        }
    }
}

/// Ending cuts all that the connection carries.
async fn serve(stream: TcpStream, membership: Arc<Membership>) -> Option<()> {
    let Accepted { stream, protocol, version, peer, .. } = membership.accept(stream).await.ok()?;
    let may_come =
        |role| protocol == Protocol::Tunnel && matches!(role, Role::Control | Role::Edge | Role::Host);
    let peer = peer.filter(|peer| may_come(peer.role) && membership.name_of(peer).is_some())?;
    let mut far_end = FarEnd::accept(stream).await.ok()?;
    let (unclaimed, mut streams) = (Unclaimed::default(), JoinSet::new());
    let carry_all = async {
        while let Some((purpose, stream)) = far_end.next().await {
            while streams.try_join_next().is_some() {}
            match purpose {
                Purpose::Messages => {
                    _ = streams.spawn(pass_messages(stream, version, peer.role, unclaimed.clone()))
                }
                Purpose::Claim(tag) => match unclaimed.lock().remove(&tag) {
                    Some((guest, _)) => _ = streams.spawn(carry(guest, stream, peer.role)),
                    None => stream.cutter().cut(),
                },
            }
        }
    };
    tokio::select! {
        () = carry_all => None,
        () = membership.parting_with(&peer) => None,
        never = unclaimed.keep_sweeping() => never,
    }
}

async fn pass_messages(
    mut stream: Stream,
    version: Version,
    role: Role,
    unclaimed: Unclaimed,
) -> io::Result<()> {
    let (to_host, mut from_host) = channel::connect_up_to::<ToHost, FromHost>(Role::Host, version).await?;
    let version = to_host.version();
    write_version(&mut stream, version).await?;
    let (to_peer, mut from_peer) =
        channel::over::<FromHost, ToHost>(stream, version, channel::MAX_FROM_CALLER)?;
    let inward = async {
        let _ = to_host.send(ToHost::OnBehalfOf(role)).await;
        while let Some((message, _)) = from_peer.receive().await {
            // If this fails, the host's last words are still to be passed on.
            let _ = to_host.send(message).await;
        }
    };
    let outward = async {
        while let Some((message, mut descriptors)) = from_host.receive().await {
            if let (FromHost::Reply { tag, .. }, Some(guest)) = (&message, descriptors.pop()) {
                unclaimed.lock().insert(*tag, (guest, Instant::now()));
            }
            let _ = to_peer.send(message).await;
        }
    };
    let has_host_left = tokio::select! {
        () = inward => false,
        () = outward => true,
        never = announce_retirement(&to_peer) => never,
    };
    // The last sender hangs up only after what it has queued, whereas the receiver would do so at once.
    drop(to_peer);
    while has_host_left && from_peer.receive().await.is_some() {}
    Ok(())
}

async fn announce_retirement(peer: &Sender<FromHost>) -> ! {
    drain::draining().await;
    let _ = peer.send(FromHost::Superseded).await;
    std::future::pending().await
}

async fn carry(guest: OwnedFd, mut stream: Stream, role: Role) -> io::Result<()> {
    let guest = Socket::new(TcpStream::from_std(guest.into())?);
    let mut guest = if role == Role::Edge { guest.metered_by(&PREVIEW_BYTES) } else { guest };
    let (cord, cutter) = (guest.reset_handle(), stream.cutter());
    proxy::join(&mut guest, &mut stream).await.inspect_err(|_| {
        cord.reset();
        cutter.cut();
    })
}

impl Unclaimed {
    async fn keep_sweeping(&self) -> ! {
        loop {
            tokio::time::sleep(CLAIM_TIMEOUT).await;
            self.lock().retain(|_, (_, since)| since.elapsed() < CLAIM_TIMEOUT);
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<u64, (OwnedFd, Instant)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Follower for Unconcerned {
    type Change = TunnelChange;

    async fn apply(
        &mut self,
        _: Update<TunnelChange>,
        _: &Sender<Report>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        Ok(())
    }
}

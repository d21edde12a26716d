//! The tunnel role, through which the other machines of a cluster reach this machine's host. The tunnel relays their
//! calls to the host, and carries the guest connections that the calls return. It stores nothing but its own
//! identity.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;
use porthole_cluster::tunnel::{Purpose, Stream, TunnelServer, write_version};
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

use crate::proxy::{self, BoxError, Socket, Workers};

/// How long a guest connection waits for its caller to claim it, before it is closed.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Tunnel {
    membership: Arc<Membership>,
    listener: std::net::TcpListener,
}

/// The guest connections that the host has returned and no caller has claimed yet, by the tag of the call.
type UnclaimedConnections = Arc<Mutex<HashMap<u64, (OwnedFd, Instant)>>>;

/// Watches control only for membership updates, which the watch client applies itself.
struct MembershipOnly;

impl Tunnel {
    pub fn prepare(settings: &Settings, state: &StateDir, listener: std::net::TcpListener) -> Result<Self> {
        let membership = Membership::open(settings, state, Role::Tunnel)?.context("there is no [cluster]")?;
        Ok(Self { membership, listener })
    }

    pub fn run(self, process: &RoleProcess) -> LocalBoxFuture<'_, Result<()>> {
        Box::pin(self.serve(process))
    }

    async fn serve(self, process: &RoleProcess) -> Result<()> {
        let Self { membership, listener } = self;
        let (listener, workers) = (TcpListener::from_std(listener)?, Workers::start(None)?);
        let (synced, first_sync) = tokio::sync::oneshot::channel();
        let accept = async {
            // Accept nothing before control's first update: the member list on disk may name machines that have since
            // been removed.
            let _ = first_sync.await;
            process.ready();
            loop {
                let (stream, _) = porthole_runtime::tcp::accept(&listener).await;
                workers.serve(stream, |stream| serve(stream, Arc::clone(&membership)));
            }
        };
        let serve = async {
            drain::until_draining(accept).await;
            process.release_and_drain().await;
        };
        tokio::select! {
            never = watch_client::follow(MembershipOnly, Some(&membership), || _ = synced.send(())) => never,
            () = serve => Ok(()),
        }
    }
}

/// Serves one connection from another machine. Returning resets all of the connection's streams.
async fn serve(stream: TcpStream, membership: Arc<Membership>) -> Option<()> {
    let Accepted { stream, protocol, version, peer, .. } = membership.accept(stream).await.ok()?;
    let is_allowed =
        |role| protocol == Protocol::Tunnel && matches!(role, Role::Control | Role::Edge | Role::Host);
    let peer = peer.filter(|peer| is_allowed(peer.role) && membership.name_of(peer).is_some())?;
    let mut far_end = TunnelServer::accept(stream).await.ok()?;
    let (unclaimed, mut streams) = (UnclaimedConnections::default(), JoinSet::new());
    let serve_streams = async {
        while let Some((purpose, stream)) = far_end.next().await {
            while streams.try_join_next().is_some() {}
            match purpose {
                Purpose::Messages => {
                    _ = streams.spawn(relay_messages(stream, version, peer.role, unclaimed.clone()))
                }
                Purpose::Claim(tag) => match unclaimed.lock().remove(&tag) {
                    Some((guest, _)) => _ = streams.spawn(splice_guest(guest, stream, peer.role)),
                    None => stream.reset_handle().cut(),
                },
            }
        }
    };
    tokio::select! {
        () = serve_streams => None,
        () = membership.wait_until_removed(&peer) => None,
        never = expire_periodically(&unclaimed) => never,
    }
}

async fn relay_messages(
    mut stream: Stream,
    version: Version,
    role: Role,
    unclaimed: UnclaimedConnections,
) -> io::Result<()> {
    let (to_host, mut from_host) = channel::connect_up_to::<ToHost, FromHost>(Role::Host, version).await?;
    let version = to_host.version();
    write_version(&mut stream, version).await?;
    let (to_peer, mut from_peer) =
        channel::over::<FromHost, ToHost>(stream, version, channel::MAX_FROM_CALLER)?;
    let to_host_relay = async {
        let _ = to_host.send(ToHost::OnBehalfOf(role)).await;
        while let Some((message, _)) = from_peer.receive().await {
            // Ignore a failure: the host has gone, but its last messages must still reach the peer.
            let _ = to_host.send(message).await;
        }
    };
    let to_peer_relay = async {
        while let Some((message, mut descriptors)) = from_host.receive().await {
            if let (FromHost::Reply { tag, .. }, Some(guest)) = (&message, descriptors.pop()) {
                unclaimed.lock().insert(*tag, (guest, Instant::now()));
            }
            let _ = to_peer.send(message).await;
        }
    };
    let has_host_left = tokio::select! {
        () = to_host_relay => false,
        () = to_peer_relay => true,
        never = announce_drain(&to_peer) => never,
    };
    // Dropping the last sender closes the stream after the queued messages have gone out. Dropping the receiver would
    // close the stream at once, so the receiver is kept until the peer closes.
    drop(to_peer);
    while has_host_left && from_peer.receive().await.is_some() {}
    Ok(())
}

async fn announce_drain(peer: &Sender<FromHost>) -> ! {
    drain::draining().await;
    let _ = peer.send(FromHost::Superseded).await;
    std::future::pending().await
}

async fn splice_guest(guest: OwnedFd, mut stream: Stream, role: Role) -> io::Result<()> {
    let guest = Socket::new(TcpStream::from_std(guest.into())?);
    let mut guest = if role == Role::Edge { guest.with_metric(&PREVIEW_BYTES) } else { guest };
    let (guest_reset, stream_reset) = (guest.reset_handle(), stream.reset_handle());
    proxy::splice_untracked(&mut guest, &mut stream).await.inspect_err(|_| {
        guest_reset.reset();
        stream_reset.cut();
    })
}

async fn expire_periodically(unclaimed: &UnclaimedConnections) -> ! {
    loop {
        tokio::time::sleep(CLAIM_TIMEOUT).await;
        unclaimed.lock().retain(|_, (_, since)| since.elapsed() < CLAIM_TIMEOUT);
    }
}

impl Follower for MembershipOnly {
    type Change = TunnelChange;

    async fn apply(&mut self, _: Update<TunnelChange>, _: &Sender<Report>) -> Result<(), BoxError> {
        Ok(())
    }
}

//! Sends sandbox events to the other roles: reports to control, and notifications to the peers that are
//! connected to the host's socket. A role that reconnects is sent the current state.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use porthole_config::SandboxId;
use porthole_netd::Slot;
use porthole_runtime::channel::{Closed, Sender};
use porthole_runtime::drain;
use porthole_wire::Role;
use porthole_wire::host::{FromHost, MIGRATION_DRAIN_TIMEOUT};
use porthole_wire::watch::Report;
use tokio::sync::{Mutex, oneshot, watch};
use tokio::time::timeout;

/// How long a slow role may block a sandbox before the host closes that role's connection.
const TIMEOUT: Duration = Duration::from_secs(3);
/// How long a draining host keeps accepting calls while it waits for a moment with none in flight.
const IDLE_WAIT: Duration = Duration::from_secs(120);
/// The most status reports to buffer while control is disconnected. The oldest are dropped first.
const MAX_BUFFERED_REPORTS: usize = 65_536;

/// Locks are held while sending, so that messages cannot be reordered.
#[derive(Default)]
pub(crate) struct Notifier {
    reports: Mutex<Reports>,
    /// A role has several connections after a reload, while its old process drains.
    peers: Mutex<Vec<Arc<Peer>>>,
    is_draining: AtomicBool,
    awake: Mutex<HashSet<SandboxId>>,
    next_tag: AtomicU64,
}

/// The host's direction of control's watch stream.
#[derive(Default)]
struct Reports {
    control: Option<Sender<Report>>,
    buffered: VecDeque<Report>,
}

/// One role's connection to the host's socket.
pub(crate) struct Peer {
    role: Role,
    sender: Mutex<Option<Sender<FromHost>>>,
    /// The `Quiesce` messages that the peer has yet to acknowledge, by tag.
    quiescing: Mutex<HashMap<u64, oneshot::Sender<()>>>,
    /// A remote peer is notified only about the sandboxes that it has used. `None` for a local peer.
    subscriptions: Option<Mutex<HashSet<SandboxId>>>,
}

impl Notifier {
    /// Sends control the buffered reports, and then `current`, which is read lazily under the lock, so
    /// that it cannot be older than a report that has already been sent.
    pub(crate) async fn control_connected(
        &self,
        control: &Sender<Report>,
        current: impl Iterator<Item = Report>,
    ) -> Result<(), Closed> {
        let mut reports = self.reports.lock().await;
        reports.control = Some(control.clone());
        while let Some(buffered) = reports.buffered.pop_front() {
            control.send(buffered).await?;
        }
        for report in current {
            control.send(report).await?;
        }
        Ok(())
    }

    pub(crate) async fn report(&self, report: Report) {
        let mut reports = self.reports.lock().await;
        if let Some(control) = &reports.control {
            if matches!(timeout(TIMEOUT, control.send(report.clone())).await, Ok(Ok(()))) {
                return;
            }
            control.close();
            reports.control = None;
        }
        if matches!(&report, Report::Status { status, .. } if status.state.is_settled()) {
            if reports.buffered.len() >= MAX_BUFFERED_REPORTS {
                reports.buffered.pop_front();
            }
            reports.buffered.push_back(report);
        }
    }

    pub(crate) async fn add_peer(&self, role: Role, is_remote: bool, sender: Sender<FromHost>) -> Arc<Peer> {
        let (sender, subscriptions) = (Mutex::new(Some(sender)), is_remote.then(Mutex::default));
        let peer = Arc::new(Peer { role, sender, quiescing: Mutex::default(), subscriptions });
        let mut sender = peer.sender.lock().await;
        self.peers.lock().await.push(Arc::clone(&peer));
        let awake = if is_remote { HashSet::new() } else { self.awake.lock().await.clone() };
        for sandbox in awake {
            send(&mut sender, FromHost::Awake { sandbox }, Vec::new()).await;
        }
        Arc::clone(&peer)
    }

    /// Subscribes a remote peer to a sandbox. Must precede the peer's call or activity report for that
    /// sandbox.
    pub(crate) async fn subscribe(&self, peer: &Peer, sandbox: &SandboxId) {
        if let Some(subscriptions) = &peer.subscriptions
            && subscriptions.lock().await.insert(sandbox.clone())
        {
            let mut sender = peer.sender.lock().await;
            if self.awake.lock().await.contains(sandbox) {
                send(&mut sender, FromHost::Awake { sandbox: sandbox.clone() }, Vec::new()).await;
            }
        }
    }

    /// Unsubscribes all peers from a sandbox that has been deleted or evicted.
    pub(crate) async fn unsubscribe_all(&self, sandbox: &SandboxId) {
        for peer in self.peers().await {
            if let Some(subscriptions) = &peer.subscriptions {
                subscriptions.lock().await.remove(sandbox);
            }
        }
    }

    /// Removes a disconnected peer, and stops waiting for its acknowledgements.
    pub(crate) async fn remove_peer(&self, peer: &Arc<Peer>) {
        self.peers.lock().await.retain(|other| !Arc::ptr_eq(other, peer));
        peer.sender.lock().await.take();
        peer.quiescing.lock().await.clear();
    }

    /// Finishes the calls in flight, and tells the peers to send all other calls to the next host process.
    pub(crate) async fn drain(&self) {
        let _ = timeout(IDLE_WAIT, drain::idle()).await;
        self.is_draining.store(true, Ordering::SeqCst);
        drain::idle().await;
        self.report(Report::Draining).await;
        broadcast(self.peers().await, || FromHost::Reloading).await;
        drain::idle().await;
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::SeqCst)
    }

    /// Sends the gateways the listening sockets of a sandbox's slot, or tells them that it has no slot.
    pub(crate) async fn send_sockets(&self, sandbox: &SandboxId, slot: &watch::Sender<Option<Arc<Slot>>>) {
        for peer in self.peers().await {
            peer.send_sockets(sandbox, slot).await;
        }
    }

    pub(crate) async fn notify_awake(&self, sandbox: &SandboxId) {
        self.awake.lock().await.insert(sandbox.clone());
        broadcast(self.subscribers(sandbox).await, || FromHost::Awake { sandbox: sandbox.clone() }).await;
    }

    pub(crate) async fn notify_ended(&self, sandbox: &SandboxId) {
        self.awake.lock().await.remove(sandbox);
        broadcast(self.subscribers(sandbox).await, || FromHost::SlotRemoved { sandbox: sandbox.clone() })
            .await;
    }

    /// Returns when every peer has reported the sandbox's activity, and has agreed to wake the sandbox before
    /// sending it anything more.
    pub(crate) async fn quiesce(&self, sandbox: &SandboxId) {
        self.quiesce_peers(sandbox, false).await;
    }

    /// Like [`Self::quiesce`], but gives requests in flight time to finish, since a migration closes them.
    pub(crate) async fn quiesce_for_migration(&self, sandbox: &SandboxId) {
        self.quiesce_peers(sandbox, true).await;
    }

    async fn quiesce_peers(&self, sandbox: &SandboxId, is_migrating: bool) {
        self.awake.lock().await.remove(sandbox);
        let tag = self.next_tag.fetch_add(1, Ordering::Relaxed);
        join_all(self.subscribers(sandbox).await.iter().map(|peer| peer.quiesce(tag, sandbox, is_migrating)))
            .await;
    }

    async fn subscribers(&self, sandbox: &SandboxId) -> Vec<Arc<Peer>> {
        let mut subscribers = Vec::new();
        for peer in self.peers().await {
            let is_subscribed = match &peer.subscriptions {
                Some(subscriptions) => subscriptions.lock().await.contains(sandbox),
                None => true,
            };
            subscribers.extend(is_subscribed.then_some(peer));
        }
        subscribers
    }

    async fn peers(&self) -> Vec<Arc<Peer>> {
        self.peers.lock().await.clone()
    }
}

impl Peer {
    pub(crate) async fn send_sockets(&self, sandbox: &SandboxId, slot: &watch::Sender<Option<Arc<Slot>>>) {
        if self.role != Role::Gateway {
            return;
        }
        let (mut gateway, sandbox) = (self.sender.lock().await, sandbox.clone());
        // Read the slot only under the lock, so that the gateway's last message is always the current one.
        let slot = slot.borrow().clone();
        match slot.map(|slot| slot.sockets()) {
            Some(Ok(sockets)) => _ = send(&mut gateway, FromHost::SlotReady { sandbox }, sockets).await,
            Some(Err(_)) => _ = gateway.take().inspect(Sender::close),
            None => _ = send(&mut gateway, FromHost::SlotRemoved { sandbox }, Vec::new()).await,
        }
    }

    pub(crate) async fn acknowledge(&self, tag: u64) {
        self.quiescing.lock().await.remove(&tag);
    }

    async fn quiesce(&self, tag: u64, sandbox: &SandboxId, is_migrating: bool) {
        let (ack, acknowledged) = oneshot::channel();
        self.quiescing.lock().await.insert(tag, ack);
        let message = FromHost::Quiesce { tag, sandbox: sandbox.clone(), is_migrating };
        let limit = if is_migrating { TIMEOUT + MIGRATION_DRAIN_TIMEOUT } else { TIMEOUT };
        let is_sent = send(&mut *self.sender.lock().await, message, Vec::new()).await;
        if is_sent && timeout(limit, acknowledged).await.is_err() {
            self.sender.lock().await.take().inspect(Sender::close);
        }
        self.acknowledge(tag).await;
    }
}

async fn broadcast(peers: Vec<Arc<Peer>>, message: impl Fn() -> FromHost) {
    for peer in peers {
        send(&mut *peer.sender.lock().await, message(), Vec::new()).await;
    }
}

/// Returns whether the message was sent. On failure the connection is closed, so that the peer reconnects and
/// gets the current state.
async fn send(role: &mut Option<Sender<FromHost>>, message: FromHost, descriptors: Vec<OwnedFd>) -> bool {
    let Some(sender) = role else { return false };
    if !matches!(timeout(TIMEOUT, sender.send_with(message, descriptors)).await, Ok(Ok(()))) {
        sender.close();
        *role = None;
    }
    role.is_some()
}

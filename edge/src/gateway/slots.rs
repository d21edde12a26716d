//! Listens on the sockets that the host has opened in each slot and passed to the gateway.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use porthole_cluster::HostEvent;
use porthole_config::policy::Transport;
use porthole_config::{Port, SandboxId};
use porthole_netd::Sockets;
use porthole_runtime::{CancelFlag, drain};
use rustix::net::sockopt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::connection::GuestConnection;
use super::shared::SharedState;
use super::{dhcp, dns, firewall_log, tcp, udp};
use crate::proxy::limits::ConcurrencyLimit;
use crate::proxy::{self, Socket};

/// The most concurrent DNS queries over UDP for one sandbox. Further queries wait in the socket's buffer.
const MAX_DNS_QUERIES: usize = 128;
/// The most connections that the sandbox's own limits do not count: DNS over TCP, and connections that are
/// being rejected.
const MAX_UNCOUNTED_CONNECTIONS: u32 = 64;
const MAX_QUERY_BYTES: usize = 1500;
/// How long a new slot's traffic waits for control to send the sandbox's policy.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a reload waits for DNS queries in progress. Guests' new traffic waits meanwhile.
const DNS_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const DNS_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// TCP keepalive settings, for the guest connections that enable keepalive. A sleeping VM answers no probes,
/// and these values let it sleep for eight hours.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(240);
const KEEPALIVE_PROBES: u32 = 120;

#[derive(Clone)]
pub(super) struct Slots {
    shared: Arc<SharedState>,
    is_synced: watch::Receiver<bool>,
    dns_queries: TaskTracker,
    active: Arc<Mutex<HashMap<SandboxId, Listening>>>,
}

type Listening = (Slot, JoinSet<()>);

/// One slot's state. It outlives the slot's listeners, which are replaced when the host restarts.
#[derive(Clone)]
struct Slot {
    shared: Arc<SharedState>,
    sandbox: SandboxId,
    is_synced: watch::Receiver<bool>,
    dns_queries: TaskTracker,
    /// Ends the slot's connections on removal, since an open socket would keep the network namespace alive.
    removed: Arc<CancelFlag>,
}

impl Slots {
    /// `is_synced` turns true with control's first snapshot.
    pub(super) fn new(shared: Arc<SharedState>, is_synced: watch::Receiver<bool>) -> Self {
        Self { shared, is_synced, dns_queries: TaskTracker::new(), active: Arc::default() }
    }

    pub(super) fn handle(&self, event: HostEvent) {
        match event {
            HostEvent::SlotReady { sandbox, sockets } => self.add(sandbox, sockets),
            HostEvent::SlotRemoved { sandbox } => self.remove(&sandbox),
            HostEvent::Quiesce { .. } | HostEvent::Lost => {}
        }
    }

    pub(super) fn remove(&self, sandbox: &SandboxId) {
        if let Some((slot, _)) = self.active.lock().remove(sandbox) {
            slot.removed.set();
        }
        if let Ok(sandbox) = self.shared.sandbox(sandbox) {
            sandbox.flows.reset_where(|_| true);
        }
    }

    /// Waits for the DNS queries in progress. A query may allocate a synthetic address, which must be on disk
    /// before the next gateway process reads the file.
    pub(super) async fn finish_dns_queries(&self) {
        self.dns_queries.close();
        let _ = timeout(DNS_DRAIN_TIMEOUT, self.dns_queries.wait()).await;
    }

    fn add(&self, sandbox: SandboxId, sockets: Vec<OwnedFd>) {
        let mut active = self.active.lock();
        let slot = active.remove(&sandbox).map(|(slot, _)| slot).unwrap_or_else(|| Slot {
            shared: Arc::clone(&self.shared),
            sandbox: sandbox.clone(),
            is_synced: self.is_synced.clone(),
            dns_queries: self.dns_queries.clone(),
            removed: Arc::default(),
        });
        let listeners = slot.listen(sockets).unwrap_or_else(|error| {
            tracing::error!(%sandbox, %error, "cannot listen in a slot");
            JoinSet::new()
        });
        active.insert(sandbox, (slot, listeners));
    }
}

impl Slot {
    fn listen(&self, descriptors: Vec<OwnedFd>) -> io::Result<JoinSet<()>> {
        let Sockets { dns, connections, datagrams, rejections, dhcp } =
            Sockets::from_descriptors(descriptors)?;
        sockopt::set_tcp_keepintvl(&connections, KEEPALIVE_INTERVAL)?;
        sockopt::set_tcp_keepcnt(&connections, KEEPALIVE_PROBES)?;
        let (shared, id) = (&self.shared, &self.sandbox);
        let listeners = [
            self.clone().serve_dns_udp(dns).boxed(),
            self.clone().accept(connections).boxed(),
            udp::relay(Arc::clone(shared), id.clone(), datagrams).boxed(),
            firewall_log::record(Arc::clone(shared), id.clone(), rejections).boxed(),
        ];
        let dhcp = dhcp.map(|socket| dhcp::serve(Arc::clone(shared), id.clone(), socket).boxed());
        let once_synced = |listener| {
            let Self { shared, sandbox, mut is_synced, .. } = self.clone();
            let knows_sandbox = move |is_synced: &bool| *is_synced && shared.sandbox(&sandbox).is_ok();
            async move {
                let _ = timeout(START_TIMEOUT, is_synced.wait_for(knows_sandbox)).await;
                listener.await
            }
        };
        Ok(listeners.into_iter().chain(dhcp).map(once_synced).map(drain::until_draining).collect())
    }

    async fn accept(self, listener: TcpListener) {
        let uncounted = Arc::new(ConcurrencyLimit::default());
        loop {
            let (guest, _) = porthole_runtime::tcp::accept(&listener).await;
            self.shared.workers.serve(guest, |guest| {
                let (slot, uncounted) = (self.clone(), Arc::clone(&uncounted));
                async move {
                    let removed = Arc::clone(&slot.removed);
                    tokio::select! {
                        biased;
                        () = removed.wait() => {}
                        _ = slot.serve(guest, uncounted) => {}
                    }
                }
            });
        }
    }

    async fn serve(self, guest: TcpStream, uncounted: Arc<ConcurrencyLimit>) -> io::Result<()> {
        let target = sockopt::ip_original_dst(&guest)?;
        let (guest, port) =
            (Socket::new(guest), Port::new(target.port()).ok_or(io::ErrorKind::InvalidInput)?);
        let failure = match self.shared.sandbox(&self.sandbox) {
            _ if port == Port::DNS => None,
            Ok(sandbox) => {
                let permit = sandbox.admit_connection();
                let connection = GuestConnection::new(Arc::clone(&self.shared), sandbox, target, port);
                match permit {
                    Ok(permit) => {
                        let serve = |guest| tcp::serve(connection, guest, permit);
                        return proxy::with_client(guest, serve).await;
                    }
                    Err(limit) => Some(connection.over_limit(limit)),
                }
            }
            Err(failure) => Some(failure),
        };
        match (uncounted.try_acquire(MAX_UNCOUNTED_CONNECTIONS), failure) {
            (Some(_permit), Some(failure)) => tcp::reject(guest, failure).await,
            (Some(_permit), None) => self.serve_dns_tcp(guest).await,
            (None, _) => {
                guest.reset_handle().reset();
                Ok(())
            }
        }
    }

    async fn serve_dns_udp(self, socket: UdpSocket) {
        let (socket, in_flight) = (Arc::new(socket), Arc::new(Semaphore::new(MAX_DNS_QUERIES)));
        while let Ok(permit) = Arc::clone(&in_flight).acquire_owned().await {
            let mut query = Vec::with_capacity(MAX_QUERY_BYTES);
            let Ok((_, guest)) = socket.recv_buf_from(&mut query).await else { continue };
            let (slot, socket) = (self.clone(), Arc::clone(&socket));
            self.dns_queries.spawn(drain::as_work(async move {
                let response = dns::respond(&slot.shared, &slot.sandbox, &query, Transport::Udp).await;
                if let Some(response) = response {
                    let _ = socket.send_to(&response, guest).await;
                }
                drop(permit);
            }));
        }
    }

    async fn serve_dns_tcp(self, mut guest: Socket) -> io::Result<()> {
        loop {
            let mut query = vec![0; timeout(DNS_IDLE_TIMEOUT, guest.read_u16()).await??.into()];
            timeout(DNS_IDLE_TIMEOUT, guest.read_exact(&mut query)).await??;
            let response = dns::respond(&self.shared, &self.sandbox, &query, Transport::Tcp);
            let Some(response) = self.dns_queries.track_future(response).await else { return Ok(()) };
            guest.write_all(&[&(response.len() as u16).to_be_bytes(), &response[..]].concat()).await?;
            if drain::is_draining() {
                return Ok(());
            }
        }
    }
}

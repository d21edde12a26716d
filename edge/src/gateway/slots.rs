//! Listens on the sockets that the host passes over from each slot.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::FutureExt;
use porthole_cluster::HostEvent;
use porthole_config::policy::Transport;
use porthole_config::{Port, SandboxId};
use porthole_netd::Sockets;
use porthole_runtime::drain;
use rustix::net::sockopt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::connection::{self, Connection};
use super::{Shared, datagrams, dhcp, dns, rejections};
use crate::proxy::limits::ConcurrencyLimit;
use crate::proxy::{self, Socket};

/// At once, for each sandbox. Further ones wait in the slot's own queue.
const MAX_LOOK_UPS: usize = 128;
/// Connections that count against none of a sandbox's limits: those for DNS, and those being refused.
const MAX_ERRANDS: u32 = 64;
const MAX_QUERY_BYTES: usize = 1500;
/// How long traffic waits for the gateway to learn its sandbox's policy.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// For which guests may be kept waiting in a reload.
const LAST_LOOK_UPS_TIMEOUT: Duration = Duration::from_secs(1);
const DNS_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// For the connections on which keepalive gets switched on. A VM that sleeps answers no probe, and these let it do
/// so for eight hours.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(240);
const KEEPALIVE_PROBES: u32 = 120;

#[derive(Clone)]
pub(super) struct Slots {
    shared: Arc<Shared>,
    is_informed: watch::Receiver<bool>,
    look_ups: TaskTracker,
    wired: Arc<Mutex<HashMap<SandboxId, Listening>>>,
}

type Listening = (Slot, JoinSet<()>);

/// Outlives its listeners, which a restarted host replaces.
#[derive(Clone)]
struct Slot {
    shared: Arc<Shared>,
    sandbox: SandboxId,
    is_informed: watch::Receiver<bool>,
    look_ups: TaskTracker,
    /// An open socket would keep the slot's namespace alive.
    unwired: CancellationToken,
}

impl Slots {
    /// `is_informed` turns true with control's first snapshot.
    pub(super) fn new(shared: Arc<Shared>, is_informed: watch::Receiver<bool>) -> Self {
        Self { shared, is_informed, look_ups: TaskTracker::new(), wired: Arc::default() }
    }

    pub(super) fn heed(&self, notice: HostEvent) {
        match notice {
            HostEvent::Wired { sandbox, sockets } => self.wire(sandbox, sockets),
            HostEvent::Unwired { sandbox } => self.unwire(&sandbox),
            HostEvent::Quiesce { .. } | HostEvent::Lost => {}
        }
    }

    pub(super) fn unwire(&self, sandbox: &SandboxId) {
        if let Some((slot, _)) = self.lock().remove(sandbox) {
            slot.unwired.cancel();
        }
        if let Ok(sandbox) = self.shared.directory.sandbox(sandbox) {
            sandbox.flows.reset_where(|_| true);
        }
    }

    /// A look-up may give out a stand-in address, of which the next gateway must learn from the disk.
    pub(super) async fn finish_look_ups(&self) {
        self.look_ups.close();
        let _ = timeout(LAST_LOOK_UPS_TIMEOUT, self.look_ups.wait()).await;
    }

    fn wire(&self, sandbox: SandboxId, sockets: Vec<OwnedFd>) {
        let mut wired = self.lock();
        let slot = wired.remove(&sandbox).map(|(slot, _)| slot).unwrap_or_else(|| Slot {
            shared: Arc::clone(&self.shared),
            sandbox: sandbox.clone(),
            is_informed: self.is_informed.clone(),
            look_ups: self.look_ups.clone(),
            unwired: CancellationToken::new(),
        });
        let listeners = slot.listen(sockets).unwrap_or_else(|error| {
            tracing::error!(%sandbox, %error, "cannot listen in a slot");
            JoinSet::new()
        });
        wired.insert(sandbox, (slot, listeners));
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<SandboxId, Listening>> {
        self.wired.lock().unwrap_or_else(PoisonError::into_inner)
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
            self.clone().answer_datagrams(dns).boxed(),
            self.clone().accept(connections).boxed(),
            datagrams::relay(Arc::clone(shared), id.clone(), datagrams).boxed(),
            rejections::record(Arc::clone(shared), id.clone(), rejections).boxed(),
        ];
        let dhcp = dhcp.map(|socket| dhcp::serve(Arc::clone(shared), id.clone(), socket).boxed());
        let once_informed = |listener| {
            let Self { shared, sandbox, mut is_informed, .. } = self.clone();
            let knows_it =
                move |is_informed: &bool| *is_informed && shared.directory.sandbox(&sandbox).is_ok();
            async move {
                let _ = timeout(START_TIMEOUT, is_informed.wait_for(knows_it)).await;
                listener.await
            }
        };
        Ok(listeners.into_iter().chain(dhcp).map(once_informed).map(drain::until_draining).collect())
    }

    async fn accept(self, listener: TcpListener) {
        let errands = Arc::new(ConcurrencyLimit::default());
        loop {
            self.shared.workers.serve(porthole_runtime::tcp::accept(&listener).await.0, |guest| {
                self.unwired
                    .clone()
                    .run_until_cancelled_owned(self.clone().serve(guest, Arc::clone(&errands)))
            });
        }
    }

    async fn serve(self, guest: TcpStream, errands: Arc<ConcurrencyLimit>) -> io::Result<()> {
        let target = sockopt::ip_original_dst(&guest)?;
        let (guest, port) =
            (Socket::new(guest), Port::new(target.port()).ok_or(io::ErrorKind::InvalidInput)?);
        let failure = match self.shared.directory.sandbox(&self.sandbox) {
            _ if port == Port::DNS => None,
            Ok(sandbox) => {
                let (seat, connection) =
                    (sandbox.seat(), Connection::new(Arc::clone(&self.shared), sandbox, target, port));
                match seat {
                    Ok(seat) => {
                        return proxy::with_client(guest, |guest| connection.serve(guest, seat)).await;
                    }
                    Err(limit) => Some(connection.over_limit(limit)),
                }
            }
            Err(failure) => Some(failure),
        };
        match (errands.try_acquire(MAX_ERRANDS), failure) {
            (Some(_seat), Some(failure)) => connection::turn_away(guest, failure).await,
            (Some(_seat), None) => self.answer_stream(guest).await,
            (None, _) => {
                guest.reset_handle().reset();
                Ok(())
            }
        }
    }

    async fn answer_datagrams(self, socket: UdpSocket) {
        let (socket, room) = (Arc::new(socket), Arc::new(Semaphore::new(MAX_LOOK_UPS)));
        while let Ok(place) = Arc::clone(&room).acquire_owned().await {
            let mut query = Vec::with_capacity(MAX_QUERY_BYTES);
            let Ok((_, guest)) = socket.recv_buf_from(&mut query).await else { continue };
            let (slot, socket) = (self.clone(), Arc::clone(&socket));
            self.look_ups.spawn(drain::as_work(async move {
                if let Some(answer) = dns::answer(&slot.shared, &slot.sandbox, &query, Transport::Udp).await {
                    let _ = socket.send_to(&answer, guest).await;
                }
                drop(place);
            }));
        }
    }

    async fn answer_stream(self, mut guest: Socket) -> io::Result<()> {
        loop {
            let mut query = vec![0; timeout(DNS_IDLE_TIMEOUT, guest.read_u16()).await??.into()];
            timeout(DNS_IDLE_TIMEOUT, guest.read_exact(&mut query)).await??;
            let answer = dns::answer(&self.shared, &self.sandbox, &query, Transport::Tcp);
            let Some(answer) = self.look_ups.track_future(answer).await else {
                return Ok(());
            };
            guest.write_all(&[&(answer.len() as u16).to_be_bytes(), &answer[..]].concat()).await?;
            if drain::is_draining() {
                return Ok(());
            }
        }
    }
}

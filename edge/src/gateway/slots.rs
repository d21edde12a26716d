//! Listens on the sockets that the host passes over from each slot.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use porthole_config::SandboxId;
use porthole_wire::Notice;
use porthole_wire::host::SlotSockets;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Shared, connection, dns};
use crate::forward;

/// For each sandbox. What is over the limit waits in the slot's own queues.
const MAX_CONNECTIONS: usize = 1024;
const MAX_LOOK_UPS: usize = 128;
const MAX_DNS_CONNECTIONS: usize = 16;
const MAX_QUERY_BYTES: usize = 1500;
/// How long traffic waits for a gateway that has just started to learn the policies.
const START_TIMEOUT: Duration = Duration::from_secs(10);
const DNS_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Slots {
    shared: Arc<Shared>,
    is_informed: watch::Receiver<bool>,
    wired: Arc<Mutex<HashMap<SandboxId, Listening>>>,
}

type Listening = (Slot, JoinSet<()>);

/// Outlives its listeners, which a restarted host replaces.
#[derive(Clone)]
struct Slot {
    shared: Arc<Shared>,
    sandbox: SandboxId,
    is_informed: watch::Receiver<bool>,
    /// An open socket would keep the slot's namespace alive.
    unwired: CancellationToken,
}

impl Slots {
    /// `is_informed` turns true with control's first snapshot.
    pub(super) fn new(shared: Arc<Shared>, is_informed: watch::Receiver<bool>) -> Self {
        Self { shared, is_informed, wired: Arc::default() }
    }

    pub(super) fn heed(&self, notice: Notice) {
        match notice {
            Notice::Wired { sandbox, sockets } => self.wire(sandbox, sockets),
            Notice::Unwired { sandbox } => self.unwire(&sandbox),
            Notice::Quiesce { .. } | Notice::Lost => {}
        }
    }

    pub(super) fn unwire(&self, sandbox: &SandboxId) {
        if let Some((slot, _)) = self.lock().remove(sandbox) {
            slot.unwired.cancel();
        }
        if let Ok(sandbox) = self.shared.directory.sandbox(sandbox) {
            sandbox.cut_all();
        }
    }

    fn wire(&self, sandbox: SandboxId, sockets: SlotSockets) {
        let mut wired = self.lock();
        let slot = wired.remove(&sandbox).map(|(slot, _)| slot).unwrap_or_else(|| Slot {
            shared: Arc::clone(&self.shared),
            sandbox: sandbox.clone(),
            is_informed: self.is_informed.clone(),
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
    fn listen(&self, SlotSockets { dns_udp, dns_tcp, proxy }: SlotSockets) -> io::Result<JoinSet<()>> {
        let mut listeners = JoinSet::new();
        listeners.spawn(self.clone().answer_datagrams(UdpSocket::from_std(dns_udp)?));
        listeners.spawn(self.clone().accept(
            TcpListener::from_std(dns_tcp)?,
            MAX_DNS_CONNECTIONS,
            Self::answer_stream,
        ));
        listeners.spawn(self.clone().accept(
            TcpListener::from_std(proxy)?,
            MAX_CONNECTIONS,
            async |slot: Self, guest| connection::serve(slot.shared, slot.sandbox, guest).await,
        ));
        Ok(listeners)
    }

    async fn accept<F>(self, listener: TcpListener, limit: usize, serve: impl Fn(Self, TcpStream) -> F)
    where
        F: Future<Output = io::Result<()>> + Send + 'static,
    {
        self.wait_until_informed().await;
        let room = Arc::new(Semaphore::new(limit));
        while let Ok(place) = Arc::clone(&room).acquire_owned().await {
            let served = serve(self.clone(), forward::accept(&listener).await.0);
            tokio::spawn(
                self.unwired.clone().run_until_cancelled_owned(async move { (served.await, place) }),
            );
        }
    }

    async fn wait_until_informed(&self) {
        let _ = timeout(START_TIMEOUT, self.is_informed.clone().wait_for(|is_informed| *is_informed)).await;
    }

    async fn answer_datagrams(self, socket: UdpSocket) {
        self.wait_until_informed().await;
        let (socket, room) = (Arc::new(socket), Arc::new(Semaphore::new(MAX_LOOK_UPS)));
        while let Ok(place) = Arc::clone(&room).acquire_owned().await {
            let mut query = Vec::with_capacity(MAX_QUERY_BYTES);
            let Ok((_, guest)) = socket.recv_buf_from(&mut query).await else { continue };
            let (slot, socket) = (self.clone(), Arc::clone(&socket));
            tokio::spawn(async move {
                if let Some(answer) = dns::answer(&slot.shared, &slot.sandbox, &query).await {
                    let _ = socket.send_to(&answer, guest).await;
                }
                drop(place);
            });
        }
    }

    async fn answer_stream(self, mut guest: TcpStream) -> io::Result<()> {
        loop {
            let mut query = vec![0; timeout(DNS_IDLE_TIMEOUT, guest.read_u16()).await??.into()];
            timeout(DNS_IDLE_TIMEOUT, guest.read_exact(&mut query)).await??;
            let Some(answer) = dns::answer(&self.shared, &self.sandbox, &query).await else { return Ok(()) };
            guest.write_all(&[&(answer.len() as u16).to_be_bytes(), &answer[..]].concat()).await?;
        }
    }
}

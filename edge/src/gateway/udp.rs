//! Relays a guest's UDP. Each pair of source and destination is a flow, which counts as one connection.

use std::collections::hash_map::{Entry, HashMap};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use porthole_config::lifecycle::ActivityKind;
use porthole_config::log::Protocol;
use porthole_config::policy::{Attempt, Cause, Content, Transport};
use porthole_config::{Port, SandboxId};
use porthole_netd::{TransparentUdp, UdpFlow};
use rustix::net::RecvFlags;
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;

use super::egress_attempt::EgressAttempt;
use super::sandbox::Direction;
use super::shared::SharedState;

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// The queue limit for all of a sandbox's flows together. Further datagrams are dropped, as on a congested
/// link.
const MAX_QUEUED_BYTES: usize = 1 << 20;
const QUEUE_OVERHEAD_BYTES: usize = 128;

type Queued = (Vec<u8>, OwnedSemaphorePermit);

pub(super) async fn relay(shared: Arc<SharedState>, id: SandboxId, guest: TransparentUdp) {
    let (guest, queue_budget) = (Arc::new(guest), Arc::new(Semaphore::new(MAX_QUEUED_BYTES)));
    let (mut queues, mut flows) = (HashMap::<UdpFlow, mpsc::UnboundedSender<Queued>>::new(), JoinSet::new());
    loop {
        let (pair, payload) = tokio::select! {
            received = guest.receive() => match received {
                Ok(received) => received,
                Err(_) => continue,
            },
            Some(Ok(ended)) = flows.join_next() => {
                queues.remove(&ended);
                continue;
            }
        };
        if let Entry::Vacant(entry) = queues.entry(pair) {
            let (Ok(sandbox), Some(port)) = (shared.sandbox(&id), Port::new(pair.target.port())) else {
                continue;
            };
            let attempt = sandbox.attempt_by_address(*pair.target.ip(), Transport::Udp, port);
            let attempt = Attempt { content: Content::Opaque, ..attempt };
            let mut egress = EgressAttempt::begin(&sandbox, Protocol::Udp, attempt);
            let Ok(permit) = egress.evaluate().and_then(|()| {
                sandbox.admit_connection().map_err(|limit| egress.refuse(Cause::Limit, limit))
            }) else {
                let _ = guest.refuse(pair);
                continue;
            };
            let ((queue, queued), shared, guest) =
                (mpsc::unbounded_channel(), Arc::clone(&shared), Arc::clone(&guest));
            entry.insert(queue);
            flows.spawn(async move {
                if flow(&shared, egress, &guest, pair, queued).await.is_none() {
                    let _ = guest.refuse(pair);
                }
                drop(permit);
                pair
            });
        }
        let size = (payload.len() + QUEUE_OVERHEAD_BYTES) as u32;
        if let Ok(reserved) = Arc::clone(&queue_budget).try_acquire_many_owned(size) {
            let _ = queues[&pair].send((payload, reserved));
        }
    }
}

/// Relays one flow until it is idle. `None` if the flow is denied, or if the upstream refuses it.
async fn flow(
    shared: &SharedState,
    mut egress: EgressAttempt,
    guest: &TransparentUdp,
    pair: UdpFlow,
    mut queued: mpsc::UnboundedReceiver<Queued>,
) -> Option<()> {
    let upstream = shared.dialer.connect_udp(&mut egress).await.ok()?;
    let bandwidth = Arc::clone(&egress.sandbox.bandwidth);
    egress.log_now();
    loop {
        let (direction, payload) = tokio::select! {
            next = async { bandwidth.wait_for_capacity(Direction::Out).await; queued.recv().await } => (Direction::Out, next?.0),
            next = async { bandwidth.wait_for_capacity(Direction::In).await; receive(&upstream).await } => (Direction::In, next.ok()?),
            () = tokio::time::sleep(IDLE_TIMEOUT) => return Some(()),
        };
        // A policy change has no UDP connection to reset, so check the current rules for each datagram.
        egress.recheck().ok()?;
        bandwidth.count(direction, payload.len());
        match direction {
            Direction::Out => {
                egress.sandbox.activity.mark(ActivityKind::Outbound);
                upstream.send(&payload).await.ok()?;
            }
            Direction::In => {
                egress.sandbox.activity.mark_and_wake(ActivityKind::Outbound);
                let _ = guest.answer(pair, &payload);
            }
        }
    }
}

/// Receives into a stack buffer, so that an idle flow holds no buffer.
async fn receive(upstream: &UdpSocket) -> io::Result<Vec<u8>> {
    let read = || {
        let mut payload = [0; u16::MAX as usize];
        let (length, _) = rustix::net::recv(upstream, &mut payload, RecvFlags::empty())?;
        Ok(payload[..length].to_vec())
    };
    upstream.async_io(Interest::READABLE | Interest::ERROR, read).await
}

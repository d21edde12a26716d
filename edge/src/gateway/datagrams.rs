//! Relays a guest's UDP. Each pair of its socket and a target is a flow, and counts as a connection.

use std::collections::hash_map::{Entry, HashMap};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use porthole_config::lifecycle::Use;
use porthole_config::log::Protocol;
use porthole_config::policy::{Attempt, Cause, Content, Transport};
use porthole_config::{Port, SandboxId};
use porthole_netd::{Datagrams, Pair};
use rustix::net::RecvFlags;
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;

use super::Shared;
use super::book::Direction;
use super::trip::Trip;

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// For all of a sandbox's flows. Past it datagrams are lost, as on any link that is full.
const MAX_QUEUED_BYTES: usize = 1 << 20;
const BYTES_PER_QUEUE_PLACE: usize = 128;

type Queued = (Vec<u8>, OwnedSemaphorePermit);

pub(super) async fn relay(shared: Arc<Shared>, id: SandboxId, guest: Datagrams) {
    let (guest, room) = (Arc::new(guest), Arc::new(Semaphore::new(MAX_QUEUED_BYTES)));
    let (mut queues, mut flows) = (HashMap::<Pair, mpsc::UnboundedSender<Queued>>::new(), JoinSet::new());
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
        if let Entry::Vacant(place) = queues.entry(pair) {
            let (Ok(sandbox), Some(port)) = (shared.directory.sandbox(&id), Port::new(pair.target.port()))
            else {
                continue;
            };
            let attempt = Attempt {
                content: Content::Opaque,
                ..sandbox.dialled(*pair.target.ip(), Transport::Udp, port)
            };
            let mut trip = Trip::begin(&sandbox, Protocol::Udp, attempt);
            let Ok(seat) =
                trip.judge().and_then(|()| sandbox.seat().map_err(|limit| trip.refuse(Cause::Limit, limit)))
            else {
                let _ = guest.refuse(pair);
                continue;
            };
            let ((queue, queued), shared, guest) =
                (mpsc::unbounded_channel(), Arc::clone(&shared), Arc::clone(&guest));
            place.insert(queue);
            flows.spawn(async move {
                if flow(&shared, trip, &guest, pair, queued).await.is_none() {
                    let _ = guest.refuse(pair);
                }
                drop(seat);
                pair
            });
        }
        if let Ok(place) =
            Arc::clone(&room).try_acquire_many_owned((payload.len() + BYTES_PER_QUEUE_PLACE) as u32)
        {
            let _ = queues[&pair].send((payload, place));
        }
    }
}

/// `None` where it is denied, or its upstream refuses.
async fn flow(
    shared: &Shared,
    mut trip: Trip,
    guest: &Datagrams,
    pair: Pair,
    mut queued: mpsc::UnboundedReceiver<Queued>,
) -> Option<()> {
    let upstream = shared.internet.connect_udp(&mut trip).await.ok()?;
    let meter = Arc::clone(&trip.sandbox.meter);
    trip.write();
    loop {
        let (direction, payload) = tokio::select! {
            next = async { meter.turn(Direction::Out).await; queued.recv().await } => (Direction::Out, next?.0),
            next = async { meter.turn(Direction::In).await; receive(&upstream).await } => (Direction::In, next.ok()?),
            () = tokio::time::sleep(IDLE_TIMEOUT) => return Some(()),
        };
        // There is no connection to cut, so each datagram meets the rules of its moment.
        trip.keep_up().ok()?;
        meter.count(direction, payload.len());
        if let Direction::Out = direction {
            trip.sandbox.activity.mark(Use::Outbound)
        } else {
            trip.sandbox.activity.mark_and_wake(Use::Outbound)
        }
        match direction {
            Direction::Out => drop(upstream.send(&payload).await.ok()?),
            Direction::In => drop(guest.answer(pair, &payload)),
        }
    }
}

/// Its buffer is on the stack, so that an idle flow holds none.
async fn receive(upstream: &UdpSocket) -> io::Result<Vec<u8>> {
    let read = || {
        let mut payload = [0; u16::MAX as usize];
        let (length, _) = rustix::net::recv(upstream, &mut payload, RecvFlags::empty())?;
        Ok(payload[..length].to_vec())
    };
    upstream.async_io(Interest::READABLE | Interest::ERROR, read).await
}

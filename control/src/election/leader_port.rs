//! The leader's cluster port, which serves join requests, watch streams, and API connections that standbys relay.

use std::sync::Arc;
use std::time::Duration;

use porthole_cluster::join::{Decision, JoinRequest};
use porthole_cluster::{Accepted, Protocol};
use porthole_runtime::channel::{self, MAX_FROM_CALLER};
use porthole_wire::Role;
use porthole_wire::cluster::MembershipUpdate;
use porthole_wire::watch::Update;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::cluster::admission;
use crate::http::Server;
use crate::leader::Leader;
use crate::roles::{self, Channel};
use crate::watch::Watcher;
use crate::write_queue::LaneKey;

const MAX_APPLICATION_BYTES: usize = 4096;
/// How long a joining machine has to send its request, and a peer has to read the last message.
const TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) async fn serve(listener: TcpListener, leader: &Arc<Leader>, api: &Server) -> ! {
    loop {
        let (stream, _) = porthole_runtime::tcp::accept(&listener).await;
        tokio::spawn(serve_connection(stream, Arc::clone(leader), api.clone()));
    }
}

async fn serve_connection(stream: TcpStream, leader: Arc<Leader>, api: Server) -> Option<()> {
    let (membership, address) = (leader.membership.as_ref()?, stream.peer_addr().ok()?.ip());
    let Accepted { stream, protocol, version, peer, place: _place } = membership.accept(stream).await.ok()?;
    if protocol == Protocol::Join {
        let (decisions, mut applications) =
            channel::over::<Decision, JoinRequest>(stream, version, MAX_APPLICATION_BYTES).ok()?;
        let (application, _) = timeout(TIMEOUT, applications.receive()).await.ok()??;
        let admit = admission::admit(&leader.queue, Arc::clone(membership), application);
        let decision = leader.queue.lanes.admit(LaneKey::Anonymous).ok()?.run(admit).await;
        decisions.send(decision.map_err(|error| error.to_string())).await.ok()?;
        return timeout(TIMEOUT, applications.receive()).await.ok().map(drop);
    }
    let peer = peer?;
    match (protocol, membership.name_of(&peer)) {
        (Protocol::Watch, Some(machine)) => {
            let stream = channel::over(stream, version, MAX_FROM_CALLER).ok()?;
            roles::serve(Watcher { machine, role: peer.role }, 0, stream, &leader).await;
        }
        (Protocol::Watch, None) => {
            notify_removed(channel::over(stream, version, MAX_FROM_CALLER).ok()?).await
        }
        (Protocol::Api, Some(_)) if peer.role == Role::Control => api.serve_relayed(stream, address).await,
        _ => {}
    }
    Some(())
}

/// Tells a machine that was removed while it was disconnected, by sending it an empty list of members.
async fn notify_removed((updates, mut reports): Channel) {
    let membership_update = Some(MembershipUpdate { identity: None, members: Some([].into()) });
    let update = Update { membership_update, ..Update::of(Vec::new()) };
    let _ = updates.send(update).await;
    let _ = timeout(TIMEOUT, async { while reports.receive().await.is_some() {} }).await;
}

//! The port at which other machines reach the control in office.

use std::sync::Arc;
use std::time::Duration;

use porthole_cluster::join::{Application, Decision};
use porthole_cluster::{Accepted, Protocol};
use porthole_runtime::channel;
use porthole_runtime::channel::MAX_FROM_CALLER;
use porthole_wire::Role;
use porthole_wire::cluster::MembershipUpdate;
use porthole_wire::watch::Update;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::admission;
use crate::roles::{self, Stream, Subscriber};
use crate::server::Server;
use crate::service::Service;

const MAX_APPLICATION_BYTES: usize = 4096;
/// For a stranger to apply, and for a last word to be read.
const TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) async fn serve(listener: TcpListener, service: &Arc<Service>, api: &Server) -> ! {
    loop {
        tokio::spawn(receive(
            porthole_runtime::tcp::accept(&listener).await.0,
            Arc::clone(service),
            api.clone(),
        ));
    }
}

async fn receive(stream: TcpStream, service: Arc<Service>, api: Server) -> Option<()> {
    let (membership, address) = (service.membership.as_ref()?, stream.peer_addr().ok()?.ip());
    let Accepted { stream, protocol, version, peer, place: _place } = membership.accept(stream).await.ok()?;
    if protocol == Protocol::Join {
        let (decisions, mut applications) =
            channel::over::<Decision, Application>(stream, version, MAX_APPLICATION_BYTES).ok()?;
        let (application, _) = timeout(TIMEOUT, applications.receive()).await.ok()??;
        decisions
            .send(admission::admit(&service, application).await.map_err(|error| error.to_string()))
            .await
            .ok()?;
        return timeout(TIMEOUT, applications.receive()).await.ok().map(drop);
    }
    let peer = peer?;
    match (protocol, membership.name_of(&peer)) {
        (Protocol::Watch, Some(machine)) => {
            let stream = channel::over(stream, version, MAX_FROM_CALLER).ok()?;
            roles::serve(Subscriber { machine, role: peer.role }, 0, stream, &service).await;
        }
        (Protocol::Watch, None) => dismiss(channel::over(stream, version, MAX_FROM_CALLER).ok()?).await,
        (Protocol::Api, Some(_)) if peer.role == Role::Control => api.converse(stream, address).await,
        _ => {}
    }
    Some(())
}

/// A machine that was removed while it was away learns of it from a list that lacks it.
async fn dismiss((updates, mut reports): Stream) {
    let membership_update = Some(MembershipUpdate { identity: None, members: Some([].into()) });
    let _ = updates
        .send(Update { revision: 0, is_snapshot: false, changes: Vec::new(), membership_update })
        .await;
    let _ = timeout(TIMEOUT, async { while reports.receive().await.is_some() {} }).await;
}

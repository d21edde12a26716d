//! Tells the other roles what happens to sandboxes. A role that is away catches up when it returns.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use porthole_config::SandboxId;
use porthole_wire::channel::{Closed, Sender};
use porthole_wire::host::FromHost;
use porthole_wire::watch::Report;
use tokio::sync::{Mutex, oneshot};
use tokio::time::timeout;

use crate::guest::Guest;
use crate::owner::Sandbox;

/// How long another role may hold up a sandbox before it is hung up on.
const PATIENCE: Duration = Duration::from_secs(3);

/// Each lock is held while sending, so that no old news overtakes newer.
#[derive(Default)]
pub(crate) struct Audience {
    control: Mutex<Option<Sender<Report>>>,
    gateway: Mutex<Option<Sender<FromHost>>>,
    edge: Mutex<Option<Sender<FromHost>>>,
    /// Control as a caller, which holds the connections of `exec`.
    control_link: Mutex<Option<Sender<FromHost>>>,
    next_tag: AtomicU64,
    quiescing: Mutex<HashMap<u64, oneshot::Sender<()>>>,
}

impl Audience {
    pub(crate) async fn control_is_back(
        &self,
        reports: &Sender<Report>,
        sandboxes: Vec<Sandbox>,
    ) -> Result<(), Closed> {
        let mut control = self.control.lock().await;
        *control = Some(reports.clone());
        for sandbox in sandboxes {
            reports.send(sandbox.report()).await?;
        }
        Ok(())
    }

    pub(crate) async fn report(&self, report: Report) {
        let mut control = self.control.lock().await;
        if let Some(reports) = &*control
            && !matches!(timeout(PATIENCE, reports.send(report)).await, Ok(Ok(())))
        {
            reports.hang_up();
            *control = None;
        }
    }

    pub(crate) async fn gateway_is_back(&self, gateway: &Sender<FromHost>) {
        replace(&self.gateway, gateway).await;
    }

    /// Tells the gateway whether a sandbox has a slot now, and passes it the sockets.
    pub(crate) async fn update_gateway(&self, guest: &Guest) {
        let mut current = self.gateway.lock().await;
        let Some(gateway) = &*current else { return };
        let sandbox = guest.id.clone();
        let send = async {
            match guest.slot() {
                Some(slot) => {
                    let sockets = slot.sockets().map_err(|_| Closed)?;
                    gateway.send_with(FromHost::Wired { sandbox }, sockets).await
                }
                None => gateway.send(FromHost::Unwired { sandbox }).await,
            }
        };
        if !matches!(timeout(PATIENCE, send).await, Ok(Ok(()))) {
            gateway.hang_up();
            *current = None;
        }
    }

    pub(crate) async fn edge_is_back(&self, edge: &Sender<FromHost>) {
        replace(&self.edge, edge).await;
    }

    pub(crate) async fn control_link_is_back(&self, control: &Sender<FromHost>) {
        replace(&self.control_link, control).await;
    }

    /// Tells those who may have dialled a guest that it has ended.
    pub(crate) async fn guest_has_ended(&self, sandbox: &SandboxId) {
        for role in [&self.edge, &self.control_link] {
            if let Some(role) = &*role.lock().await
                && role.try_send(&FromHost::Unwired { sandbox: sandbox.clone() }).is_err()
            {
                role.hang_up();
            }
        }
    }

    /// Returns when the edge will send the sandbox nothing more without dialling, and so waking it.
    pub(crate) async fn quiesce(&self, sandbox: &SandboxId) {
        let Some(edge) = self.edge.lock().await.clone() else { return };
        let tag = self.next_tag.fetch_add(1, Ordering::Relaxed);
        let (quiet, is_quiet) = oneshot::channel();
        self.quiescing.lock().await.insert(tag, quiet);
        let exchange = async {
            if edge.send(FromHost::Quiesce { tag, sandbox: sandbox.clone() }).await.is_ok() {
                let _ = is_quiet.await;
            }
        };
        if timeout(PATIENCE, exchange).await.is_err() {
            edge.hang_up();
        }
        self.quiescing.lock().await.remove(&tag);
    }

    pub(crate) async fn edge_is_quiet(&self, tag: u64) {
        self.quiescing.lock().await.remove(&tag);
    }
}

async fn replace(place: &Mutex<Option<Sender<FromHost>>>, newcomer: &Sender<FromHost>) {
    if let Some(former) = place.lock().await.replace(newcomer.clone()) {
        former.hang_up();
    }
}

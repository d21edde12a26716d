//! Pulls batches from the gateways.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::future::join_all;
use porthole_config::Name;
use porthole_wire::Role;
use porthole_wire::watch::{GatewayChange, LogBatch};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::provenance::{self, Departures};
use crate::change::encode;
use crate::error::Result;
use crate::service::Service;
use crate::store::SandboxRow;

const PAUSE: Duration = Duration::from_millis(250);
const PAUSE_IN_CLUSTER: Duration = Duration::from_secs(1);
/// How long a reader waits for what a gateway still holds.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);
/// Under steady traffic there is always another batch.
const BATCHES_AT_ONCE: usize = 8;
/// More than can be running on one machine.
const SOURCES_KEPT: usize = 16;

#[derive(Default)]
pub(crate) struct Collection {
    desks: Mutex<HashMap<Name, Arc<Desk>>>,
    /// Ticks when a batch has been stored.
    pub(crate) stored: watch::Sender<()>,
}

/// For one machine.
#[derive(Default)]
struct Desk {
    /// Each source, with the last of its batches that this control has stored.
    receipts: watch::Sender<Vec<(u32, u32)>>,
    turn: tokio::sync::Mutex<()>,
    departures: Departures,
}

impl Collection {
    pub(crate) fn note_departure(&self, SandboxRow { id, name, host, .. }: SandboxRow) {
        if let Some(host) = host {
            self.desk(&host).departures.note(id, name);
        }
    }

    fn desk(&self, machine: &Name) -> Arc<Desk> {
        Arc::clone(
            self.desks.lock().unwrap_or_else(PoisonError::into_inner).entry(machine.clone()).or_default(),
        )
    }
}

pub(crate) async fn keep_collecting(service: &Service, machine: &Name) -> ! {
    loop {
        sleep(if service.is_cluster() { PAUSE_IN_CLUSTER } else { PAUSE }).await;
        collect(service, machine).await;
    }
}

/// Returns when the log has all that happened before the call, unless a gateway is away or flooded.
pub(crate) async fn catch_up(service: &Service) {
    join_all(
        service.feeds.with_role(Role::Gateway).iter().map(|(machine, _)| catch_up_with(service, machine)),
    )
    .await;
}

/// The same for one machine's sandboxes.
pub(crate) async fn catch_up_with(service: &Service, machine: &Name) {
    let _ = timeout(CATCH_UP_TIMEOUT, collect(service, machine)).await;
}

pub(crate) async fn store(service: &Arc<Service>, machine: &Name, batch: Arc<LogBatch>) -> Result<()> {
    let (receipt, desk, mut batch) =
        ((batch.source, batch.id), service.collection.desk(machine), Arc::unwrap_or_clone(batch));
    provenance::vet(service, machine, &desk.departures, &mut batch).await?;
    service.log.write(move |log| log.append(&batch)).await?;
    desk.receipts.send_modify(|receipts| {
        receipts.retain(|(source, _)| *source != receipt.0);
        receipts.insert(0, receipt);
        receipts.truncate(SOURCES_KEPT);
    });
    service.collection.stored.send_replace(());
    Ok(())
}

async fn collect(service: &Service, machine: &Name) {
    // Meanwhile the gateway keeps its entries, and sums them up.
    let Some(gateway) = service.feeds.of(machine, Role::Gateway).filter(|_| service.space.has_room()) else {
        return;
    };
    let desk = service.collection.desk(machine);
    let _alone = desk.turn.lock().await;
    for _ in 0..BATCHES_AT_ONCE {
        let stored = desk.receipts.borrow().clone();
        let question = encode(&[GatewayChange::Collect { stored: stored.clone() }]);
        // The gateway's batch comes before its acknowledgement, and is stored by then.
        if !gateway.is_ready() || !gateway.publish(question).confirmed().await {
            return;
        } else if *desk.receipts.borrow() == stored {
            break;
        }
    }
    desk.departures.expire();
}

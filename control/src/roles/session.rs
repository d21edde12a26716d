//! One role's connection to the leader: sends the snapshot, then reads the role's reports until it disconnects.

use std::sync::Arc;
use std::time::Duration;

use porthole_runtime::channel::{Caller, Receiver, Sender};
use porthole_runtime::metrics;
use porthole_wire::Role;
use porthole_wire::watch::{Hello, Report, StandbyChange, Update};
use tokio::time::{sleep, timeout};

use super::reports;
use crate::cluster::{identities, registration};
use crate::credentials::provisioning;
use crate::error::{Error, Result};
use crate::held_requests::Reported;
use crate::leader::Leader;
use crate::status_recorder::Receipt;
use crate::store::{StatusReport, Store};
use crate::watch::{EncodedChange, WatchStream, Watcher, encode, snapshots};

const OUTAGE_POLL_INTERVAL: Duration = Duration::from_millis(500);
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) type Channel = (Sender<Update<EncodedChange>>, Receiver<Report>);

/// Serves a role on this machine, which connects over a Unix socket.
pub(crate) async fn serve_local(caller: Caller, leader: Arc<Leader>) {
    let (watcher, pid) =
        (Watcher { machine: leader.queue.watchers().own_machine.clone(), role: caller.role }, caller.pid);
    serve(watcher, pid, caller.split(), &leader).await;
}

pub(crate) async fn serve(watcher: Watcher, pid: u32, channel: Channel, leader: &Arc<Leader>) {
    let Watcher { machine, role } = watcher.clone();
    let watchers = leader.queue.watchers();
    let is_draining_control = role == Role::Control && machine == watchers.own_machine;
    let draining = is_draining_control.then(|| Arc::clone(&watchers.draining_controls));
    let Some(stream) = draining.or_else(|| watchers.of(&machine, role)) else { return };
    let ended = run_session(watcher, pid, channel, stream, leader).await;
    if let (Err(error), false) = (ended, leader.queue.closed.is_cancelled()) {
        tracing::error!(%machine, %role, %error, "cannot give a role its snapshot");
    }
    leader.hosts.cleanups.send_replace(());
}

async fn run_session(
    watcher: Watcher,
    pid: u32,
    (updates, mut reports): Channel,
    stream: Arc<WatchStream>,
    leader: &Arc<Leader>,
) -> Result<()> {
    let mut hello = Hello { pid, ..Hello::default() };
    if leader.membership.is_some() {
        let Ok(Some((Report::Hello(received), _))) = timeout(HELLO_TIMEOUT, reports.receive()).await else {
            return Ok(());
        };
        registration::update_address(&leader.queue, watcher.clone(), received.address).await?;
        leader.hosts.clients.expect_reconnect(&watcher.machine);
        hello = received;
    } else {
        // Wait out an outage of the store. If the connection were closed, the role would reconnect in a tight loop.
        while let Err(Error::Unavailable(_)) = leader.queue.transact(|_| Ok(())).await {
            sleep(OUTAGE_POLL_INTERVAL).await;
        }
    }
    let subscribe = {
        let (watcher, stream, leader) = (watcher.clone(), Arc::clone(&stream), Arc::clone(leader));
        move |store: &mut Store| {
            let membership = leader.membership.as_deref();
            let update = membership.map(|membership| {
                store.transact(|tx| identities::membership_update(tx, membership, &watcher))
            });
            let update = update.transpose()?;
            Ok(stream.subscribe(hello.pid, updates, snapshot(&leader, store, &watcher, &hello)?, update))
        }
    };
    let subscription = leader.queue.with_store(subscribe).await?;
    tokio::select! {
        () = read_reports(&watcher, reports, &stream, subscription, leader) => {}
        never = identities::keep_renewing(&leader.queue, leader.membership.as_ref(), &watcher) => never,
        never = leader.collector.keep_polling(&watcher.machine), if watcher.role == Role::Gateway => never,
    }
    stream.unsubscribe(subscription);
    Ok(())
}

fn snapshot(
    leader: &Leader,
    store: &mut Store,
    Watcher { machine, role }: &Watcher,
    hello: &Hello,
) -> Result<Vec<EncodedChange>> {
    Ok(match role {
        Role::Control => {
            let valid = StandbyChange::ValidApiKeys(store.transact(|tx| tx.api_key_fingerprints())?);
            let keys = (*machine != leader.queue.watchers().own_machine)
                .then(|| provisioning::standby_keys(&leader.installation, store))
                .transpose()?;
            encode(&Vec::from_iter(keys.into_iter().chain([valid])))
        }
        Role::Edge => encode(&store.transact(|tx| {
            snapshots::edge_snapshot(tx, leader.membership.is_some().then_some(&hello.known))
        })?),
        Role::Gateway => {
            let (snapshot, grants) = store.transact(|tx| snapshots::gateway_snapshot(tx, machine))?;
            leader.queue.watchers().set_grants(machine.clone(), grants);
            encode(&snapshot)
        }
        Role::Host => encode(&store.transact(|tx| snapshots::host_snapshot(tx, machine))?),
        Role::Tunnel => Vec::new(),
    })
}

/// Handles reports in order, so that by an acknowledgement every earlier report has been handled. Only consecutive
/// statuses are handled together.
async fn read_reports(
    watcher: &Watcher,
    mut reports: Receiver<Report>,
    stream: &WatchStream,
    subscription: u64,
    leader: &Arc<Leader>,
) {
    let (mut was_failing, mut held) = (false, Reported::new(&leader.held_requests));
    let mut last_status: Option<Receipt> = None;
    while let Some((report, _)) = reports.receive().await {
        let needs_order = !matches!(report, Report::Status { .. } | Report::Load(_) | Report::Metrics(_));
        if let Some(receipt) = last_status.take_if(|_| needs_order) {
            let _ = receipt.await;
        }
        match report {
            Report::Status { id, status, at } if watcher.role == Role::Host => {
                let report = StatusReport { host: watcher.machine.clone(), id, status, at };
                last_status = Some(leader.statuses.record(report).await);
            }
            Report::Applied { revision } => stream.acknowledge(subscription, revision),
            Report::Draining => stream.note_draining(subscription),
            Report::Outstanding(subjects) => stream.note_outstanding(subscription, subjects),
            Report::Predecessors(pids) => stream.note_predecessors(subscription, pids),
            Report::Accelerator(accelerator) => stream.note_accelerator(subscription, accelerator),
            Report::Metrics(readings) => metrics::merge(readings),
            report => {
                let Some(recorded) = reports::handle(leader, watcher.clone(), &mut held, report).await else {
                    return;
                };
                if let (Err(error), false) = (&recorded, was_failing || leader.queue.closed.is_cancelled()) {
                    tracing::warn!(role = %watcher.role, %error, "cannot store what a role reported");
                }
                was_failing = recorded.is_err();
            }
        }
    }
}

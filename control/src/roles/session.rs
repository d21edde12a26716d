//! One role's connection to the leader: subscribes the role, then reads the role's reports until it disconnects.

use std::sync::Arc;
use std::time::Duration;

use porthole_runtime::channel::{Caller, Receiver, Sender};
use porthole_runtime::metrics;
use porthole_wire::Role;
use porthole_wire::watch::{Hello, Report, Update};
use tokio::time::{sleep, timeout};

use super::{reports, subscription};
use crate::cluster::{identities, registration};
use crate::error::{Error, Result};
use crate::held_requests::Reported;
use crate::leader::Leader;
use crate::status_recorder::Receipt;
use crate::store::StatusReport;
use crate::watch::{EncodedChange, WatchStream, Watcher};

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
        tracing::error!(%machine, %role, %error, "cannot begin a role's watch stream");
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
        while let Err(Error::Unavailable(_)) = leader.queue.probe().await {
            sleep(OUTAGE_POLL_INTERVAL).await;
        }
    }
    let subscription =
        subscription::subscribe(leader, watcher.clone(), hello, updates, Arc::clone(&stream)).await?;
    tokio::select! {
        () = read_reports(&watcher, reports, &stream, subscription, leader) => {}
        never = identities::keep_renewing(&leader.queue, leader.membership.as_ref(), &watcher) => never,
        never = leader.collector.keep_polling(&watcher.machine), if watcher.role == Role::Gateway => never,
    }
    stream.unsubscribe(subscription);
    Ok(())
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

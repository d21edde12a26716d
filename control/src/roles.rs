//! Serves the watch stream to a role that connects, from this machine or from another.

use std::sync::Arc;
use std::time::Duration;

use porthole_config::Name;
use porthole_runtime::channel::{Caller, Receiver, Sender};
use porthole_runtime::metrics;
use porthole_wire::Role;
use porthole_wire::watch::{Hello, Report, StandbyChange, Update};
use tokio::time::{sleep, timeout};

use crate::change::{Encoded, encode};
use crate::error::{Error, Result};
use crate::feed::Feed;
use crate::service::Service;
use crate::store::Store;
use crate::{cluster, log, reports, views};

const OUTAGE_POLL: Duration = Duration::from_millis(500);
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) type Stream = (Sender<Update<Encoded>>, Receiver<Report>);

/// Who is at the other end of a stream.
#[derive(Clone)]
pub(crate) struct Subscriber {
    pub(crate) machine: Name,
    pub(crate) role: Role,
}

pub(crate) async fn serve_caller(caller: Caller, service: Arc<Service>) {
    let (subscriber, pid) = (Subscriber { machine: service.own_name(), role: caller.role }, caller.pid);
    serve(subscriber, pid, caller.split(), &service).await;
}

pub(crate) async fn serve(subscriber: Subscriber, pid: u32, stream: Stream, service: &Arc<Service>) {
    let Subscriber { machine, role } = subscriber.clone();
    let is_replaced_control = role == Role::Control && machine == service.own_name();
    let replaced = is_replaced_control.then(|| Arc::clone(&service.feeds.replaced_controls));
    let Some(feed) = replaced.or_else(|| service.feeds.of(&machine, role)) else { return };
    if let (Err(error), false) =
        (converse(subscriber, pid, stream, feed, service).await, service.released.is_cancelled())
    {
        tracing::error!(%machine, %role, %error, "cannot give a role its snapshot");
    }
    service.removals.send_replace(());
}

async fn converse(
    subscriber: Subscriber,
    pid: u32,
    (updates, mut reports): Stream,
    feed: Arc<Feed>,
    service: &Arc<Service>,
) -> Result<()> {
    let mut hello = Hello { pid, ..Hello::default() };
    if service.is_cluster() {
        let Ok(Some((Report::Hello(theirs), _))) = timeout(HELLO_TIMEOUT, reports.receive()).await else {
            return Ok(());
        };
        cluster::note_address(service, subscriber.clone(), theirs.address).await?;
        service.hosts.expect_return(&subscriber.machine);
        hello = theirs;
    } else {
        // The role would otherwise ask again at once, for as long as an outage lasts.
        while let Err(Error::StoreUnavailable(_)) = service.transact(|_| Ok(())).await {
            sleep(OUTAGE_POLL).await;
        }
    }
    let subscribe = {
        let (subscriber, feed) = (subscriber.clone(), Arc::clone(&feed));
        move |service: &Service, store: &mut Store| {
            let membership_update = service
                .is_cluster()
                .then(|| store.transact(|tx| cluster::standing_of(service, tx, &subscriber)));
            let membership_update = membership_update.transpose()?;
            Ok(feed.subscribe(
                hello.pid,
                updates,
                snapshot(service, store, &subscriber, &hello)?,
                membership_update,
            ))
        }
    };
    let subscription = service.with_store(subscribe).await?;
    tokio::select! {
        () = listen(&subscriber, reports, &feed, subscription, service) => {}
        never = cluster::keep_renewing(service, &subscriber) => never,
        never = log::keep_collecting(service, &subscriber.machine), if subscriber.role == Role::Gateway => never,
    }
    feed.unsubscribe(subscription);
    Ok(())
}

fn snapshot(
    service: &Service,
    store: &mut Store,
    Subscriber { machine, role }: &Subscriber,
    hello: &Hello,
) -> Result<Vec<Encoded>> {
    Ok(match role {
        Role::Control => {
            let valid = StandbyChange::ValidApiKeys(store.transact(|tx| tx.api_key_fingerprints())?);
            let keys = (*machine != service.own_name()).then(|| cluster::keys(service, store)).transpose()?;
            encode(&Vec::from_iter(keys.into_iter().chain([valid])))
        }
        Role::Edge => encode(
            &store.transact(|tx| views::edge_snapshot(tx, service.is_cluster().then_some(&hello.known)))?,
        ),
        Role::Gateway => {
            let (snapshot, rations) = store.transact(|tx| views::gateway_snapshot(tx, machine))?;
            service.feeds.set_rations(machine.clone(), rations);
            encode(&snapshot)
        }
        Role::Host => encode(&store.transact(|tx| views::host_snapshot(tx, machine))?),
        Role::Tunnel => Vec::new(),
    })
}

/// One report at a time, so that an acknowledgement also vouches for those before it.
async fn listen(
    subscriber: &Subscriber,
    mut reports: Receiver<Report>,
    feed: &Feed,
    subscription: u64,
    service: &Arc<Service>,
) {
    let mut was_failing = false;
    while let Some((report, _)) = reports.receive().await {
        match report {
            Report::Active { revision } => feed.acknowledge(subscription, revision),
            Report::Draining => feed.note_retirement(subscription),
            Report::Outstanding(subjects) => feed.note_outstanding(subscription, subjects),
            Report::Predecessors(pids) => feed.note_predecessors(subscription, pids),
            Report::Metrics(readings) => metrics::absorb(readings),
            report => {
                let Some(recorded) = reports::take_in(service, subscriber.clone(), report).await else {
                    return;
                };
                if let (Err(error), false) = (&recorded, was_failing || service.released.is_cancelled()) {
                    tracing::warn!(role = %subscriber.role, %error, "cannot store what a role reported");
                }
                was_failing = recorded.is_err();
            }
        }
    }
}

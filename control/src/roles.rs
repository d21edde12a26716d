//! Serves the watch stream to a role that connects, and takes in what it reports.

use std::sync::Arc;
use std::time::Duration;

use porthole_wire::channel::Caller;
use porthole_wire::watch::Report;
use porthole_wire::{Role, meters};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::feed::Feed;
use crate::service::Service;
use crate::store::{Durability, Tx};
use crate::views::News;
use crate::{removal, shelf, views};

const OUTAGE_POLL: Duration = Duration::from_millis(500);

pub(crate) async fn serve(caller: Caller, service: Arc<Service>) {
    let role = caller.role;
    let served = match role {
        Role::Edge => feed(caller, &service, |service| &service.edge, views::edge_snapshot).await,
        Role::Gateway => feed(caller, &service, |service| &service.gateway, views::gateway_snapshot).await,
        Role::Host => feed(caller, &service, |service| &service.host, views::host_snapshot).await,
        Role::Control => Ok(()),
    };
    if let (Err(error), false) = (served, service.released.is_cancelled()) {
        tracing::error!(%role, %error, "cannot give a role its snapshot");
    }
    service.removals.send_replace(());
}

async fn feed<C: Serialize + 'static>(
    caller: Caller,
    service: &Arc<Service>,
    feed_of: fn(&Service) -> &Feed<C>,
    snapshot: fn(&Tx<'_>) -> Result<Vec<C>>,
) -> Result<()> {
    let (role, pid) = (caller.role, caller.pid);
    // The role would otherwise ask again at once, for as long as an outage lasts.
    while let Err(Error::StoreUnavailable(_)) = service.transact(|_| Ok(())).await {
        tokio::time::sleep(OUTAGE_POLL).await;
    }
    let (updates, mut reports) = caller.split();
    let subscription = service
        .with_store(move |service, store| {
            Ok(feed_of(service).subscribe(pid, updates, store.transact(snapshot)?))
        })
        .await?;

    // One at a time, so that an acknowledgement also vouches for the reports before it.
    let mut was_failing = false;
    while let Some((report, _)) = reports.receive().await {
        let recorded = match (role, report) {
            (_, Report::Active { revision }) => {
                feed_of(service).acknowledge(subscription, revision);
                continue;
            }
            (_, Report::Retiring) => {
                feed_of(service).note_retirement(subscription);
                continue;
            }
            (_, Report::Metered(readings)) => {
                meters::absorb(readings);
                continue;
            }
            (Role::Host, Report::Status { id, status, at }) => {
                let durability =
                    if status.state.is_settled() { Durability::Now } else { Durability::WithTheNext };
                // The host speaks only of what it has in memory, so that is not on the shelf.
                let note = move |tx: &Tx<'_>, news: &mut News| {
                    tx.set_status(&id, status, at)?.map_or(Ok(()), |row| news.recall(tx, &row))
                };
                service.commit_as(durability, note).await.map(drop)
            }
            (Role::Host, Report::Dormant { id, sleep, due }) => {
                service.commit(move |tx, news| shelf::shelve(tx, news, &id, sleep, due)).await.map(drop)
            }
            (Role::Host | Role::Edge, Report::Wanted { tag, clue }) => {
                tokio::spawn(shelf::answer(Arc::clone(service), role, tag, clue));
                continue;
            }
            (Role::Host, Report::Expired { id, cause, sleep }) => {
                tokio::spawn(removal::expire(Arc::clone(service), id, cause, sleep));
                continue;
            }
            (Role::Host, Report::Removed { id }) => service
                .transact(move |tx| tx.forget_departed(&id))
                .await
                .map(|()| service.removals.send_replace(())),
            (Role::Gateway, Report::Batch(batch)) => {
                let stored =
                    service.log.write(move |log| log.append(&batch).and_then(|()| log.progress())).await;
                stored.map(|progress| _ = service.log.stored.send_replace(progress))
            }
            (Role::Gateway, Report::Rotated(secret)) => {
                // The gateway's acknowledgement would come through this very loop, so it is not waited for.
                service
                    .commit(move |tx, news| {
                        tx.rotate_secret(&secret).and_then(|()| news.secret(tx, &secret.name))
                    })
                    .await
                    .map(drop)
            }
            (Role::Gateway, Report::Resolved { tag, leads }) => {
                let _ = service.resolutions.send((tag, leads));
                continue;
            }
            _ => break,
        };
        if let (Err(error), false) = (&recorded, was_failing || service.released.is_cancelled()) {
            tracing::warn!(%role, %error, "cannot store what a role reported");
        }
        was_failing = recorded.is_err();
    }
    feed_of(service).unsubscribe(subscription);
    Ok(())
}

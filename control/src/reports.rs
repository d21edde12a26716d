//! What comes of a role's reports. A host's word counts only for its own sandboxes.
//!
//! Whatever waits for an acknowledgement gets a task of its own, since that may have to come the same way.

use std::sync::Arc;

use porthole_wire::Role;
use porthole_wire::watch::Report;

use crate::error::Result;
use crate::news::News;
use crate::roles::Subscriber;
use crate::service::Service;
use crate::store::{Durability, Tx};
use crate::{log, removal, shelf, transit};

/// `None` if the role has no business to say this.
pub(crate) async fn take_in(
    service: &Arc<Service>,
    subscriber: Subscriber,
    report: Report,
) -> Option<Result<()>> {
    let (Subscriber { machine, role }, shared) = (subscriber.clone(), Arc::clone(service));
    match (role, report) {
        (Role::Host, Report::Status { id, status, at }) => {
            let durability =
                if status.state.is_settled() { Durability::Now } else { Durability::WithTheNext };
            let note = move |tx: &Tx<'_>, news: &mut News| {
                let Some(mut row) = tx.sandbox_on(&machine, &id)? else { return Ok(()) };
                let was_archived = row.stowage.is_some();
                tx.set_status(&mut row, status, at)?;
                if was_archived && row.stowage.is_none() {
                    return news.govern(tx, &row);
                }
                // The host speaks only of what it has in memory, so that is not on the shelf.
                news.recall(tx, &row)
            };
            return Some(service.commit_as(durability, note).await.map(drop));
        }
        (Role::Host, Report::Dormant { id, sleep, due }) => {
            return Some(
                service
                    .commit(move |tx, news| shelf::shelve(tx, news, &machine, &id, sleep, due))
                    .await
                    .map(drop),
            );
        }
        (Role::Host, Report::Removed { id }) => {
            let forgotten = service.transact(move |tx| tx.forget_departed(&id, &machine)).await;
            return Some(forgotten.map(|()| service.removals.send_replace(())));
        }
        (Role::Host, Report::Stranded { id, ticket, reason }) => {
            _ = tokio::spawn(transit::strand(shared, machine, id, ticket, reason))
        }
        (Role::Gateway, Report::Batch(batch)) => return Some(log::store(service, &machine, batch).await),
        (Role::Gateway, Report::Packed { id, belongings }) => {
            return Some(service.transact(move |tx| tx.keep_belongings(&id, &machine, &belongings)).await);
        }
        (Role::Gateway, Report::Rotated(secret)) if !service.feeds.is_given(&machine, &secret.name) => {}
        (Role::Gateway, Report::Rotated(secret)) => {
            let rotate = move |tx: &Tx<'_>, news: &mut News| {
                tx.rotate_secret(&secret).and_then(|()| news.secret(tx, &secret.name))
            };
            return Some(service.commit(rotate).await.map(drop));
        }
        (Role::Host | Role::Edge, Report::Wanted { tag, clue }) => {
            _ = tokio::spawn(shelf::answer(shared, subscriber, tag, clue))
        }
        (Role::Host, Report::Expired { id, cause, sleep }) => {
            _ = tokio::spawn(removal::expire(shared, machine, id, cause, sleep))
        }
        (Role::Host, Report::LetGo { id, ticket, last_use }) => {
            _ = tokio::spawn(transit::conclude(shared, machine, id, ticket, last_use))
        }
        (Role::Host, Report::Archivable { id, sleep }) => {
            _ = tokio::spawn(transit::archive_idle(shared, machine, id, sleep))
        }
        (Role::Host, Report::Load(load)) => service.placement.note_load(machine, load),
        (Role::Gateway, Report::Resolved { tag, leads }) => _ = service.resolutions.send((tag, leads)),
        _ => return None,
    }
    Some(Ok(()))
}

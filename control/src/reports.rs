//! What comes of a role's reports. A host's word counts only for its own sandboxes.
//!
//! Whatever waits for an acknowledgement gets a task of its own, since that may have to come the same way.

use std::sync::Arc;

use porthole_config::plugin::Digest;
use porthole_config::{Name, SandboxId};
use porthole_wire::Role;
use porthole_wire::kit::{Blob, KitChange};
use porthole_wire::watch::{EdgeChange, GatewayChange, Report};

use crate::error::Result;
use crate::news::News;
use crate::roles::Subscriber;
use crate::service::Service;
use crate::store::{Durability, Tx};
use crate::{log, removal, rotation, shelf, transit};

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
        (Role::Host, Report::Removed { id }) => _ = tokio::spawn(forget_departed(shared, machine, id)),
        (Role::Host, Report::Stranded { id, ticket, reason }) => {
            _ = tokio::spawn(transit::strand(shared, machine, id, ticket, reason))
        }
        (Role::Gateway, Report::Batch(batch)) => return Some(log::store(service, &machine, batch).await),
        (Role::Gateway, Report::Packed { id, belongings }) => {
            return Some(service.transact(move |tx| tx.keep_belongings(&id, &machine, &belongings)).await);
        }
        (Role::Gateway, Report::Rotated(secret)) => {
            return Some(rotation::store(service, machine, secret).await);
        }
        (Role::Gateway, Report::LockSecret { tag, name }) => {
            _ = tokio::spawn(rotation::grant_lock(shared, machine, tag, name))
        }
        (Role::Gateway | Role::Edge, Report::WasmWanted(digest)) => {
            return Some(send_wasm(service, subscriber, digest).await);
        }
        (Role::Host | Role::Edge, Report::Wanted { tag, clue }) => {
            _ = tokio::spawn(shelf::answer(shared, subscriber, tag, clue))
        }
        (Role::Host, Report::Expired { id, cause, sleep }) => {
            _ = tokio::spawn(removal::expire(shared, machine, id, cause, sleep))
        }
        (Role::Host, Report::LetGo { id, ticket, last_use, is_encrypted }) => {
            _ = tokio::spawn(transit::conclude(shared, machine, id, ticket, last_use, is_encrypted))
        }
        (Role::Host, Report::Archivable { id, sleep }) => {
            _ = tokio::spawn(transit::archive_idle(shared, machine, id, sleep))
        }
        (Role::Host, Report::Load(load)) => service.placement.note_load(machine, load),
        (Role::Gateway, Report::Resolved { tag, leads }) => {
            _ = service.resolutions.send((machine, tag, leads))
        }
        _ => return None,
    }
    Some(Ok(()))
}

/// The gateway's last entries come first, since the next control would believe them only by this record.
async fn forget_departed(service: Arc<Service>, machine: Name, id: SandboxId) {
    log::catch_up_with(&service, &machine).await;
    match service.transact(move |tx| tx.forget_departed(&id, &machine)).await {
        Ok(()) => service.removals.send_replace(()),
        Err(_) if service.released.is_cancelled() => {}
        Err(error) => tracing::warn!(%error, "cannot record that a host has cleared a sandbox away"),
    }
}

async fn send_wasm(
    service: &Arc<Service>,
    Subscriber { machine, role }: Subscriber,
    digest: Digest,
) -> Result<()> {
    let wasm = KitChange::Wasm(Blob(service.transact(move |tx| tx.wasm(&digest)).await?.into()));
    match role {
        Role::Edge => service.feeds.tell(&machine, &[EdgeChange::Kit(wasm)]),
        _ => service.feeds.tell(&machine, &[GatewayChange::Kit(wasm)]),
    };
    Ok(())
}

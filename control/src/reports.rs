//! What comes of a role's reports. A host's word counts only for its own sandboxes.
//!
//! Whatever waits for an acknowledgement gets a task of its own, since that may have to come the same way.

use std::sync::Arc;

use porthole_config::plugin::Digest;
use porthole_config::{Name, SandboxId};
use porthole_wire::Role;
use porthole_wire::plugins::{Blob, PluginChange};
use porthole_wire::watch::{EdgeChange, GatewayChange, Report};

use crate::error::Result;
use crate::news::News;
use crate::roles::Subscriber;
use crate::service::Service;
use crate::store::{Durability, Tx};
use crate::{log, migration, removal, rotation, shelf};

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
                let was_archived = row.archive_record.is_some();
                tx.set_status(&mut row, status, at)?;
                if was_archived && row.archive_record.is_none() {
                    return news.govern(tx, &row);
                }
                // The host speaks only of what it has in memory, so that is not on the shelf.
                news.recall(tx, &row)
            };
            return Some(service.commit_as(durability, note).await.map(drop));
        }
        (Role::Host, Report::Evictable { id, sleep, due }) => {
            return Some(
                service
                    .commit(move |tx, news| shelf::shelve(tx, news, &machine, &id, sleep, due))
                    .await
                    .map(drop),
            );
        }
        (Role::Host, Report::Removed { id }) => _ = tokio::spawn(forget_departed(shared, machine, id)),
        (Role::Host, Report::MigrationFailed { id, migration_id, reason }) => {
            _ = tokio::spawn(migration::strand(shared, machine, id, migration_id, reason))
        }
        (Role::Gateway, Report::LogBatch(batch)) => return Some(log::store(service, &machine, batch).await),
        (Role::Gateway, Report::GatewayStateExported { id, gateway_state }) => {
            return Some(
                service.transact(move |tx| tx.keep_gateway_state(&id, &machine, &gateway_state)).await,
            );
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
        (Role::Host | Role::Edge, Report::LoadSandbox { tag, query }) => {
            _ = tokio::spawn(shelf::answer(shared, subscriber, tag, query))
        }
        (Role::Host, Report::Expired { id, cause, sleep }) => {
            _ = tokio::spawn(removal::expire(shared, machine, id, cause, sleep))
        }
        (Role::Host, Report::MigrationPrepared { id, migration_id, last_use, is_encrypted }) => {
            _ = tokio::spawn(migration::conclude(shared, machine, id, migration_id, last_use, is_encrypted))
        }
        (Role::Host, Report::Archivable { id, sleep }) => {
            _ = tokio::spawn(migration::archive_idle(shared, machine, id, sleep))
        }
        (Role::Host, Report::Load(load)) => service.placement.note_load(machine, load),
        (Role::Gateway, Report::Resolved { tag, resolution }) => {
            _ = service.resolutions.send((machine, tag, resolution))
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
    let wasm = PluginChange::Wasm(Blob(service.transact(move |tx| tx.wasm(&digest)).await?.into()));
    match role {
        Role::Edge => service.feeds.tell(&machine, &[EdgeChange::Kit(wasm)]),
        _ => service.feeds.tell(&machine, &[GatewayChange::Kit(wasm)]),
    };
    Ok(())
}

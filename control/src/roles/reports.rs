//! Handles the reports of roles. A host's report counts only for that host's own sandboxes.
//!
//! Work that waits for an acknowledgement runs in its own task, because the acknowledgement may arrive on the same
//! connection, behind the report.

use std::sync::Arc;

use porthole_config::{Digest, Name, SandboxId};
use porthole_wire::Role;
use porthole_wire::plugins::{Blob, PluginChange};
use porthole_wire::watch::{EdgeChange, GatewayChange, Report};
use tokio::spawn;

use crate::error::Result;
use crate::held_requests::Reported;
use crate::host_calls::Hosts;
use crate::leader::Leader;
use crate::log_collector::LogCollector;
use crate::ops::{approvals, cold_sandboxes, deletion, migration, previews, token_budgets};
use crate::watch::Watcher;
use crate::write_queue::WriteQueue;

/// Returns `None` if this role may not send this kind of report.
pub(super) async fn handle(
    leader: &Arc<Leader>,
    watcher: Watcher,
    held: &mut Reported,
    report: Report,
) -> Option<Result<()>> {
    let (Leader { queue, collector, secret_locks, .. }, Watcher { machine, role }) =
        (&**leader, watcher.clone());
    let hosts = Arc::clone(&leader.hosts);
    match (role, report) {
        (Role::Host, Report::Evictable { id, sleep, due }) => {
            let evicted = queue
                .commit(move |tx, changes| cold_sandboxes::evict(tx, changes, &machine, &id, sleep, due));
            return Some(evicted.await);
        }
        (Role::Host, Report::Removed { id }) => {
            _ = spawn(finish_cleanup(hosts, Arc::clone(collector), machine, id))
        }
        (Role::Host, Report::Expired { id, cause, sleep }) => {
            _ = spawn(deletion::expire(hosts, Arc::clone(&collector.log), machine, id, cause, sleep))
        }
        (Role::Host, Report::Archivable { id, sleep }) => {
            _ = spawn(migration::archive_idle(hosts, machine, id, sleep))
        }
        (Role::Host, Report::MigrationPrepared { id, migration_id, last_use, is_encrypted }) => {
            let prepared = migration::Prepared { source: machine, id, migration_id, last_use, is_encrypted };
            spawn(migration::on_prepared(hosts, prepared));
        }
        (Role::Host, Report::MigrationFailed { id, migration_id, reason }) => {
            _ = spawn(migration::on_failed(hosts, machine, id, migration_id, reason))
        }
        (Role::Host, Report::Load(load)) => hosts.placement.set_load(machine, load),
        (Role::Host | Role::Edge, Report::LoadSandbox { tag, query }) => {
            _ = spawn(cold_sandboxes::load(hosts, watcher, tag, query))
        }
        (Role::Gateway, Report::LogBatch(batch)) => return Some(collector.store(&machine, batch).await),
        (Role::Gateway, Report::GatewayStateExported { id, gateway_state }) => {
            return Some(queue.transact(move |tx| tx.put_gateway_state(&id, &machine, &gateway_state)).await);
        }
        (Role::Gateway, Report::TokensSpent(shares)) => {
            return Some(token_budgets::record(queue, machine, shares).await);
        }
        (Role::Gateway, Report::Approval(report)) => {
            return Some(approvals::reports::handle(leader, &machine, held, report).await);
        }
        (Role::Gateway, Report::Rotated(secret)) => return Some(secret_locks.store(machine, secret).await),
        (Role::Gateway, Report::LockSecret { tag, name }) => {
            _ = spawn(Arc::clone(secret_locks).grant_lock(machine, tag, name))
        }
        (Role::Gateway, Report::Resolved { tag, resolution }) => {
            _ = leader.resolver.responses.send((machine, tag, resolution))
        }
        (Role::Edge, Report::RecentRequests { tag, requests }) => {
            leader.recent_requests.on_answer(machine, tag, requests)
        }
        (Role::Edge, Report::HostLearned { id, port, reason }) => {
            return Some(previews::learn_host(queue, id, port, reason).await);
        }
        (Role::Gateway | Role::Edge, Report::WasmWanted(digest)) => {
            return Some(send_wasm(queue, watcher, digest).await);
        }
        _ => return None,
    }
    Some(Ok(()))
}

/// Collects the gateway's last log entries for the sandbox first. Once the pending cleanup is deleted, a new leader
/// would drop those entries as foreign.
async fn finish_cleanup(hosts: Arc<Hosts>, collector: Arc<LogCollector>, machine: Name, id: SandboxId) {
    collector.catch_up_with(&machine).await;
    match hosts.queue.transact(move |tx| tx.finish_cleanup(&id, &machine)).await {
        Ok(()) => hosts.cleanups.send_replace(()),
        Err(_) if hosts.queue.closed.is_cancelled() => {}
        Err(error) => tracing::warn!(%error, "cannot record that a host has deleted a sandbox's files"),
    }
}

async fn send_wasm(queue: &Arc<WriteQueue>, watcher: Watcher, digest: Digest) -> Result<()> {
    let Watcher { machine, role } = watcher;
    let wasm = PluginChange::Wasm(Blob(queue.transact(move |tx| tx.wasm(&digest)).await?.into()));
    match role {
        Role::Edge => queue.watchers().send(&machine, &[EdgeChange::Plugins(wasm)]),
        _ => queue.watchers().send(&machine, &[GatewayChange::Plugins(wasm)]),
    };
    Ok(())
}

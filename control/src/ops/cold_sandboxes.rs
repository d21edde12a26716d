//! Evicts and loads cold sandboxes. A sandbox that has long been stopped is only in the store and on its host's disk,
//! so that the roles' memory and start-up time depend only on the sandboxes in use.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use porthole_config::lifecycle::{Sleep, State};
use porthole_config::{Name, SandboxId, ScopedName};
use porthole_wire::Role;
use porthole_wire::watch::{EdgeChange, HostChange, SandboxQuery};

use crate::error::{Error, Result};
use crate::host_calls::Hosts;
use crate::store::{Durability, SandboxRow, Store, Tx};
use crate::watch::{ChangeSet, Watcher, messages};
use crate::write_queue::LaneKey;

/// A host reports a due time that is more than this interval before the timer itself, so no timer fires late.
const DUE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Evicts a sandbox at its host's request. Ignores the request if the sandbox has started, or its timers have
/// changed.
pub(crate) fn evict(
    tx: &Tx<'_>,
    changes: &mut ChangeSet,
    host: &Name,
    id: &SandboxId,
    sleep: Sleep,
    due: Option<Timestamp>,
) -> Result<()> {
    let is_stopped = |row: &SandboxRow| matches!(row.status.state, State::Stopped | State::Failed);
    let is_idle =
        |row: &SandboxRow| row.settings.sleep == sleep && !row.is_quarantined && row.migration.is_none();
    if tx.sandbox_on(host, id)?.is_some_and(|row| is_stopped(&row) && is_idle(&row)) {
        tx.mark_cold(id, due)?;
        changes.evict(id, host);
    }
    Ok(())
}

/// Loads the sandbox that a role's query finds, and tells the role when the query is done.
pub(crate) async fn load(hosts: Arc<Hosts>, watcher: Watcher, tag: u64, query: SandboxQuery) {
    let Watcher { machine, role } = watcher;
    if let (Role::Edge, SandboxQuery::Awaited(id)) = (role, query.clone())
        && let Ok(Some(row)) = hosts.queue.transact(move |tx| tx.sandbox_with_id(&id)).await
        && let Err(error) = hosts.assign(row, None).await
    {
        tracing::warn!(%error, "cannot give a host to a sandbox for which a visitor waits");
    }
    // An edge asks for an id only after it has verified a token.
    let is_unverified = matches!(query, SandboxQuery::PublicPort { .. } | SandboxQuery::SshKey { .. });
    let work = {
        let (machine, watchers) = (machine.clone(), Arc::clone(&hosts.watchers));
        move |store: &mut Store| {
            let mut changes = ChangeSet::default();
            // The commit need not be durable: if it is lost, the host's next status report loads the sandbox again.
            let tx = store.begin(Durability::Deferred)?;
            let may_see = |row: &SandboxRow| role == Role::Edge || row.host.as_ref() == Some(&machine);
            let mut found = None;
            if let Some(row) = find(&tx, query)?.filter(may_see) {
                changes.load_if_cold(&tx, &row)?;
                // Outside a cluster, the edge already gets the route of every loaded sandbox that has a host.
                if role == Role::Edge && (watchers.is_cluster || row.host.is_none()) {
                    found = Some(messages::route(&tx, &row)?);
                }
            }
            tx.commit()?;
            watchers.publish(changes);
            if let Some(route) = found {
                watchers.send(&machine, &[EdgeChange::RequestedRoute(route)]);
            }
            Ok(())
        }
    };
    let load = hosts.queue.with_store(work);
    let loaded = match is_unverified.then(|| hosts.queue.lanes.admit(LaneKey::UnknownNames)) {
        Some(Ok(lane)) => lane.run(load).await,
        Some(Err(refusal)) => Err(refusal),
        None => load.await,
    };
    let has_failed = loaded.is_err();
    if let Some(error) = loaded.err().filter(|error| !matches!(error, Error::Overloaded)) {
        tracing::warn!(%error, "cannot load a sandbox");
    }
    match role {
        Role::Edge => hosts.watchers.send(&machine, &[EdgeChange::Loaded { tag, has_failed }]),
        _ => hosts.watchers.send(&machine, &[HostChange::Loaded { tag, has_failed }]),
    };
}

pub(crate) async fn keep_loading_due(hosts: Arc<Hosts>) {
    loop {
        if let Err(error) = load_due(&hosts).await {
            tracing::warn!(%error, "cannot load the cold sandboxes whose timers are due");
        }
        tokio::time::sleep(DUE_CHECK_INTERVAL).await;
    }
}

async fn load_due(hosts: &Hosts) -> Result<()> {
    let load = |tx: &Tx<'_>, changes: &mut ChangeSet| {
        let due = tx.due_sandboxes(Timestamp::now())?;
        due.iter().try_for_each(|row| changes.load_if_cold(tx, row))?;
        Ok(due)
    };
    let mut outcome = Ok(());
    for row in hosts.queue.commit(load).await? {
        outcome = outcome.and(hosts.assign(row, None).await.map(drop));
    }
    outcome
}

fn find(tx: &Tx<'_>, query: SandboxQuery) -> Result<Option<SandboxRow>> {
    match query {
        SandboxQuery::Id(id) | SandboxQuery::Awaited(id) => tx.sandbox_with_id(&id),
        SandboxQuery::PublicPort { label, port } => Ok(tx.sandbox_with_label(&label)?.filter(|row| {
            row.is_public || row.settings.ports.get(&port).is_some_and(|port| port.admits_without_token())
        })),
        SandboxQuery::SshKey { user, fingerprint } => {
            let named = user.parse().map(|name| ScopedName { tenant: Name::default_tenant(), name });
            let named = named.map_or(Ok(None), |name| tx.find_sandbox(&name))?;
            let with_id = user.parse().map_or(Ok(None), |id| tx.sandbox_with_id(&id))?;
            let Some(row) = named.or(with_id) else { return Ok(None) };
            Ok(tx.ssh_keys(&row.id)?.iter().any(|key| key.fingerprint == fingerprint).then_some(row))
        }
    }
}

//! Evicts and loads cold sandboxes. A sandbox that has long been stopped is only in the store and on its host's disk,
//! so that the roles' memory and start-up time depend only on the sandboxes in use.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use porthole_config::lifecycle::{Sleep, State};
use porthole_config::{Name, Port, SandboxId, ScopedName};
use porthole_wire::Role;
use porthole_wire::watch::{EdgeChange, HostChange, SandboxQuery};

use crate::error::{Error, Result};
use crate::host_calls::Hosts;
use crate::store::{Durability, SandboxRow, Tx};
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
    let loaded = async {
        match query {
            // An edge asks for an id only after it has verified a token.
            SandboxQuery::Id(id) => load_by_id(&hosts, watcher.clone(), id).await,
            SandboxQuery::Awaited(id) => {
                if watcher.role == Role::Edge {
                    assign_host(&hosts, id.clone()).await;
                }
                load_by_id(&hosts, watcher.clone(), id).await
            }
            // Anyone can make up a name, so only one that exists reaches the writer.
            SandboxQuery::PublicPort { label, port } => {
                load_by_name(&hosts, &watcher, move |tx| find_public(tx, &label, port)).await
            }
            SandboxQuery::SshKey { user, fingerprint } => {
                load_by_name(&hosts, &watcher, move |tx| find_login(tx, &user, &fingerprint)).await
            }
        }
    };
    let failure = loaded.await.err();
    let has_failed = failure.is_some();
    if let Some(error) = failure.filter(|error| !matches!(error, Error::Overloaded)) {
        tracing::warn!(%error, "cannot load a sandbox");
    }
    match watcher.role {
        Role::Edge => hosts.watchers.send(&watcher.machine, &[EdgeChange::Loaded { tag, has_failed }]),
        _ => hosts.watchers.send(&watcher.machine, &[HostChange::Loaded { tag, has_failed }]),
    };
}

async fn assign_host(hosts: &Hosts, id: SandboxId) {
    if let Ok(Some(row)) = hosts.queue.read(move |tx| tx.sandbox_with_id(&id)).await
        && let Err(error) = hosts.assign(row, None).await
    {
        tracing::warn!(%error, "cannot give a host to a sandbox for which a visitor waits");
    }
}

async fn load_by_name(
    hosts: &Hosts,
    watcher: &Watcher,
    find: impl FnOnce(&Tx<'_>) -> Result<Option<SandboxRow>> + Send + 'static,
) -> Result<()> {
    let load = async {
        let Some(row) = hosts.queue.read(find).await? else { return Ok(()) };
        load_by_id(hosts, watcher.clone(), row.id).await
    };
    hosts.queue.lanes.admit(LaneKey::UnknownNames)?.run(load).await
}

/// Runs on the writer, so that the route cannot arrive after a later change to it.
async fn load_by_id(hosts: &Hosts, Watcher { machine, role }: Watcher, id: SandboxId) -> Result<()> {
    let is_cluster = hosts.watchers.is_cluster;
    // The commit need not be durable: if it is lost, the host's next status report loads the sandbox again.
    let loaded = hosts.queue.commit_as(Durability::Deferred, move |tx, changes| {
        let may_see = |row: &SandboxRow| role == Role::Edge || row.host.as_ref() == Some(&machine);
        let Some(row) = tx.sandbox_with_id(&id)?.filter(may_see) else { return Ok(()) };
        changes.load_if_cold(tx, &row)?;
        // Outside a cluster, the edge already gets the route of every loaded sandbox that has a host.
        if role == Role::Edge && (is_cluster || row.host.is_none()) {
            changes.requested_route = Some((machine, messages::route(tx, &row)?));
        }
        Ok(())
    });
    loaded.await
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

fn find_public(tx: &Tx<'_>, label: &str, port: Port) -> Result<Option<SandboxRow>> {
    Ok(tx.sandbox_with_label(label)?.filter(|row| {
        row.is_public || row.settings.ports.get(&port).is_some_and(|port| port.admits_without_token())
    }))
}

fn find_login(tx: &Tx<'_>, user: &str, fingerprint: &str) -> Result<Option<SandboxRow>> {
    let named = user.parse().map(|name| ScopedName { tenant: Name::default_tenant(), name });
    let named = named.map_or(Ok(None), |name| tx.find_sandbox(&name))?;
    let with_id = user.parse().map_or(Ok(None), |id| tx.sandbox_with_id(&id))?;
    let Some(row) = named.or(with_id) else { return Ok(None) };
    Ok(tx.ssh_keys(&row.id)?.iter().any(|key| key.fingerprint == fingerprint).then_some(row))
}

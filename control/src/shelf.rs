//! The shelf: a sandbox that has long been stopped is only in the store and on its host's disk, so that the
//! roles' memory and their time to start follow what is in use. Whatever needs one takes it off again.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use porthole_config::lifecycle::{Sleep, State};
use porthole_config::{Name, SandboxId, ScopedName};
use porthole_wire::Role;
use porthole_wire::watch::{EdgeChange, HostChange, SandboxQuery};

use crate::error::Result;
use crate::news::News;
use crate::roles::Subscriber;
use crate::service::Service;
use crate::store::{Durability, SandboxRow, Store, Tx};
use crate::{placement, views};

/// The host names a time that is earlier than its timer by more than this.
const DUE_CHECK: Duration = Duration::from_secs(2);

/// The host's word counts only if it went by the rules as they stand, and it has reported no start since.
pub(crate) fn shelve(
    tx: &Tx<'_>,
    news: &mut News,
    host: &Name,
    id: &SandboxId,
    sleep: Sleep,
    due: Option<Timestamp>,
) -> Result<()> {
    let is_at_rest = |row: &SandboxRow| matches!(row.status.state, State::Stopped | State::Failed);
    if tx.sandbox_on(host, id)?.is_some_and(|row| {
        is_at_rest(&row) && row.sleep == sleep && !row.is_quarantined && row.journey.is_none()
    }) {
        tx.shelve(id, due)?;
        news.shelve(id, host);
    }
    Ok(())
}

pub(crate) async fn answer(service: Arc<Service>, asker: Subscriber, tag: u64, query: SandboxQuery) {
    let Subscriber { machine, role } = asker;
    if let (Role::Edge, SandboxQuery::Awaited(id)) = (role, query.clone())
        && let Ok(Some(row)) = service.transact(move |tx| tx.sandbox_with_id(&id)).await
        && let Err(error) = placement::house(&service, row, None).await
    {
        tracing::warn!(%error, "cannot give a host to a sandbox for which a visitor waits");
    }
    let look = {
        let machine = machine.clone();
        move |service: &Service, store: &mut Store| {
            let mut news = News::default();
            // If this is lost, the host reports the sandbox, which has the same effect.
            let found = store.transact_as(Durability::WithTheNext, |tx| {
                let is_theirs = |row: &SandboxRow| role == Role::Edge || row.host.as_ref() == Some(&machine);
                let Some(row) = find(tx, query)?.filter(is_theirs) else { return Ok(None) };
                news.recall(tx, &row)?;
                // Outside a cluster, the edge is told of whatever has a host and is off the shelf.
                let is_untold = role == Role::Edge && (service.is_cluster() || row.host.is_none());
                is_untold.then(|| views::route(tx, &row)).transpose()
            })?;
            service.feeds.publish(news);
            if let Some(route) = found {
                service.feeds.tell(&machine, &[EdgeChange::Found(route)]);
            }
            Ok(())
        }
    };
    let has_failed = service
        .with_store(look)
        .await
        .inspect_err(|error| tracing::warn!(%error, "cannot look a sandbox up"))
        .is_err();
    match role {
        Role::Edge => service.feeds.tell(&machine, &[EdgeChange::Loaded { tag, has_failed }]),
        _ => service.feeds.tell(&machine, &[HostChange::Loaded { tag, has_failed }]),
    };
}

pub(crate) async fn keep_recalling_due(service: Arc<Service>) {
    loop {
        if let Err(error) = recall_due(&service).await {
            tracing::warn!(%error, "cannot take sandboxes whose timers are due off the shelf");
        }
        tokio::time::sleep(DUE_CHECK).await;
    }
}

async fn recall_due(service: &Arc<Service>) -> Result<()> {
    let recall = |tx: &Tx<'_>, news: &mut News| {
        let due = tx.due_sandboxes(Timestamp::now())?;
        due.iter().try_for_each(|row| news.recall(tx, row)).map(|()| due)
    };
    let mut outcome = Ok(());
    for row in service.commit(recall).await?.0 {
        outcome = outcome.and(placement::house(service, row, None).await.map(drop));
    }
    outcome
}

fn find(tx: &Tx<'_>, query: SandboxQuery) -> Result<Option<SandboxRow>> {
    match query {
        SandboxQuery::Id(id) | SandboxQuery::Awaited(id) => tx.sandbox_with_id(&id),
        SandboxQuery::PublicPort { label, port } => Ok(tx
            .sandbox_with_label(&label)?
            .filter(|row| row.ports.get(&port).is_some_and(|port| port.public))),
        SandboxQuery::SshKey { user, fingerprint } => {
            let named = user.parse().map(|name| ScopedName { tenant: Name::default_tenant(), name });
            let named = named.map_or(Ok(None), |name| tx.find_sandbox(&name))?;
            let with_id = user.parse().map_or(Ok(None), |id| tx.sandbox_with_id(&id))?;
            let Some(row) = named.or(with_id) else { return Ok(None) };
            Ok(tx.ssh_keys(&row.id)?.iter().any(|key| key.fingerprint == fingerprint).then_some(row))
        }
    }
}

//! The shelf: a sandbox that has long been stopped is only in the store and on its host's disk, so that the
//! roles' memory and their time to start follow what is in use. Whatever needs one takes it off again.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use porthole_config::life::{Sleep, State};
use porthole_config::{Name, SandboxId, ScopedName};
use porthole_wire::Role;
use porthole_wire::watch::{Clue, EdgeChange, HostChange};

use crate::error::Result;
use crate::service::Service;
use crate::store::{Durability, SandboxRow, Tx};
use crate::views::News;

/// The host names a time that is earlier than its timer by more than this.
const DUE_CHECK: Duration = Duration::from_secs(2);

/// The host's word counts only if it went by the rules as they stand, and it has reported no start since.
pub(crate) fn shelve(
    tx: &Tx<'_>,
    news: &mut News,
    id: &SandboxId,
    sleep: Sleep,
    due: Option<Timestamp>,
) -> Result<()> {
    let is_at_rest = |row: &SandboxRow| matches!(row.status.state, State::Stopped | State::Failed);
    if tx
        .sandbox_with_id(id)?
        .is_some_and(|row| is_at_rest(&row) && row.sleep == sleep && !row.is_quarantined)
    {
        tx.shelve(id, due)?;
        news.shelve(id);
    }
    Ok(())
}

pub(crate) async fn answer(service: Arc<Service>, asker: Role, tag: u64, clue: Clue) {
    // If this is lost, the host reports the sandbox, which has the same effect.
    let recalled = service.commit_as(Durability::WithTheNext, move |tx, news| {
        find(tx, clue)?.map_or(Ok(()), |row| news.recall(tx, &row))
    });
    let has_failed =
        recalled.await.inspect_err(|error| tracing::warn!(%error, "cannot look on the shelf")).is_err();
    match asker {
        Role::Edge => service.edge.publish(vec![EdgeChange::Recalled { tag, has_failed }]),
        _ => service.host.publish(vec![HostChange::Recalled { tag, has_failed }]),
    };
}

pub(crate) async fn keep_recalling_due(service: Arc<Service>) {
    loop {
        let recall = |tx: &Tx<'_>, news: &mut News| {
            tx.due_sandboxes(Timestamp::now())?.iter().try_for_each(|row| news.recall(tx, row))
        };
        if let Err(error) = service.commit(recall).await {
            tracing::warn!(%error, "cannot take sandboxes whose timers are due off the shelf");
        }
        tokio::time::sleep(DUE_CHECK).await;
    }
}

fn find(tx: &Tx<'_>, clue: Clue) -> Result<Option<SandboxRow>> {
    match clue {
        Clue::Id(id) => tx.sandbox_with_id(&id),
        Clue::PublicPort { label, port } => Ok(tx
            .sandbox_with_label(&label)?
            .filter(|row| row.ports.get(&port).is_some_and(|port| port.public))),
        Clue::SshKey { user, fingerprint } => {
            let named = user.parse().map(|name| ScopedName { tenant: Name::default_tenant(), name });
            let named = named.map_or(Ok(None), |name| tx.find_sandbox(&name))?;
            let with_id = user.parse().map_or(Ok(None), |id| tx.sandbox_with_id(&id))?;
            let Some(row) = named.or(with_id) else { return Ok(None) };
            Ok(tx.ssh_keys(&row.id)?.iter().any(|key| key.fingerprint == fingerprint).then_some(row))
        }
    }
}

//! Keeps a gateway's entries and usage to the sandboxes that are on its host, or have just left it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use porthole_config::{Name, SandboxId, ScopedName};
use porthole_wire::watch::{LogBatch, SandboxLog};

use crate::error::Result;
use crate::service::Service;

/// For the entries of connections that ended with their sandbox.
const GRACE: Duration = Duration::from_secs(60);

/// The sandboxes that have lately left one host.
#[derive(Default)]
pub(super) struct Departures(Mutex<HashMap<SandboxId, (ScopedName, Instant)>>);

impl Departures {
    pub(super) fn note(&self, id: SandboxId, name: ScopedName) {
        self.lock().insert(id, (name, Instant::now()));
    }

    /// For when the gateway has just handed in what it had.
    pub(super) fn expire(&self) {
        self.lock().retain(|_, (_, left)| left.elapsed() < GRACE);
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<SandboxId, (ScopedName, Instant)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Drops the pages of other sandboxes. The rest are filed under the names that control knows, whatever they say.
pub(super) async fn vet(
    service: &Arc<Service>,
    machine: &Name,
    departures: &Departures,
    batch: &mut LogBatch,
) -> Result<()> {
    let ids = Vec::from_iter(batch.pages.iter().map(|page| page.id.clone()));
    let (names, claimed) = (names_on(service, machine.clone(), ids).await?, batch.pages.len());
    let departures = departures.lock();
    batch.pages.retain_mut(|SandboxLog { id, name, entries, .. }| {
        let Some(known) = names.get(id).or(departures.get(id).map(|(name, _)| name)) else { return false };
        name.clone_from(known);
        entries
            .iter_mut()
            .for_each(|entry| (entry.sandbox_id, entry.sandbox) = (id.clone(), known.name.clone()));
        true
    });
    if let sandboxes @ 1.. = claimed - batch.pages.len() {
        tracing::warn!(%machine, sandboxes, "ignored a gateway's log entries for sandboxes that are not on its host");
    }
    Ok(())
}

/// Those of these sandboxes that the store has on this machine, or that the machine has yet to clear away.
async fn names_on(
    service: &Arc<Service>,
    machine: Name,
    ids: Vec<SandboxId>,
) -> Result<HashMap<SandboxId, ScopedName>> {
    let found = service.transact(move |tx| {
        let (mut names, mut deleted, stored) = (HashMap::new(), Vec::new(), tx.names_and_hosts(&ids)?);
        for id in ids {
            match stored.get(&id) {
                Some((name, Some(host))) if *host == machine => _ = names.insert(id, name.clone()),
                _ if !tx.hosts_clearing(&id)?.contains(&machine) => {}
                Some((name, _)) => _ = names.insert(id, name.clone()),
                None => deleted.push(id),
            }
        }
        Ok((names, deleted))
    });
    let (mut names, deleted) = found.await?;
    if !deleted.is_empty() {
        names.extend(service.log.read(move |log| log.names_of(&deleted)).await?);
    }
    Ok(names)
}

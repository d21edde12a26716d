//! Checks a gateway's batch. A gateway may log only for sandboxes that are on its host, or have just left it. The names in
//! a batch are not trusted either.

use std::collections::HashMap;

use porthole_config::{Name, SandboxId, ScopedName};
use porthole_wire::watch::{LogBatch, SandboxLog};

use super::connections::Log;
use crate::error::Result;
use crate::store::Readers;

type Names = HashMap<SandboxId, ScopedName>;

/// The names of the batch's sandboxes that `machine` has, or is still cleaning up.
pub(crate) async fn names_on(store: &Readers, log: &Log, machine: &Name, batch: &LogBatch) -> Result<Names> {
    let (machine, ids) =
        (machine.clone(), Vec::from_iter(batch.sandbox_logs.iter().map(|page| page.id.clone())));
    let found = store.read(move |tx| {
        let (mut names, mut deleted, stored) = (Names::new(), Vec::new(), tx.names_and_hosts(&ids)?);
        for id in ids {
            match stored.get(&id) {
                Some((name, Some(host))) if *host == machine => _ = names.insert(id, name.clone()),
                _ if !tx.hosts_cleaning_up(&id)?.contains(&machine) => {}
                Some((name, _)) => _ = names.insert(id, name.clone()),
                None => deleted.push(id),
            }
        }
        Ok((names, deleted))
    });
    let (mut names, deleted) = found.await?;
    if !deleted.is_empty() {
        names.extend(log.read(move |log| log.names_of(&deleted)).await?);
    }
    Ok(names)
}

/// Gives the sandboxes these names, and drops the others. Returns how many it has dropped.
pub(crate) fn keep_only(batch: &mut LogBatch, names: &Names) -> usize {
    let claimed = batch.sandbox_logs.len();
    batch.sandbox_logs.retain_mut(|SandboxLog { id, name, entries, .. }| {
        let Some(known) = names.get(id) else { return false };
        name.clone_from(known);
        for entry in entries {
            (entry.sandbox_id, entry.sandbox) = (id.clone(), known.name.clone());
        }
        true
    });
    claimed - batch.sandbox_logs.len()
}

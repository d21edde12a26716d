//! Kills or pauses each sandbox whose timeout has passed.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use porthole_config::lifecycle::Cause;
use tokio_util::task::JoinMap;

use super::call::current;
use super::lifecycle;
use super::state::E2b;
use crate::error::{Error, Result};
use crate::ops::deletion;
use crate::store::{E2bSandbox, OnTimeout, Tx};

const MAX_AT_ONCE: usize = 32;
/// Also the longest sleep, in case the system's clock is set.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

pub(super) async fn keep_enforcing(e2b: &Arc<E2b>) {
    let mut running = JoinMap::new();
    loop {
        let room = MAX_AT_ONCE - running.len();
        let taken = e2b.leader.queue.transact(move |tx| take_due(tx, room)).await;
        let (due, next) =
            taken.inspect_err(|error| tracing::warn!(%error, "cannot read timeouts")).unwrap_or_default();
        for sandbox in due {
            if !running.contains_key(&sandbox.row.id) {
                running.spawn(sandbox.row.id.clone(), enforce(Arc::clone(e2b), sandbox));
            }
        }
        // A sandbox that is still being created can be due, and is not taken. So wait at least a moment.
        let wait = next.filter(|_| running.len() < MAX_AT_ONCE).map_or(RETRY_INTERVAL, |next| {
            let left = Duration::try_from(next.duration_since(Timestamp::now())).unwrap_or_default();
            left.clamp(Duration::from_millis(50), RETRY_INTERVAL)
        });
        tokio::select! {
            () = tokio::time::sleep(wait) => {}
            () = e2b.timeout_changed.notified() => {}
            Some(_) = running.join_next() => {}
        }
    }
}

/// Takes sandboxes that are due, each until its next try. Also returns when the next one is due.
fn take_due(tx: &Tx<'_>, limit: usize) -> Result<(Vec<E2bSandbox>, Option<Timestamp>)> {
    let now = Timestamp::now();
    let due = tx.e2b_sandboxes_due(now, limit as u32)?;
    due.iter().try_for_each(|sandbox| tx.set_e2b_due_time(&sandbox.row.id, now + RETRY_INTERVAL))?;
    Ok((due, tx.next_e2b_due_time()?))
}

async fn enforce(e2b: Arc<E2b>, E2bSandbox { row, .. }: E2bSandbox) {
    let act = async {
        let _lock = e2b.locks.claim(vec![row.name.clone()]).await;
        let sandbox = current(&e2b, row.name.tenant.clone(), &row.label).await?;
        // A sandbox in quarantine is evidence, and waits for its release.
        if sandbox.record.is_timeout_suspended
            || sandbox.record.ends_at > Timestamp::now()
            || sandbox.row.is_quarantined
        {
            return Ok(());
        }
        match sandbox.record.on_timeout {
            OnTimeout::Pause { keeps_memory } => lifecycle::suspend(&e2b, sandbox, keeps_memory).await,
            OnTimeout::Kill => {
                let find = move |tx: &Tx<'_>| {
                    Ok(tx.sandbox_with_id(&sandbox.row.id)?.filter(|row| !row.is_quarantined))
                };
                let (hosts, log) = (&e2b.leader.hosts, &e2b.leader.collector.log);
                deletion::delete_sandbox(hosts, log, Cause::Lifetime, find).await.map(drop)
            }
        }
    };
    match act.await {
        Ok(()) | Err(Error::NotFound(_)) => {}
        Err(error) => tracing::warn!(%error, sandbox = %row.name.name, "cannot act on a timeout"),
    }
}

//! Stores the statuses that hosts report, in batches. The reports that arrive during one commit form the next batch.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use crate::error::{Error, Result};
use crate::store::{Durability, StatusReport, Tx};
use crate::watch::ChangeSet;
use crate::write_queue::WriteQueue;

/// Bounds how long a batch delays other writes.
const MAX_BATCH: usize = 512;
/// Beyond this, control stops reading from hosts.
const MAX_WAITING: usize = 2 * MAX_BATCH;

/// Completes, with an error that means nothing, once a report and all earlier ones have been handled.
pub(crate) type Receipt = oneshot::Receiver<()>;

pub(crate) struct StatusRecorder(mpsc::Sender<(StatusReport, oneshot::Sender<()>)>);

impl StatusRecorder {
    /// Its task ends when the recorder is dropped.
    pub(crate) fn start(queue: Arc<WriteQueue>) -> Self {
        let (sender, mut waiting) = mpsc::channel(MAX_WAITING);
        tokio::spawn(async move {
            let (mut batch, mut was_failing) = (Vec::new(), false);
            while waiting.recv_many(&mut batch, MAX_BATCH).await > 0 {
                let (reports, _receipts): (Vec<StatusReport>, Vec<_>) = batch.drain(..).unzip();
                let stored = commit_around_failures(&queue, reports).await;
                if let (Err(error), false) = (&stored, was_failing || queue.closed.is_cancelled()) {
                    tracing::warn!(%error, "cannot store the statuses that hosts reported");
                }
                was_failing = stored.is_err();
            }
        });
        Self(sender)
    }

    pub(crate) async fn record(&self, report: StatusReport) -> Receipt {
        let (handled, receipt) = oneshot::channel();
        let _ = self.0.send((report, handled)).await;
        receipt
    }
}

/// One sandbox's failure must not cost the others their statuses.
async fn commit_around_failures(queue: &Arc<WriteQueue>, reports: Vec<StatusReport>) -> Result<()> {
    let outcome = commit(queue, reports.clone()).await;
    if matches!(outcome, Err(Error::Internal(_))) && reports.len() > 1 {
        for report in reports {
            let _ = commit(queue, vec![report]).await;
        }
    }
    outcome
}

async fn commit(queue: &Arc<WriteQueue>, reports: Vec<StatusReport>) -> Result<()> {
    let has_settled = reports.iter().any(|report| report.status.state.is_settled());
    let durability = if has_settled { Durability::Immediate } else { Durability::Deferred };
    queue.commit_as(durability, |tx, changes| store(tx, changes, reports)).await
}

fn store(tx: &Tx<'_>, changes: &mut ChangeSet, reports: Vec<StatusReport>) -> Result<()> {
    for StatusReport { host, id, status, at } in tx.set_statuses(reports)? {
        let Some(mut row) = tx.sandbox_on(&host, &id)? else { continue };
        let was_archived = row.archive_record.is_some();
        tx.set_status(&mut row, status, at)?;
        if was_archived && row.archive_record.is_none() {
            changes.update_sandbox(tx, &row)?;
        } else {
            // A host reports only the sandboxes that it has in memory, so this sandbox must not stay marked as cold.
            changes.load_if_cold(tx, &row)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use porthole_config::Name;
    use porthole_config::event::EventKind;
    use porthole_config::lifecycle::{State, Status};

    use super::*;
    use crate::store::SandboxRow;
    use crate::testing::{name, queue, scoped};

    #[tokio::test]
    async fn batches_keep_every_event_in_order_and_ignore_other_hosts() {
        let (queue, _folder) = queue(true);
        let row = |number| SandboxRow {
            host: Some(name("a")),
            ..SandboxRow::new(scoped(&format!("s{number}")), String::new())
        };
        let rows = Vec::from_iter((0..150).map(row));
        let inserted = rows.clone();
        let insert = move |tx: &Tx<'_>| {
            inserted.iter().try_for_each(|row| tx.insert_sandbox(row))?;
            tx.mark_cold(&inserted[0].id, None)
        };
        queue.transact(insert).await.unwrap();

        let (recorder, mut last) = (StatusRecorder::start(Arc::clone(&queue)), None);
        let steps = [
            ("a", State::Starting),
            ("a", State::Running),
            ("a", State::Running),
            ("a", State::Paused),
            ("b", State::Failed),
        ];
        for (row, (host, state)) in rows.iter().flat_map(|row| steps.map(|step| (row, step))) {
            let status = Status { state, ..Status::default() };
            let report = StatusReport { host: name(host), id: row.id.clone(), status, at: Timestamp::now() };
            last = Some(recorder.record(report).await);
        }
        let _ = last.unwrap().await;

        let evicted = rows[1].id.clone();
        let counts =
            queue.transact(move |tx| tx.mark_cold(&evicted, None).and_then(|()| tx.count_by_state(None)));
        assert_eq!(counts.await.unwrap(), [("paused".into(), 150)].into());
        for row in rows {
            let read = move |tx: &Tx<'_>| {
                Ok((
                    tx.sandbox(&row.name)?,
                    tx.events(&Name::default_tenant(), Some(&row.name.name), None)?.0,
                ))
            };
            let (row, events) = queue.read(read).await.unwrap();
            assert_eq!((row.status.state, row.is_cold), (State::Paused, row.name == scoped("s1")));
            let expected = [State::Running, State::Paused].map(EventKind::of_entering);
            assert_eq!(Vec::from_iter(events[1..].iter().map(|(_, change)| Some(change.event))), expected);
        }
    }
}

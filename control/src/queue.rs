//! The line of those who wait for the store. In PostgreSQL, transactions that stand together share one commit, so
//! that they do not each wait for the disk in turn. None is answered or published before that commit.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::oneshot;

use crate::error::{Error, Result};
use crate::feed::Pending;
use crate::news::News;
use crate::service::Service;
use crate::store::{Durability, Tx};

/// Each may take a savepoint, and PostgreSQL keeps only so many of a transaction's in memory.
const MAX_TOGETHER: usize = 64;

type Work = Box<dyn FnOnce(&Tx<'_>, &mut News) -> Result<()> + Send>;

#[derive(Default)]
pub(crate) struct Queue(Mutex<Line>);

#[derive(Default)]
struct Line {
    turns: VecDeque<Turn>,
    /// Whether a thread is at work on them.
    is_served: bool,
}

pub(crate) enum Turn {
    Alone(Box<dyn FnOnce(&Service) + Send>),
    Together(VecDeque<Transaction>),
}

pub(crate) struct Transaction {
    pub(crate) durability: Durability,
    pub(crate) work: Work,
    pub(crate) reply: oneshot::Sender<Result<Vec<Pending>>>,
}

pub(crate) fn join(service: &Arc<Service>, turn: Turn) {
    let mut line = service.queue.lock();
    match (line.turns.back_mut(), turn) {
        (Some(Turn::Together(group)), Turn::Together(mut more))
            if service.address.is_some() && group.len() + more.len() <= MAX_TOGETHER =>
        {
            group.append(&mut more)
        }
        (_, turn) => line.turns.push_back(turn),
    }
    let was_served = std::mem::replace(&mut line.is_served, true);
    drop(line);
    if !was_served {
        let service = Arc::clone(service);
        tokio::task::spawn_blocking(move || serve(&service));
    }
}

fn serve(service: &Service) {
    while let Some(turn) = service.queue.next() {
        // A panic fails those whose turn it is, and must not stop the line.
        let _ = catch_unwind(AssertUnwindSafe(|| match turn {
            Turn::Alone(work) => work(service),
            Turn::Together(mut group) => {
                while !group.is_empty() {
                    commit_some(service, &mut group);
                }
            }
        }));
    }
}

/// Takes at least one from the front.
fn commit_some(service: &Service, group: &mut VecDeque<Transaction>) {
    let is_urgent = group.iter().any(|transaction| transaction.durability == Durability::Now);
    let mut replies = Vec::new();
    let attempt_all = |tx: &Tx<'_>| {
        let mut outcomes = Vec::new();
        while let Some(Transaction { work, reply, .. }) = group.pop_front() {
            replies.push(reply);
            let mut news = News::default();
            let outcome = tx.attempt(|| work(tx, &mut news))?;
            // Placement goes by the machines as they were last published.
            let ends_group = news.machines.is_some();
            outcomes.push(outcome.map(|()| news));
            if ends_group {
                break;
            }
        }
        Ok(outcomes)
    };
    let committed = service.hold_store(|store| {
        let durability = if is_urgent { Durability::Now } else { Durability::WithTheNext };
        let outcomes = store.transact_as(durability, attempt_all)?;
        Ok(Vec::from_iter(outcomes.into_iter().map(|outcome| outcome.map(|news| service.publish(news)))))
    });
    match committed {
        Ok(outcomes) => {
            replies.into_iter().zip(outcomes).for_each(|(reply, outcome)| _ = reply.send(outcome))
        }
        Err(error) => {
            if replies.is_empty() {
                replies.extend(group.drain(..).map(|transaction| transaction.reply));
            }
            let last = replies.pop();
            replies.into_iter().for_each(|reply| _ = reply.send(Err(for_bystander(&error))));
            let _ = last.map(|reply| reply.send(Err(error)));
        }
    }
}

fn for_bystander(error: &Error) -> Error {
    match error {
        Error::DiskFull => Error::DiskFull,
        Error::Retired => Error::Retired,
        Error::StoreUnavailable(reason) => Error::StoreUnavailable(reason.clone()),
        _ => anyhow::anyhow!("the store failed in a commit that this was part of").into(),
    }
}

impl Queue {
    /// After `None`, the next to come starts a thread.
    fn next(&self) -> Option<Turn> {
        let mut line = self.lock();
        line.is_served = !line.turns.is_empty();
        line.turns.pop_front()
    }

    fn lock(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

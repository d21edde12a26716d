//! A gateway's connection to a standby control, which stores the gateway's log batches so that the leader need not.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use porthole_runtime::channel::{self, Receiver, Sender};
use porthole_wire::watch::LogBatch;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use crate::{Membership, Protocol};

const RECONNECT_INTERVAL: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 16;

type Request = (Arc<LogBatch>, oneshot::Sender<bool>);

#[derive(Clone, Default)]
pub struct LogClient(Arc<parking_lot::Mutex<Option<mpsc::Sender<Request>>>>);

impl LogClient {
    /// Keeps a connection to some standby, if there is one.
    pub async fn keep_connected(self, membership: Arc<Membership>) -> ! {
        loop {
            if let Some((batches, answers)) = connect(&membership).await {
                let (sender, requests) = mpsc::channel(1);
                *self.0.lock() = Some(sender);
                relay(requests, batches, answers).await;
                *self.0.lock() = None;
            }
            sleep(RECONNECT_INTERVAL).await;
        }
    }

    pub fn is_connected(&self) -> bool {
        self.0.lock().is_some()
    }

    /// Returns whether the batch is known to be stored. If not, send it to the leader: the log ignores a repeated batch.
    pub async fn send(&self, batch: Arc<LogBatch>) -> bool {
        let Some(requests) = self.0.lock().clone() else { return false };
        let (answer, is_stored) = oneshot::channel();
        requests.send((batch, answer)).await.is_ok() && is_stored.await == Ok(true)
    }
}

/// Tries the controls in a random order, which spreads gateways over the standbys.
async fn connect(membership: &Membership) -> Option<(Sender<Arc<LogBatch>>, Receiver<bool>)> {
    let (members, random) = (membership.members(), RandomState::new());
    let mut controls = Vec::from_iter(members.iter().filter(|member| member.control.is_some()));
    controls.sort_by_key(|member| random.hash_one(&member.id));
    // A sole control is the leader.
    for control in controls.iter().filter(|_| controls.len() > 1) {
        if let Ok((stream, version)) = membership.connect(control, Protocol::Log).await {
            return channel::over(stream, version, MAX_ANSWER_BYTES).ok();
        }
    }
    None
}

/// Returns when the connection fails.
async fn relay(
    mut requests: mpsc::Receiver<Request>,
    batches: Sender<Arc<LogBatch>>,
    mut answers: Receiver<bool>,
) -> Option<()> {
    loop {
        let (batch, answer) = tokio::select! {
            request = requests.recv() => request?,
            _ = answers.receive() => return None,
        };
        batches.send(batch).await.ok()?;
        let (is_stored, _) = timeout(ANSWER_TIMEOUT, answers.receive()).await.ok()??;
        let _ = answer.send(is_stored);
    }
}

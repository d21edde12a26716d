//! Watches that a client polls. Each has a task that owns its connection to the guest, where its events wait.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use porthole_wire::helper::{FileChange, FileEvent};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::ops::guest::files::Watch;
use crate::random;

const MAX_PER_SANDBOX: usize = 64;
/// A poll that finds more leaves the rest for the next.
const MAX_EVENTS_PER_POLL: usize = 1000;
const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
const POLL_TIMEOUT: Duration = Duration::from_secs(60);

type Poll = oneshot::Sender<Result<Vec<FileEvent>>>;
type ById = HashMap<String, mpsc::Sender<Poll>>;

/// By E2B's id of the sandbox.
#[derive(Clone, Default)]
pub(super) struct Watchers(Arc<Mutex<HashMap<String, ById>>>);

impl Watchers {
    /// Returns the watcher's id.
    pub(super) fn add(&self, sandbox: String, watch: Watch) -> Result<String> {
        let (id, (sender, polls)) = (random::text::<12>(), mpsc::channel(1));
        let mut all = self.0.lock();
        let own = all.entry(sandbox.clone()).or_default();
        if own.len() >= MAX_PER_SANDBOX {
            return Err(Error::Conflict(format!("a sandbox can have {MAX_PER_SANDBOX} watchers: stop some")));
        }
        own.insert(id.clone(), sender);
        let (watchers, own_id, guest_exit) = (self.clone(), id.clone(), watch.guest_exit());
        tokio::spawn(async move {
            tokio::select! {
                () = serve(watch, polls) => {}
                () = guest_exit => {}
            }
            watchers.remove(&sandbox, &own_id);
        });
        Ok(id)
    }

    /// The events from before this call that no earlier call has returned.
    pub(super) async fn poll(&self, sandbox: &str, id: &str) -> Result<Vec<FileEvent>> {
        let watcher = self.0.lock().get(sandbox).and_then(|own| own.get(id).cloned()).ok_or_else(missing)?;
        let (poll, events) = oneshot::channel();
        watcher.send(poll).await.map_err(|_| missing())?;
        events.await.map_err(|_| missing())?
    }

    pub(super) fn remove(&self, sandbox: &str, id: &str) {
        if let Entry::Occupied(mut own) = self.0.lock().entry(sandbox.into()) {
            own.get_mut().remove(id);
            if own.get().is_empty() {
                own.remove();
            }
        }
    }
}

async fn serve(mut watch: Watch, mut polls: mpsc::Receiver<Poll>) {
    let mut unanswered = 0;
    while let Ok(Some(poll)) = timeout(IDLE_TIMEOUT, polls.recv()).await {
        let Ok(events) = timeout(POLL_TIMEOUT, catch_up(&mut watch, &mut unanswered)).await else { return };
        let has_failed = events.is_err();
        if poll.send(events).is_err() || has_failed {
            return;
        }
    }
}

/// `unanswered` counts the requests to catch up that the guest has yet to answer.
async fn catch_up(watch: &mut Watch, unanswered: &mut u64) -> Result<Vec<FileEvent>> {
    watch.request_catch_up().await?;
    *unanswered += 1;
    let mut events = Vec::new();
    while *unanswered > 0 && events.len() < MAX_EVENTS_PER_POLL {
        match watch.next().await {
            Ok(Some(FileEvent { change: FileChange::CaughtUp, .. })) => *unanswered -= 1,
            Ok(Some(event)) => events.push(event),
            // The folder has been deleted. Its last events come first, and the next poll fails.
            Ok(None) if !events.is_empty() => break,
            Ok(None) => return Err(missing()),
            Err(error) => return Err(error),
        }
    }
    Ok(events)
}

fn missing() -> Error {
    Error::NotFound(
        "the watcher has ended, as it does when its folder is deleted, its VM pauses or Porthole reloads"
            .into(),
    )
}

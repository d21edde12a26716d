//! The leader's heartbeat, which shows the roles that the leader still holds the store.

use std::sync::Arc;
use std::time::Duration;

use porthole_cluster::Membership;
use porthole_wire::Role;
use tokio::time::sleep;

use crate::cluster::identities;
use crate::error::Error;
use crate::ops::migration;
use crate::watch::Watcher;
use crate::write_queue::WriteQueue;

const INTERVAL: Duration = Duration::from_secs(2);

/// Also aborts stalled migrations, and renews the leader's own identity. Returns when the store is lost.
pub(crate) async fn run(queue: &Arc<WriteQueue>, membership: Option<&Arc<Membership>>) -> Error {
    let watchers = queue.watchers();
    let beat = async {
        loop {
            let shared = Arc::clone(watchers);
            match queue.commit(move |tx, changes| migration::abort_stalled(&shared, tx, changes)).await {
                Ok(()) => watchers
                    .all_with_draining_controls()
                    .iter()
                    .for_each(|stream| drop(stream.publish(Vec::new()))),
                Err(error @ Error::Unavailable(_)) => return error,
                Err(error) => tracing::warn!(%error, "cannot abort stalled moves"),
            }
            sleep(INTERVAL).await;
        }
    };
    let own = Watcher { machine: watchers.own_machine.clone(), role: Role::Control };
    tokio::select! {
        lost = beat => lost,
        never = identities::keep_renewing(queue, membership, &own) => never,
    }
}

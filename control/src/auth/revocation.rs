//! Ends the open API calls of a key that has been revoked.
//!
//! A control that is draining, or is no longer the leader, may still serve `exec`. Such a control learns of
//! revocations from the leader's watch stream.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use porthole_runtime::predecessors;
use porthole_wire::watch::StandbyChange;
use tokio::sync::watch;

use crate::store::KeyDigest;
use crate::watch::{PendingAck, Watchers, encode};

/// The fingerprints of the valid keys. This is global, because a call can outlast the leadership in which it began.
static VALID_KEYS: LazyLock<watch::Sender<BTreeSet<String>>> = LazyLock::new(watch::Sender::default);

/// Completes when `key` is revoked. Call this before looking the key up, so that no revocation falls in between.
pub(crate) fn revoked(key: &KeyDigest) -> impl Future<Output = ()> + use<> {
    let (fingerprint, mut valid) = (key.fingerprint(), VALID_KEYS.subscribe());
    async move { while valid.changed().await.is_ok() && valid.borrow_and_update().contains(&fingerprint) {} }
}

/// Ends this process's calls whose keys are not in `valid`.
pub(crate) fn keep_only(valid: BTreeSet<String>) {
    VALID_KEYS.send_replace(valid);
}

/// Ends the calls of revoked keys on every control. Call this from the write queue's thread, or `valid` could lack a
/// key that has just been created.
pub(crate) fn announce(watchers: &Watchers, valid: BTreeSet<String>) -> Vec<PendingAck> {
    keep_only(valid.clone());
    let change = [StandbyChange::ValidApiKeys(valid)];
    let mut pending = watchers.broadcast(&change);
    pending.push(watchers.draining_controls.publish(encode(&change)));
    pending
}

/// Tracks which replaced controls still run, because each of them must acknowledge a revocation.
pub(crate) async fn keep_tracking_predecessors(watchers: Arc<Watchers>) {
    let mut running = predecessors::running();
    running.mark_changed();
    while running.changed().await.is_ok() {
        watchers.draining_controls.set_own_predecessors(&running.borrow_and_update());
    }
}

//! Ends the open calls of an API key that has been revoked. A control that has been replaced, or has left office,
//! still serves `exec`, and hears of revocations from the control in office.

use std::collections::BTreeSet;
use std::error::Error;
use std::sync::{Arc, LazyLock};

use porthole_cluster::watch_client::Follower;
use porthole_config::Secret;
use porthole_runtime::channel::Sender;
use porthole_runtime::predecessors;
use porthole_wire::watch::{Report, StandbyChange, Update};
use tokio::sync::watch;

use crate::feed::Pending;
use crate::service::Service;
use crate::store::key_fingerprint;

/// It is the process's, since a call outlasts the term of office in which it began.
static VALID_KEYS: LazyLock<watch::Sender<BTreeSet<String>>> = LazyLock::new(watch::Sender::default);

/// Follows the control in office for a control that a reload has replaced.
pub(crate) struct ReplacedControl;

/// Call it before the key is looked up, so that a revocation is either seen there or heard here.
pub(crate) fn of(key: &Secret) -> impl Future<Output = ()> + use<> {
    let (fingerprint, mut valid) = (key_fingerprint(key), VALID_KEYS.subscribe());
    async move { while valid.changed().await.is_ok() && valid.borrow_and_update().contains(&fingerprint) {} }
}

/// Ends this process's calls that have any other key.
pub(crate) fn keep_only(valid: BTreeSet<String>) {
    VALID_KEYS.send_replace(valid);
}

/// The same for every control. Call it while holding the store, so that no newer key is missing from the list.
pub(crate) fn announce(service: &Service, valid: BTreeSet<String>) -> Vec<Pending> {
    keep_only(valid.clone());
    let change = [StandbyChange::ValidApiKeys(valid)];
    let mut pending = service.feeds.tell_all(&change);
    pending.push(service.feeds.replaced_controls.publish(crate::change::encode(&change)));
    pending
}

pub(crate) async fn keep_tracking_predecessors(service: Arc<Service>) {
    let mut running = predecessors::running();
    running.mark_changed();
    while running.changed().await.is_ok() {
        service.feeds.replaced_controls.set_own_predecessors(&running.borrow_and_update());
    }
}

impl Follower for ReplacedControl {
    type Change = StandbyChange;

    async fn apply(
        &mut self,
        update: Update<StandbyChange>,
        _: &Sender<Report>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        for change in update.changes {
            match change {
                StandbyChange::ValidApiKeys(valid) => keep_only(valid),
                // Its successor keeps these.
                StandbyChange::Keys { .. } | StandbyChange::NextMasterKey(_) => {}
            }
        }
        Ok(())
    }

    fn distrust(&mut self) {
        keep_only(BTreeSet::new());
    }
}

//! The watch client of a control that a reload has replaced. It may still serve `exec`, and so must learn of revoked
//! API keys.

use std::collections::BTreeSet;

use porthole_cluster::watch_client::Follower;
use porthole_plugin_host::BoxError;
use porthole_runtime::channel::Sender;
use porthole_wire::watch::{Report, StandbyChange, Update};

use crate::auth::revocation::keep_only;

pub(crate) struct DrainingControl;

impl Follower for DrainingControl {
    type Change = StandbyChange;

    async fn apply(&mut self, update: Update<StandbyChange>, _: &Sender<Report>) -> Result<(), BoxError> {
        for change in update.changes {
            match change {
                StandbyChange::ValidApiKeys(valid) => keep_only(valid),
                // The successor, which shares this state folder, stores these keys.
                StandbyChange::Keys { .. } | StandbyChange::NextMasterKey(_) => {}
            }
        }
        Ok(())
    }

    fn mark_stale(&mut self) {
        keep_only(BTreeSet::new());
    }
}

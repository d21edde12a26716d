//! The pulls that are in progress.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use porthole_api::model::ImagePull;
use porthole_config::Name;

#[derive(Default)]
pub(crate) struct Pulls(Mutex<Vec<(Name, Weak<Mutex<ImagePull>>)>>);

impl Pulls {
    /// The pull is listed until the result is dropped.
    pub(super) fn begin(&self, tenant: Name, pull: ImagePull) -> Arc<Mutex<ImagePull>> {
        let (pull, mut all) = (Arc::new(Mutex::new(pull)), self.0.lock());
        all.retain(|(_, pull)| pull.strong_count() > 0);
        all.push((tenant, Arc::downgrade(&pull)));
        pull
    }

    pub(crate) fn of(&self, tenant: &Name) -> Vec<ImagePull> {
        let all = self.0.lock();
        all.iter()
            .filter(|(own, _)| own == tenant)
            .filter_map(|(_, pull)| Some(pull.upgrade()?.lock().clone()))
            .collect()
    }
}

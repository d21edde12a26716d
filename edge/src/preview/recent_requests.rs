//! The last requests to one sandbox, for `porthole requests`.

use std::collections::VecDeque;

use parking_lot::Mutex;
use porthole_config::preview::RecentRequest;

#[derive(Default)]
pub(super) struct RecentRequests(Mutex<VecDeque<RecentRequest>>);

impl RecentRequests {
    pub(super) fn push(&self, request: RecentRequest) {
        let mut requests = self.0.lock();
        if requests.len() == RecentRequest::KEPT {
            // A page that polls in vain would soon push everything else out.
            let is_repeat = |old: &RecentRequest| old.error == request.error && old.path == request.path;
            let oldest = request.error.as_ref().and_then(|_| requests.iter().position(is_repeat));
            match oldest {
                Some(position) => requests.remove(position),
                None => requests.pop_front(),
            };
        }
        requests.push_back(request);
    }

    /// Oldest first.
    pub(super) fn list(&self) -> Vec<RecentRequest> {
        self.0.lock().iter().cloned().collect()
    }
}

//! What the edge knows of sandboxes and keys, kept in step with control and with the host.

use std::collections::HashSet;
use std::error::Error;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use porthole_config::SandboxId;
use porthole_wire::Notice;
use porthole_wire::channel::Sender;
use porthole_wire::token::Verifier;
use porthole_wire::watch::{EdgeChange, Follower, Report, Route, Update};

use super::certificates::Certificates;
use super::door::Door;
use crate::failure::{Code, Failure};

/// Read without locks.
#[derive(Default)]
pub(super) struct Directory {
    /// Set last of all in a snapshot: until then, what is missing may only be unknown.
    verifier: ArcSwapOption<Verifier>,
    by_id: papaya::HashMap<SandboxId, Arc<Door>>,
    by_label: papaya::HashMap<String, Arc<Door>>,
}

impl Directory {
    pub(super) fn verifier(&self) -> Result<Arc<Verifier>, Failure> {
        self.verifier.load_full().ok_or(
            Code::ControlUnavailable
                .because("The edge has not heard from control yet. Try again in a moment."),
        )
    }

    pub(super) fn by_id(&self, id: &SandboxId) -> Option<Arc<Door>> {
        self.by_id.pin().get(id).cloned()
    }

    pub(super) fn by_label(&self, label: &str) -> Option<Arc<Door>> {
        self.by_label.pin().get(label).cloned()
    }

    pub(super) fn heed(&self, notice: Notice) {
        match notice {
            Notice::Quiesce { sandbox, quiet } => {
                if let Some(drained) = self.by_id(&sandbox).map(|door| door.shut()) {
                    tokio::spawn(async move {
                        drained.await;
                        drop(quiet);
                    });
                }
            }
            Notice::Lost => self.by_id.pin().values().for_each(|door| drop(door.shut())),
            Notice::Unwired { sandbox } => self.by_id(&sandbox).iter().for_each(|door| door.cut_all()),
            Notice::Wired { .. } => {}
        }
    }

    fn learn(&self, route: Route) {
        match self.by_id(&route.id) {
            Some(door) => door.reroute(route),
            None => {
                let (id, label, door) = (route.id.clone(), route.label.clone(), Arc::new(Door::new(route)));
                self.by_id.pin().insert(id, Arc::clone(&door));
                self.by_label.pin().insert(label, door);
            }
        }
    }

    fn forget(&self, id: &SandboxId) {
        if let Some(door) = self.by_id.pin().remove(id) {
            self.by_label.pin().remove(&door.route().label);
            door.cut_all();
        }
    }
}

/// The one writer of the directory.
pub(super) struct Updater {
    pub(super) directory: Arc<Directory>,
    pub(super) certificates: Arc<Certificates>,
}

impl Follower for Updater {
    type Change = EdgeChange;

    async fn apply(
        &mut self,
        update: Update<EdgeChange>,
        _: &Sender<Report>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let directory = &self.directory;
        let (mut routed, mut verifier) = (HashSet::new(), None);
        for change in update.changes {
            match change {
                EdgeChange::Authority(authority) => self.certificates.set_authority(authority),
                EdgeChange::TokenKeys(keys) => verifier = Some(Arc::new(Verifier::new(&keys)?)),
                EdgeChange::Route(route) => {
                    routed.insert(route.id.clone());
                    directory.learn(route);
                }
                EdgeChange::SandboxDeleted(id) => directory.forget(&id),
            }
        }
        if update.is_snapshot {
            directory
                .by_id
                .pin()
                .keys()
                .filter(|id| !routed.contains(*id))
                .for_each(|id| directory.forget(id));
        }
        if verifier.is_some() {
            directory.verifier.store(verifier);
        }
        Ok(())
    }
}

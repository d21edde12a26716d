//! What the edge knows of sandboxes and keys, kept in step with control and with the host.

use std::collections::HashSet;
use std::error::Error;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use porthole_config::{HostName, Name, Port, SandboxId};
use porthole_wire::channel::Sender;
use porthole_wire::token::Verifier;
use porthole_wire::watch::{Clue, EdgeChange, Follower, Report, Route, Update};
use porthole_wire::{Notice, Recalls};

use super::certificates::{Certificates, Kept};
use super::door::Door;
use crate::failure::{Code, Failure};
use crate::plugins::Kit;

/// Read without locks.
#[derive(Default)]
pub(super) struct Directory {
    /// Set last of all in a snapshot: until then, what is missing may only be unknown.
    verifier: ArcSwapOption<Verifier>,
    by_id: papaya::HashMap<SandboxId, Arc<Door>>,
    by_label: papaya::HashMap<String, Arc<Door>>,
    by_domain: papaya::HashMap<HostName, (Port, String)>,
    /// The default tenant's sandboxes that have SSH keys.
    by_name: papaya::HashMap<Name, SandboxId>,
    pub(super) ssh: ArcSwapOption<russh::server::Config>,
    pub(super) kit: Kit,
    recalls: Recalls,
}

impl Directory {
    pub(super) fn verifier(&self) -> Result<Arc<Verifier>, Failure> {
        self.verifier.load_full().ok_or(
            Code::ControlUnavailable
                .because("The edge has not heard from control yet. Try again in a moment."),
        )
    }

    /// Looks for a sandbox, and again after control has looked on the shelf.
    pub(super) async fn find(
        &self,
        look: impl Fn(&Self) -> Option<Arc<Door>>,
        clue: impl FnOnce() -> Clue,
    ) -> Result<Option<Arc<Door>>, Failure> {
        if let Some(door) = look(self) {
            return Ok(Some(door));
        }
        // Boxed, so that this rare wait does not add to the size of every request.
        Box::pin(self.recalls.ask(clue())).await.map(|()| look(self)).map_err(|_| {
            Code::ControlUnavailable.because("Control cannot look this sandbox up. Try again in a moment.")
        })
    }

    pub(super) fn by_id(&self, id: &SandboxId) -> Option<Arc<Door>> {
        self.by_id.pin().get(id).cloned()
    }

    pub(super) fn by_label(&self, label: &str) -> Option<Arc<Door>> {
        self.by_label.pin().get(label).cloned()
    }

    pub(super) fn by_login(&self, user: &str) -> Option<Arc<Door>> {
        self.by_id(&self.by_name.pin().get(user).cloned().or_else(|| user.parse().ok())?)
    }

    /// The port and label that a customer's name leads to.
    pub(super) fn by_domain(&self, name: &str) -> Option<(Port, String)> {
        self.by_domain.pin().get(name).cloned()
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
        for (port, domain) in domains(&route) {
            self.by_domain.pin().insert(domain.clone(), (port, route.label.clone()));
        }
        if !route.ssh_keys.is_empty() && route.name.tenant == Name::default_tenant() {
            self.by_name.pin().insert(route.name.name.clone(), route.id.clone());
        }
        match self.by_id(&route.id) {
            Some(door) => {
                self.release_domains(&door.route(), |old| !domains(&route).any(|(_, kept)| kept == old));
                door.reroute(route);
            }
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
            let _ = self.by_name.pin().remove_if(&door.route().name.name, |_, named| named == id);
            self.release_domains(&door.route(), |_| true);
            door.forget();
        }
    }

    /// A customer's name has to be known as soon as TLS begins.
    fn shelve(&self, id: &SandboxId) {
        if self.by_id(id).is_some_and(|door| domains(&door.route()).next().is_none()) {
            self.forget(id);
        }
    }

    /// Within a snapshot, another sandbox may already have taken one of them over.
    fn release_domains(&self, route: &Route, is_released: impl Fn(&HostName) -> bool) {
        for (_, domain) in domains(route).filter(|(_, domain)| is_released(domain)) {
            let _ = self.by_domain.pin().remove_if(domain, |_, (_, label)| *label == route.label);
        }
    }
}

fn domains(route: &Route) -> impl Iterator<Item = (Port, &HostName)> {
    route.ports.iter().flat_map(|(port, settings)| settings.domains.iter().map(|domain| (*port, domain)))
}

/// The one writer of the directory.
pub(super) struct Updater {
    pub(super) directory: Arc<Directory>,
    pub(super) certificates: Arc<Certificates>,
    pub(super) kept: Kept,
}

impl Follower for Updater {
    type Change = EdgeChange;

    async fn apply(
        &mut self,
        update: Update<EdgeChange>,
        reports: &Sender<Report>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let directory = &self.directory;
        let (mut routed, mut verifier) = (HashSet::new(), None);
        let is_certificate =
            |change: &_| matches!(change, EdgeChange::Certificate(_) | EdgeChange::CertificateDropped { .. });
        let changes_certificates = update.is_snapshot || update.changes.iter().any(is_certificate);
        if update.is_snapshot {
            self.kept = Kept::default();
            directory.recalls.turn_to(Some(reports));
            directory.kit.keep_only(
                update.changes.iter().filter_map(|change| {
                    if let EdgeChange::Kit(change) = change { Some(change) } else { None }
                }),
            );
        }
        for change in update.changes {
            match change {
                EdgeChange::Authority(authority) => self.kept.authority = Some(authority),
                EdgeChange::Certificate(certificate) => {
                    _ = self.kept.issued.insert(certificate.name.clone(), certificate)
                }
                EdgeChange::CertificateDropped { name } => _ = self.kept.issued.remove(&name),
                EdgeChange::Challenge { token, answer } => self.certificates.set_challenge(token, answer),
                EdgeChange::TokenKeys(keys) => verifier = Some(Arc::new(Verifier::new(&keys)?)),
                EdgeChange::SshHostKey(key) => {
                    directory.ssh.store(Some(Arc::new(super::ssh::config(key.expose())?)))
                }
                EdgeChange::Kit(change) => directory.kit.apply(change),
                EdgeChange::Route(route) => {
                    routed.insert(route.id.clone());
                    directory.learn(route);
                }
                EdgeChange::SandboxDeleted(id) => directory.forget(&id),
                EdgeChange::Shelved(id) => directory.shelve(&id),
                EdgeChange::Recalled { tag, has_failed } => directory.recalls.answer(tag, has_failed),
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
        if changes_certificates {
            self.certificates.adopt(&self.kept);
        }
        if verifier.is_some() {
            directory.verifier.store(verifier);
        }
        Ok(())
    }

    fn control_has_left(&mut self) {
        self.directory.recalls.turn_to(None);
    }
}

//! What the edge knows of sandboxes and keys, kept in step with control and with the hosts.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use porthole_cluster::{HostEvent, SandboxLoader};
use porthole_config::{HostName, Name, Port, SandboxId};
use porthole_runtime::token::Verifier;
use porthole_wire::watch::{Route, SandboxQuery};

use super::door::Door;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::plugins::PluginStore;

/// Read without locks.
#[derive(Default)]
pub(super) struct Directory {
    /// Set last of all in a snapshot: until then, what is missing may only be unknown.
    pub(super) verifier: ArcSwapOption<Verifier>,
    by_id: papaya::HashMap<SandboxId, Arc<Door>>,
    by_label: papaya::HashMap<String, Arc<Door>>,
    by_domain: papaya::HashMap<HostName, (Port, String)>,
    /// The default tenant's sandboxes that have SSH keys.
    by_name: papaya::HashMap<Name, SandboxId>,
    pub(super) ssh: ArcSwapOption<russh::server::Config>,
    pub(super) kit: PluginStore,
    pub(super) loader: SandboxLoader,
}

impl Directory {
    pub(super) fn verifier(&self) -> Result<Arc<Verifier>, Failure> {
        self.verifier.load_full().ok_or(
            Code::ControlUnavailable.because("The edge has not heard from control. Try again in a moment."),
        )
    }

    /// Looks for a sandbox, and again after control has.
    pub(super) async fn find(
        &self,
        look: impl Fn(&Self) -> Option<Arc<Door>>,
        query: impl FnOnce() -> SandboxQuery,
    ) -> Result<Option<Arc<Door>>, Failure> {
        if let Some(door) = look(self) {
            door.note_visit();
            return Ok(Some(door));
        }
        // Boxed, so that this rare wait does not add to the size of every request.
        Box::pin(self.ask(query())).await.map(|()| look(self))
    }

    /// When this succeeds, what is known of the sandbox is no older than the call.
    pub(super) async fn ask(&self, query: SandboxQuery) -> Result<(), Failure> {
        self.loader.ask(query).await.map_err(|_| {
            Code::ControlUnavailable.because("Control cannot look this sandbox up. Try again in a moment.")
        })
    }

    pub(super) fn ids(&self) -> Vec<SandboxId> {
        self.by_id.pin().keys().cloned().collect()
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

    /// A host that a sandbox has left has no say over it any more.
    pub(super) fn heed(&self, host: &Name, notice: HostEvent) {
        let is_there = |door: &Arc<Door>| door.route().host.as_ref() == Some(host);
        match notice {
            HostEvent::Quiesce { sandbox, is_migrating, quiet } => {
                if let Some(drained) =
                    self.by_id(&sandbox).filter(is_there).map(|door| door.shut(is_migrating))
                {
                    tokio::spawn(async move {
                        drained.await;
                        drop(quiet);
                    });
                }
            }
            HostEvent::Lost => self
                .by_id
                .pin()
                .values()
                .filter(|door| is_there(door))
                .for_each(|door| drop(door.shut(false))),
            HostEvent::Unwired { sandbox } => {
                self.by_id(&sandbox).filter(is_there).iter().for_each(|door| door.disconnect_all())
            }
            HostEvent::Wired { .. } => {}
        }
    }

    /// Whether an edge that learns routes on demand needs this one.
    pub(super) fn cares_for(&self, route: &Route) -> bool {
        self.by_id.pin().contains_key(&route.id) || domains(route).next().is_some()
    }

    /// Those that have had no visit since the last time, and have no connection in use.
    pub(super) fn forget_unvisited(&self) {
        self.by_id
            .pin()
            .iter()
            .filter(|(_, door)| !door.has_been_in_use())
            .for_each(|(id, _)| self.shelve(id));
    }

    pub(super) fn learn(&self, route: Route) {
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

    pub(super) fn forget(&self, id: &SandboxId) {
        if let Some(door) = self.by_id.pin().remove(id) {
            self.by_label.pin().remove(&door.route().label);
            let _ = self.by_name.pin().remove_if(&door.route().name.name, |_, named| named == id);
            self.release_domains(&door.route(), |_| true);
            door.forget();
        }
    }

    /// A customer's name has to be known as soon as TLS begins.
    pub(super) fn shelve(&self, id: &SandboxId) {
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

//! The edge's in-memory view of sandboxes and keys, which control's watch stream and the hosts' events keep current.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use foldhash::fast::RandomState;
use porthole_cluster::{HostEvent, SandboxLoader};
use porthole_config::{HostName, Name, Port, SandboxId};
use porthole_runtime::channel::Sender;
use porthole_runtime::token::Verifier;
use porthole_wire::Version;
use porthole_wire::watch::{Report, Route, SandboxQuery};
use quick_cache::sync::Cache;
use smart_default::SmartDefault;

use super::backend::Backend;
use super::idle_tabs::Reconnects;
use super::sign_in_key::SignInKey;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::plugins::PluginRegistry;

const MAX_EVICTED_RECONNECTS: usize = 16_384;

/// Requests read the directory without taking a lock.
#[derive(SmartDefault)]
pub(super) struct Directory {
    /// Verifies Porthole's own tokens. A snapshot sets this field last, so `None` also means that the directory is
    /// incomplete.
    pub(super) verifier: ArcSwapOption<Verifier>,
    pub(super) sign_in_key: ArcSwapOption<SignInKey>,
    by_id: papaya::HashMap<SandboxId, Arc<Backend>, RandomState>,
    by_label: papaya::HashMap<String, Arc<Backend>, RandomState>,
    by_domain: papaya::HashMap<HostName, (Port, String)>,
    /// For SSH logins by name: the default tenant's sandboxes that have SSH keys.
    by_name: papaya::HashMap<Name, SandboxId>,
    /// Kept for evicted sandboxes, since a tab's next poll loads its sandbox again.
    #[default(Cache::new(MAX_EVICTED_RECONNECTS))]
    reconnects: Cache<SandboxId, Arc<Reconnects>>,
    pub(super) ssh: ArcSwapOption<russh::server::Config>,
    pub(super) plugins: PluginRegistry,
    pub(super) loader: SandboxLoader,
    control: ArcSwapOption<Sender<Report>>,
}

impl Directory {
    pub(super) fn verifier(&self) -> Result<Arc<Verifier>, Failure> {
        let detail = "The edge has not heard from control. Try again in a moment.";
        self.verifier.load_full().ok_or(Code::ControlUnavailable.because(detail))
    }

    /// Sets or clears the watch stream.
    pub(super) fn set_control(&self, control: Option<&Sender<Report>>) {
        self.loader.set_control(control);
        self.control.store(control.filter(|control| control.version() >= Version::V2).cloned().map(Arc::new));
    }

    /// Sends a report of version 2 in the background, or drops it if control cannot take it.
    pub(super) fn report(&self, report: Report) {
        if let Some(control) = self.control.load_full() {
            tokio::spawn(async move { control.send(report).await });
        }
    }

    /// Looks a sandbox up in memory. On a miss, has control load the sandbox with `query`, and looks again.
    pub(super) async fn find(
        &self,
        lookup: impl Fn(&Self) -> Option<Arc<Backend>>,
        query: impl FnOnce() -> SandboxQuery,
    ) -> Result<Option<Arc<Backend>>, Failure> {
        if let Some(backend) = lookup(self) {
            backend.mark_visited();
            return Ok(Some(backend));
        }
        // Boxed, so that the usual request does not pay for the size of this rare future.
        Box::pin(self.load(query())).await.map(|()| lookup(self))
    }

    pub(super) async fn find_by_id(&self, id: &SandboxId) -> Result<Option<Arc<Backend>>, Failure> {
        self.find(|all| all.by_id(id), || SandboxQuery::Id(id.clone())).await
    }

    /// Finds a sandbox by its preview's name. A cold sandbox is loaded only if `port` is public or shared.
    pub(super) async fn find_by_label(
        &self,
        label: &str,
        port: Port,
    ) -> Result<Option<Arc<Backend>>, Failure> {
        self.find(|all| all.by_label(label), || SandboxQuery::PublicPort { label: label.into(), port }).await
    }

    /// Has control send a sandbox's route. On success, the directory's entry is at least as recent as this call.
    pub(super) async fn load(&self, query: SandboxQuery) -> Result<(), Failure> {
        self.loader.ask(query).await.map_err(|_| {
            Code::ControlUnavailable.because("Control cannot look this sandbox up. Try again in a moment.")
        })
    }

    pub(super) fn ids(&self) -> Vec<SandboxId> {
        self.by_id.pin().keys().cloned().collect()
    }

    pub(super) fn by_id(&self, id: &SandboxId) -> Option<Arc<Backend>> {
        self.by_id.pin().get(id).cloned()
    }

    pub(super) fn by_label(&self, label: &str) -> Option<Arc<Backend>> {
        self.by_label.pin().get(label).cloned()
    }

    pub(super) fn by_login(&self, user: &str) -> Option<Arc<Backend>> {
        self.by_id(&self.by_name.pin().get(user).cloned().or_else(|| user.parse().ok())?)
    }

    /// The port and the sandbox's label that a custom domain routes to.
    pub(super) fn by_domain(&self, name: &str) -> Option<(Port, String)> {
        self.by_domain.pin().get(name).cloned()
    }

    /// Applies an event from a host. Events about a sandbox that has moved away from that host are ignored.
    pub(super) fn on_host_event(&self, host: &Name, event: HostEvent) {
        let is_on_host = |backend: &Arc<Backend>| backend.route().host.as_ref() == Some(host);
        match event {
            HostEvent::Quiesce { sandbox, is_migrating, quiet } => {
                if let Some(backend) = self.by_id(&sandbox).filter(is_on_host) {
                    let drained = backend.drain(is_migrating);
                    tokio::spawn(async move {
                        drained.await;
                        drop(quiet);
                    });
                }
            }
            HostEvent::Lost => {
                for backend in self.by_id.pin().values().filter(|backend| is_on_host(backend)) {
                    drop(backend.drain(false));
                }
            }
            HostEvent::SlotRemoved { sandbox } => {
                self.by_id(&sandbox).filter(is_on_host).iter().for_each(|backend| backend.disconnect_all())
            }
            HostEvent::SlotReady { .. } => {}
        }
    }

    /// Whether an edge that loads routes on demand must keep `route`: the sandbox is already loaded, or has a custom
    /// domain.
    pub(super) fn is_interested_in(&self, route: &Route) -> bool {
        self.by_id.pin().contains_key(&route.id) || domains(route).next().is_some()
    }

    /// Evicts the sandboxes that have had no visit since the last call, and have no connection in use.
    pub(super) fn evict_unused(&self) {
        let loaded = self.by_id.pin();
        loaded.iter().filter(|(_, backend)| !backend.take_was_used()).for_each(|(id, _)| self.evict(id));
    }

    pub(super) fn insert(&self, route: Route) {
        for (port, domain) in domains(&route) {
            self.by_domain.pin().insert(domain.clone(), (port, route.label.clone()));
        }
        if !route.ssh_keys.is_empty() && route.name.tenant == Name::default_tenant() {
            self.by_name.pin().insert(route.name.name.clone(), route.id.clone());
        }
        match self.by_id(&route.id) {
            Some(backend) => {
                self.release_domains(&backend.route(), |old| !domains(&route).any(|(_, kept)| kept == old));
                backend.update_route(route);
            }
            None => {
                let (id, label, mut backend) = (route.id.clone(), route.label.clone(), Backend::new(route));
                backend.reconnects = self.reconnects.remove(&id).map_or(backend.reconnects, |(_, kept)| kept);
                let backend = Arc::new(backend);
                self.by_id.pin().insert(id, Arc::clone(&backend));
                self.by_label.pin().insert(label, backend);
            }
        }
    }

    pub(super) fn remove(&self, id: &SandboxId) {
        if let Some(backend) = self.by_id.pin().remove(id) {
            self.by_label.pin().remove(&backend.route().label);
            let _ = self.by_name.pin().remove_if(&backend.route().name.name, |_, named| named == id);
            self.release_domains(&backend.route(), |_| true);
            backend.remove();
            if !backend.reconnects.is_empty() {
                self.reconnects.insert(id.clone(), Arc::clone(&backend.reconnects));
            }
        }
    }

    /// Drops a sandbox from memory, unless it has a custom domain: the TLS handshake needs that domain, and cannot
    /// wait for a load.
    pub(super) fn evict(&self, id: &SandboxId) {
        if self.by_id(id).is_some_and(|backend| domains(&backend.route()).next().is_none()) {
            self.remove(id);
        }
    }

    /// Removes a route's custom domains, except those that another sandbox has taken over earlier in the same
    /// snapshot.
    fn release_domains(&self, route: &Route, is_released: impl Fn(&HostName) -> bool) {
        for (_, domain) in domains(route).filter(|(_, domain)| is_released(domain)) {
            let _ = self.by_domain.pin().remove_if(domain, |_, (_, label)| *label == route.label);
        }
    }
}

fn domains(route: &Route) -> impl Iterator<Item = (Port, &HostName)> {
    route.ports.iter().flat_map(|(port, settings)| settings.domains.iter().map(|domain| (*port, domain)))
}

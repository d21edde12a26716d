//! Applies control's watch stream to the directory and the certificates.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use porthole_cluster::watch_client::{Follower, Outstanding};
use porthole_config::{Period, SandboxId};
use porthole_runtime::channel::Sender;
use porthole_runtime::drain;
use porthole_runtime::token::Verifier;
use porthole_wire::watch::{EdgeChange, Report, Update};

use super::certificates::{Certificates, StoredCertificates};
use super::directory::Directory;
use super::sign_in_key::SignInKey;
use crate::proxy::BoxError;

pub(super) struct Updater {
    directory: Arc<Directory>,
    certificates: Arc<Certificates>,
    stored: StoredCertificates,
    /// How long an unused route is kept. Set only in a cluster, where an edge loads routes on demand.
    keep_routes: Option<Period>,
    last_eviction: Instant,
    oidc_issuer: Option<String>,
}

impl Updater {
    pub(super) fn new(
        directory: Arc<Directory>,
        certificates: Arc<Certificates>,
        keep_routes: Option<Period>,
        oidc_issuer: Option<String>,
    ) -> Self {
        let stored = StoredCertificates::default();
        Self { directory, certificates, stored, keep_routes, last_eviction: Instant::now(), oidc_issuer }
    }

    /// Evicts unused routes. This runs only after an update, so routes are evicted only while control is reachable to
    /// load them again.
    fn evict_if_due(&mut self) {
        let period = self.keep_routes.and_then(Period::duration);
        if period.is_some_and(|period| self.last_eviction.elapsed() >= period) {
            self.directory.evict_unused();
            self.last_eviction = Instant::now();
        }
    }
}

impl Follower for Updater {
    type Change = EdgeChange;

    async fn apply(&mut self, update: Update<EdgeChange>, reports: &Sender<Report>) -> Result<(), BoxError> {
        let directory = &self.directory;
        let (mut routed, mut verifier) = (HashSet::new(), None);
        let is_certificate = |change: &_| {
            matches!(
                change,
                EdgeChange::Authority(_) | EdgeChange::Certificate(_) | EdgeChange::CertificateDropped { .. }
            )
        };
        let changes_certificates = update.is_snapshot || update.changes.iter().any(is_certificate);
        if update.is_first() {
            directory.set_control(Some(reports));
        }
        if update.is_snapshot {
            self.stored = StoredCertificates::default();
            directory.plugins.retain_snapshot(update.changes.iter().filter_map(|change| {
                if let EdgeChange::Plugins(change) = change { Some(change) } else { None }
            }));
        }
        for change in update.changes {
            match change {
                EdgeChange::Authority(authority) => {
                    let authority = self.stored.authority.insert(authority.into());
                    let key = self.oidc_issuer.as_ref().map(|issuer| SignInKey::new(authority, issuer));
                    directory.sign_in_key.store(key.map(Arc::new));
                }
                EdgeChange::Certificate(certificate) => {
                    _ = self.stored.issued.insert(certificate.name.clone(), certificate)
                }
                EdgeChange::CertificateDropped { name } => _ = self.stored.issued.remove(&name),
                EdgeChange::Challenge { token, answer } => self.certificates.set_challenge(token, answer),
                EdgeChange::TokenKeys(keys) => verifier = Some(Arc::new(Verifier::new(&keys)?)),
                EdgeChange::SshHostKey(key) => {
                    directory.ssh.store(Some(Arc::new(super::ssh::config(key.expose())?)))
                }
                EdgeChange::Plugins(change) => directory.plugins.apply(change, reports),
                EdgeChange::Route(route)
                    if self.keep_routes.is_some() && !directory.is_interested_in(&route) => {}
                EdgeChange::Route(route) | EdgeChange::RequestedRoute(route) => {
                    routed.insert(route.id.clone());
                    directory.insert(route);
                }
                EdgeChange::SandboxDeleted(id) => directory.remove(&id),
                EdgeChange::Evicted(id) => directory.evict(&id),
                EdgeChange::Loaded { tag, has_failed } => directory.loader.answer(tag, has_failed),
                // Control takes one answer from each machine, which must be that of the process that serves now.
                EdgeChange::ListRequests { .. } if drain::is_draining() => {}
                EdgeChange::ListRequests { tag, id } => {
                    let requests =
                        directory.by_id(&id).map(|backend| backend.requests.list()).unwrap_or_default();
                    directory.report(Report::RecentRequests { tag, requests });
                }
            }
        }
        if update.is_snapshot {
            directory.ids().iter().filter(|id| !routed.contains(*id)).for_each(|id| directory.remove(id));
        }
        if changes_certificates {
            self.certificates.update(&self.stored);
        }
        if verifier.is_some() {
            directory.verifier.store(verifier);
        }
        self.evict_if_due();
        Ok(())
    }

    fn outstanding(&self) -> Outstanding {
        self.directory.plugins.outstanding().clone()
    }

    fn on_disconnect(&mut self) {
        self.directory.set_control(None);
    }

    fn known(&self) -> Vec<SandboxId> {
        self.directory.ids()
    }

    fn mark_stale(&mut self) {
        self.directory.verifier.store(None);
        self.directory.ids().iter().for_each(|id| self.directory.remove(id));
        self.directory.plugins.retain_snapshot(std::iter::empty());
    }
}

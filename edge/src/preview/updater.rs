//! The one writer of the directory: it does as control says.

use std::collections::HashSet;
use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use porthole_cluster::watch_client::{Follower, Outstanding};
use porthole_config::{Period, SandboxId};
use porthole_runtime::channel::Sender;
use porthole_runtime::token::Verifier;
use porthole_wire::watch::{EdgeChange, Report, Update};

use super::certificates::{Certificates, Kept};
use super::directory::Directory;

pub(super) struct Updater {
    directory: Arc<Directory>,
    certificates: Arc<Certificates>,
    kept: Kept,
    /// In a cluster, where an edge knows only the sandboxes that are visited.
    keep_routes: Option<Period>,
    swept: Instant,
}

impl Updater {
    pub(super) fn new(
        directory: Arc<Directory>,
        certificates: Arc<Certificates>,
        keep_routes: Option<Period>,
    ) -> Self {
        Self { directory, certificates, kept: Kept::default(), keep_routes, swept: Instant::now() }
    }

    /// Only while control is there to be asked again.
    fn sweep(&mut self) {
        if self.keep_routes.and_then(Period::duration).is_some_and(|period| self.swept.elapsed() >= period) {
            self.directory.forget_unvisited();
            self.swept = Instant::now();
        }
    }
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
        let is_certificate = |change: &_| {
            matches!(
                change,
                EdgeChange::Authority(_) | EdgeChange::Certificate(_) | EdgeChange::CertificateDropped { .. }
            )
        };
        let changes_certificates = update.is_snapshot || update.changes.iter().any(is_certificate);
        if update.is_snapshot {
            self.kept = Kept::default();
            directory.loader.set_control(Some(reports));
            directory.kit.retain_snapshot(
                update.changes.iter().filter_map(|change| {
                    if let EdgeChange::Kit(change) = change { Some(change) } else { None }
                }),
            );
        }
        for change in update.changes {
            match change {
                EdgeChange::Authority(authority) => self.kept.authority = Some(authority.into()),
                EdgeChange::Certificate(certificate) => {
                    _ = self.kept.issued.insert(certificate.name.clone(), certificate)
                }
                EdgeChange::CertificateDropped { name } => _ = self.kept.issued.remove(&name),
                EdgeChange::Challenge { token, answer } => self.certificates.set_challenge(token, answer),
                EdgeChange::TokenKeys(keys) => verifier = Some(Arc::new(Verifier::new(&keys)?)),
                EdgeChange::SshHostKey(key) => {
                    directory.ssh.store(Some(Arc::new(super::ssh::config(key.expose())?)))
                }
                EdgeChange::Kit(change) => directory.kit.apply(change, reports),
                EdgeChange::Route(route) if self.keep_routes.is_some() && !directory.cares_for(&route) => {}
                EdgeChange::Route(route) | EdgeChange::Found(route) => {
                    routed.insert(route.id.clone());
                    directory.learn(route);
                }
                EdgeChange::SandboxDeleted(id) => directory.forget(&id),
                EdgeChange::Evicted(id) => directory.shelve(&id),
                EdgeChange::Loaded { tag, has_failed } => directory.loader.answer(tag, has_failed),
            }
        }
        if update.is_snapshot {
            directory.ids().iter().filter(|id| !routed.contains(*id)).for_each(|id| directory.forget(id));
        }
        if changes_certificates {
            self.certificates.adopt(&self.kept);
        }
        if verifier.is_some() {
            directory.verifier.store(verifier);
        }
        self.sweep();
        Ok(())
    }

    fn outstanding(&self) -> Outstanding {
        self.directory.kit.outstanding.clone()
    }

    fn control_has_left(&mut self) {
        self.directory.loader.set_control(None);
    }

    fn known(&self) -> Vec<SandboxId> {
        self.directory.ids()
    }

    fn distrust(&mut self) {
        self.directory.verifier.store(None);
        self.directory.ids().iter().for_each(|id| self.directory.forget(id));
        self.directory.kit.retain_snapshot(std::iter::empty());
    }
}

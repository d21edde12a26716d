//! What the gateway knows of sandboxes and policies, kept in step with control.

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use porthole_cluster::watch_client::{Follower, Outstanding};
use porthole_config::policy::{Evaluator, Policy, Sources};
use porthole_config::{Host, HostName, Port, SandboxId, ScopedName};
use porthole_runtime::channel::Sender;
use porthole_wire::migration::GatewayState;
use porthole_wire::watch::{Egress, GatewayChange, Report, Resolution, Subject, Update};
use tokio::sync::watch;

use super::Shared;
use super::book::Collector;
use super::budgets::Budgets;
use super::sandbox::{Rules, Sandbox};
use super::slots::Slots;
use super::synthetic_addresses::SyntheticAddresses;
use crate::CertificateIssuer;
use crate::proxy::failure::{Code, Failure};

/// The folder for the files of sandboxes that are not in memory.
const SHELF: &str = "shelf";

/// Read without locks.
pub(super) struct Directory {
    folder: PathBuf,
    previews: HostName,
    sandboxes: papaya::HashMap<SandboxId, Arc<Sandbox>>,
    pub(super) mint: ArcSwapOption<CertificateIssuer>,
}

impl Directory {
    pub(super) fn new(folder: PathBuf, previews: HostName) -> Self {
        Self { folder, previews, sandboxes: Default::default(), mint: ArcSwapOption::empty() }
    }

    pub(super) fn sandbox(&self, id: &SandboxId) -> Result<Arc<Sandbox>, Failure> {
        let unknown =
            || Code::ControlUnavailable.because("The gateway has not been told this sandbox's policy yet.");
        self.sandboxes.pin().get(id).cloned().ok_or_else(unknown)
    }

    /// Stand-ins stay in a guest's memory, so they go wherever that is copied.
    fn inherit_synthetic_addresses(&self, heir: &SandboxId, from: &SandboxId) {
        let [[theirs, _], [ours, _]] = [from, heir].map(|id| self.files_of(id));
        if let (false, Ok(names)) = (ours.exists(), std::fs::read(theirs))
            && let Err(error) = porthole_runtime::write_atomically(&ours, &names)
        {
            tracing::warn!(%error, "cannot pass stand-in addresses on");
        }
    }

    fn pack(&self, id: &SandboxId) -> GatewayState {
        let [synthetic_addresses, budgets] =
            self.files_of(id).map(|file| std::fs::read_to_string(file).unwrap_or_default());
        GatewayState { synthetic_addresses, budgets }
    }

    /// What is here already is newer, unless it has fewer stand-ins: those are only ever added to.
    fn unpack(&self, id: &SandboxId, brought: &GatewayState) {
        let (own, [synthetic_addresses, budgets]) = (self.pack(id), self.files_of(id));
        let write = |file, text: &str| {
            porthole_runtime::write_atomically(file, text.as_bytes())
                .unwrap_or_else(|error| tracing::warn!(%error, "cannot keep what a sandbox has brought"));
        };
        if own.synthetic_addresses.len() < brought.synthetic_addresses.len() {
            write(&synthetic_addresses, &brought.synthetic_addresses);
        }
        if own.budgets.is_empty() {
            write(&budgets, &brought.budgets);
        }
    }

    /// Its stand-ins, and its budgets.
    fn files_of(&self, id: &SandboxId) -> [PathBuf; 2] {
        ["stand-ins", "budgets"].map(|kind| self.folder.join(format!("{id}.{kind}")))
    }

    /// Each of its files, and that file's place on the shelf.
    fn places_of(&self, id: &SandboxId) -> [(PathBuf, PathBuf); 2] {
        self.files_of(id).map(|file| {
            let shelved = self.folder.join(SHELF).join(file.file_name().unwrap_or_default());
            (file, shelved)
        })
    }
}

/// The one writer of the directory.
pub(super) struct Updater {
    shared: Arc<Shared>,
    slots: Slots,
    policies: HashMap<ScopedName, Arc<Policy>>,
    ceiling: Option<ScopedName>,
    collector: Collector,
    /// Turns true with the first snapshot, and ticks when sandboxes may have been added.
    informed: watch::Sender<bool>,
}

impl Updater {
    pub(super) fn new(shared: Arc<Shared>, slots: Slots, informed: watch::Sender<bool>) -> Self {
        Self { shared, slots, policies: HashMap::new(), ceiling: None, collector: Collector::new(), informed }
    }

    fn drop_all_but(&mut self, snapshot: &[GatewayChange]) {
        let sandboxes = snapshot.iter().filter_map(|change| match change {
            GatewayChange::Egress(Egress { id, .. }) | GatewayChange::Snapshot { id, .. } => Some(id),
            _ => None,
        });
        let (sandboxes, directory): (HashSet<_>, _) = (sandboxes.collect(), &self.shared.directory);
        self.shared.kit.retain_snapshot(
            snapshot.iter().filter_map(|change| {
                if let GatewayChange::Kit(change) = change { Some(change) } else { None }
            }),
        );
        directory.sandboxes.pin().keys().filter(|id| !sandboxes.contains(id)).for_each(|id| self.shelve(id));
        let kept_files = std::fs::read_dir(&directory.folder).into_iter().flatten().flatten();
        let kept_ids =
            kept_files.filter_map(|file| file.path().file_stem()?.to_str()?.parse::<SandboxId>().ok());
        kept_ids.filter(|id| !sandboxes.contains(id)).for_each(|id| self.shelve(&id));
        // Sandboxes keep theirs until the snapshot reaches them.
        self.policies.clear();
        self.shared.kit.outstanding.retain(|subject| !matches!(subject, Subject::Policy(_)));
    }

    fn forget(&self, id: &SandboxId) {
        self.slots.unwire(id);
        self.shelve(id);
        self.shared
            .directory
            .places_of(id)
            .iter()
            .for_each(|(_, shelved)| drop(std::fs::remove_file(shelved)));
    }

    /// Its slot is left alone: it may have been started just now, and is then about to be recalled.
    fn shelve(&self, id: &SandboxId) {
        let directory = &self.shared.directory;
        if let Some(sandbox) = directory.sandboxes.pin().remove(id) {
            sandbox.obey(Rules::new(sandbox.rules().egress.clone(), Evaluator::default()));
        }
        let _ = std::fs::create_dir(directory.folder.join(SHELF));
        directory.places_of(id).iter().for_each(|(file, shelved)| drop(std::fs::rename(file, shelved)));
    }

    fn govern(&self, egress: Egress) {
        let directory = &self.shared.directory;
        let policy = egress.policy.as_ref().and_then(|name| self.policies.get(&egress.name.sibling(name)));
        let ceiling = self.ceiling.as_ref().and_then(|name| self.policies.get(name));
        let evaluator = Evaluator {
            // Under a ceiling that cannot be read, nothing passes.
            policy: policy.filter(|_| ceiling.is_some() == self.ceiling.is_some()).cloned(),
            ceiling: ceiling.cloned(),
            is_quarantined: egress.is_quarantined,
            previews: Some(directory.previews.clone()),
            // Only an `external` guest has a link of its own, and its platform decides what it trusts.
            guest_has_roots: egress.link.is_none(),
        };
        let (id, name, rules) = (egress.id.clone(), egress.name.clone(), Rules::new(egress, evaluator));
        match directory.sandbox(&id) {
            Ok(sandbox) => sandbox.obey(rules),
            Err(_) => {
                directory
                    .places_of(&id)
                    .iter()
                    .for_each(|(file, shelved)| drop(std::fs::rename(shelved, file)));
                rules.egress.gateway_state.iter().for_each(|brought| directory.unpack(&id, brought));
                rules
                    .egress
                    .origin
                    .iter()
                    .for_each(|origin| directory.inherit_synthetic_addresses(&id, origin));
                let [synthetic_addresses, budgets] = directory.files_of(&id);
                let sandbox = Sandbox::new(
                    rules,
                    SyntheticAddresses::load(synthetic_addresses),
                    Budgets::load(budgets),
                    self.collector.open_book(id.clone(), name),
                    self.shared.host.activity(&id),
                );
                directory.sandboxes.pin().insert(id, Arc::new(sandbox));
            }
        }
    }

    fn learn(&mut self, name: ScopedName, sources: Sources) {
        let policy = tokio::task::block_in_place(|| Policy::from_sources(&sources));
        self.shared.kit.outstanding.set(Subject::Policy(name.clone()), policy.is_err());
        let policy = match policy {
            Ok(policy) => policy,
            Err(fault) => {
                tracing::error!(%fault, "a stored policy cannot be read; its sandboxes reach nothing");
                return drop(self.policies.remove(&name));
            }
        };
        self.policies.insert(name, Arc::new(policy));
    }

    fn resolve(&self, tag: u64, host: Host, port: Port, reports: Sender<Report>) {
        let shared = Arc::clone(&self.shared);
        tokio::spawn(async move {
            let peers = match shared.internet.leaves_to_proxy(&host) {
                true => Vec::new(),
                false => shared.internet.peers(&host, port).await.unwrap_or_default(),
            };
            let _ = reports
                .send(Report::Resolved {
                    tag,
                    resolution: Resolution { peers, is_proxied: shared.internet.is_proxied(&host) },
                })
                .await;
        });
    }
}

/// Control follows a changed policy or ceiling with each sandbox that it governs.
impl Follower for Updater {
    type Change = GatewayChange;

    async fn apply(
        &mut self,
        update: Update<GatewayChange>,
        reports: &Sender<Report>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        if update.is_snapshot {
            self.drop_all_but(&update.changes);
            self.shared.rotations.connect(&self.shared.kit, reports, update.membership_update.is_some());
        }
        for change in update.changes {
            let directory = &self.shared.directory;
            match change {
                GatewayChange::Authority(authority) => {
                    directory.mint.store(Some(Arc::new(CertificateIssuer::new(authority.into()))))
                }
                GatewayChange::Policy { name, sources } => self.learn(name, sources),
                GatewayChange::Ceiling(name) => self.ceiling = name,
                GatewayChange::PolicyDeleted(name) => {
                    self.policies.remove(&name);
                    self.shared.kit.outstanding.set(Subject::Policy(name), false);
                }
                GatewayChange::Kit(change) => self.shared.rotations.apply(&self.shared.kit, change, reports),
                GatewayChange::SecretLock { tag, name, refusal } => {
                    self.shared.rotations.note_answer(tag, &name, refusal)
                }
                GatewayChange::RotationReceived(secret) => self.shared.rotations.note_receipt(&secret),
                GatewayChange::Egress(egress) => self.govern(egress),
                GatewayChange::Snapshot { id, of } => directory.inherit_synthetic_addresses(&id, &of),
                GatewayChange::SandboxDeleted(id) => self.forget(&id),
                GatewayChange::Evicted(id) => self.shelve(&id),
                GatewayChange::Collect { stored } => {
                    self.shared.rotations.offer();
                    match self.collector.next_batch(&stored) {
                        Some(batch) => reports.send(Report::LogBatch(batch)).await?,
                        None => self.shared.is_collected.notify_waiters(),
                    }
                }
                GatewayChange::ExportGatewayState(id) => {
                    self.shared.rotations.offer();
                    let gateway_state = directory.pack(&id);
                    if gateway_state != GatewayState::default() {
                        reports.send(Report::GatewayStateExported { id, gateway_state }).await?;
                    }
                }
                GatewayChange::Resolve { tag, host, port } => self.resolve(tag, host, port, reports.clone()),
            }
        }
        self.informed.send_replace(true);
        Ok(())
    }

    fn outstanding(&self) -> Outstanding {
        self.shared.kit.outstanding.clone()
    }

    fn control_has_left(&mut self) {
        self.shared.rotations.disconnect();
    }

    fn distrust(&mut self) {
        self.drop_all_but(&[]);
    }
}

//! Applies control's watch stream to the gateway's sandboxes, policies, plugins and secrets.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use porthole_cluster::watch_client::{Follower, Outstanding};
use porthole_config::policy::{Evaluator, Policy, Sources};
use porthole_config::{Host, HostName, Port, SandboxId, ScopedName};
use porthole_runtime::channel::Sender;
use porthole_wire::Version;
use porthole_wire::migration::GatewayState;
use porthole_wire::watch::{Egress, GatewayChange, OutstandingItem, Report, Resolution, Update};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::log_sender::LogSender;
use super::sandbox::{AddressMap, Budgets, Rules, Sandbox};
use super::shared::SharedState;
use super::slots::Slots;
use super::state_files::StateFiles;
use crate::CertificateIssuer;
use crate::proxy::BoxError;

/// The only writer of the map of sandboxes.
pub(super) struct Updater {
    shared: Arc<SharedState>,
    slots: Slots,
    files: StateFiles,
    preview_domain: HostName,
    policies: HashMap<ScopedName, Arc<Policy>>,
    ceiling: Option<ScopedName>,
    log: LogSender,
    /// Reports approvals and spent tokens on the current watch stream.
    reporter: JoinSet<()>,
    /// Turns true with the first snapshot. Sent again after each update, to wake listeners that wait for
    /// their sandbox.
    synced: watch::Sender<bool>,
}

impl Updater {
    pub(super) fn new(
        shared: Arc<SharedState>,
        slots: Slots,
        files: StateFiles,
        log: LogSender,
        preview_domain: HostName,
        synced: watch::Sender<bool>,
    ) -> Self {
        Self {
            shared,
            slots,
            files,
            preview_domain,
            policies: HashMap::new(),
            ceiling: None,
            log,
            reporter: JoinSet::new(),
            synced,
        }
    }

    /// Drops the sandboxes, plugins and secrets that a new snapshot lacks, and all policies.
    fn retain_snapshot(&mut self, snapshot: &[GatewayChange]) {
        let sandboxes = snapshot.iter().filter_map(|change| match change {
            GatewayChange::Egress(Egress { id, .. }) | GatewayChange::Snapshot { id, .. } => Some(id),
            _ => None,
        });
        let (sandboxes, loaded): (HashSet<_>, _) = (sandboxes.collect(), &self.shared.sandboxes);
        self.shared.plugins.retain_snapshot(snapshot.iter().filter_map(|change| {
            if let GatewayChange::Plugins(change) = change { Some(change) } else { None }
        }));
        loaded.pin().keys().filter(|id| !sandboxes.contains(id)).for_each(|id| self.evict(id));
        self.files.ids().filter(|id| !sandboxes.contains(id)).for_each(|id| self.evict(&id));
        // Each sandbox holds on to its compiled policy until the snapshot updates that sandbox.
        self.policies.clear();
        self.shared.plugins.outstanding().retain(|subject| !matches!(subject, OutstandingItem::Policy(_)));
    }

    fn delete(&self, id: &SandboxId) {
        self.slots.remove(id);
        self.evict(id);
        self.files.delete_cold(id);
    }

    /// Drops a sandbox from memory, and closes its connections. Keeps the sandbox's slot, because the sandbox may have
    /// just started, in which case control is about to send the sandbox to this gateway again.
    fn evict(&self, id: &SandboxId) {
        if let Some(sandbox) = self.shared.sandboxes.pin().remove(id) {
            sandbox.set_rules(Rules::new(sandbox.rules().config.clone(), Evaluator::default()));
        }
        self.files.move_to_cold(id);
    }

    fn update_sandbox(&self, mut config: Egress) {
        let token_budgets = self.shared.tokens.budgets_of(config.budget_owner.as_ref().unwrap_or(&config.id));
        self.shared.tokens.merge(std::mem::take(&mut config.tokens_spent));
        let policy = config.policy.as_ref().and_then(|name| self.policies.get(&config.name.sibling(name)));
        let ceiling = self.ceiling.as_ref().and_then(|name| self.policies.get(name));
        let evaluator = Evaluator {
            // Fail closed: if the ceiling did not compile, the sandbox gets no policy.
            policy: policy.filter(|_| ceiling.is_some() == self.ceiling.is_some()).cloned(),
            ceiling: ceiling.cloned(),
            restriction: config.restriction.clone(),
            is_quarantined: config.is_quarantined,
            previews: Some(self.preview_domain.clone()),
            // Only an `external` sandbox has a link setting, and Porthole installs no root certificate in its
            // guest.
            guest_has_roots: config.link.is_none(),
        };
        let (id, name, rules) = (config.id.clone(), config.name.clone(), Rules::new(config, evaluator));
        if let Ok(sandbox) = self.shared.sandbox(&id) {
            return sandbox.set_rules(rules);
        }
        self.files.move_from_cold(&id);
        rules.config.gateway_state.iter().for_each(|state| self.files.import(&id, state));
        rules.config.origin.iter().for_each(|origin| self.files.inherit_address_map(&id, origin));
        let [addresses, budgets] = self.files.paths(&id);
        let (addresses, budgets) = (AddressMap::load(addresses), Budgets::load(budgets));
        let log = self.log.new_buffer(id.clone(), name);
        let sandbox =
            Sandbox::new(rules, addresses, budgets, token_budgets, log, self.shared.host.activity(&id));
        self.shared.sandboxes.pin().insert(id, Arc::new(sandbox));
    }

    fn update_policy(&mut self, name: ScopedName, sources: Sources) {
        let policy = tokio::task::block_in_place(|| Policy::from_sources(&sources));
        self.shared.plugins.outstanding().set(OutstandingItem::Policy(name.clone()), policy.is_err());
        match policy {
            Ok(policy) => _ = self.policies.insert(name, Arc::new(policy)),
            Err(error) => {
                tracing::error!(%error, "cannot compile a stored policy; all its sandboxes' traffic is denied");
                self.policies.remove(&name);
            }
        }
    }

    fn start_reporter(&mut self, reports: Sender<Report>) {
        let shared = Arc::clone(&self.shared);
        self.reporter = JoinSet::new();
        self.reporter.spawn(async move {
            let _ = tokio::try_join!(
                shared.approvals.keep_reporting(&reports),
                shared.tokens.keep_reporting(&reports)
            );
        });
    }

    /// Resolves a host for `porthole policy explain`, and reports the addresses to control.
    fn resolve(&self, tag: u64, host: Host, port: Port, reports: Sender<Report>) {
        let shared = Arc::clone(&self.shared);
        tokio::spawn(async move {
            let peers = match shared.dialer.is_resolved_by_proxy(&host) {
                true => Vec::new(),
                false => shared.dialer.peers(&host, port).await.unwrap_or_default(),
            };
            let resolution = Resolution { peers, is_proxied: shared.dialer.is_proxied(&host) };
            let _ = reports.send(Report::Resolved { tag, resolution }).await;
        });
    }
}

/// After a changed policy or ceiling, control sends each affected sandbox again, which puts the change in
/// force.
impl Follower for Updater {
    type Change = GatewayChange;

    async fn apply(
        &mut self,
        update: Update<GatewayChange>,
        reports: &Sender<Report>,
    ) -> Result<(), BoxError> {
        if update.is_snapshot {
            self.retain_snapshot(&update.changes);
        }
        if update.is_first() {
            self.shared.rotations.connect(&self.shared.plugins, reports, update.membership_update.is_some());
            if reports.version() >= Version::V2 {
                self.start_reporter(reports.clone());
            }
        }
        let changes_secrets = update.is_snapshot
            || update.changes.iter().any(|change| matches!(change, GatewayChange::Plugins(_)));
        for change in update.changes {
            match change {
                GatewayChange::Authority(authority) => {
                    self.shared.issuer.store(Some(Arc::new(CertificateIssuer::new(authority.into()))))
                }
                GatewayChange::Policy { name, sources } => self.update_policy(name, sources),
                GatewayChange::Ceiling(name) => self.ceiling = name,
                GatewayChange::PolicyDeleted(name) => {
                    self.policies.remove(&name);
                    self.shared.plugins.outstanding().set(OutstandingItem::Policy(name), false);
                }
                GatewayChange::Plugins(change) => {
                    self.shared.rotations.apply(&self.shared.plugins, change, reports)
                }
                GatewayChange::SecretLock { tag, name, refusal } => {
                    self.shared.rotations.on_lock_response(tag, &name, refusal)
                }
                GatewayChange::RotationReceived(secret) => self.shared.rotations.on_stored(&secret),
                GatewayChange::Egress(config) => self.update_sandbox(config),
                GatewayChange::Snapshot { id, of } => self.files.inherit_address_map(&id, &of),
                GatewayChange::SandboxDeleted(id) => self.delete(&id),
                GatewayChange::Evicted(id) => self.evict(&id),
                GatewayChange::CollectLogs { stored } => {
                    self.shared.rotations.send_unstored();
                    // A draining gateway exits after its last batch, so its counts must not wait for the reporter.
                    if !self.reporter.is_empty() {
                        self.shared.tokens.report(reports).await?;
                    }
                    self.log.send(&stored, reports).await?;
                }
                GatewayChange::ExportGatewayState(id) => {
                    self.shared.rotations.send_unstored();
                    let gateway_state = self.files.export(&id);
                    if gateway_state != GatewayState::default() {
                        reports.send(Report::GatewayStateExported { id, gateway_state }).await?;
                    }
                }
                GatewayChange::Resolve { tag, host, port } => self.resolve(tag, host, port, reports.clone()),
                GatewayChange::Approval(order) => {
                    if let Some(report) = self.shared.approvals.apply(order) {
                        reports.send(Report::Approval(report)).await?;
                    }
                }
                GatewayChange::TokensSpent(shares) => self.shared.tokens.merge(shares),
            }
        }
        if changes_secrets {
            self.shared
                .sandboxes
                .pin()
                .values()
                .for_each(|sandbox| sandbox.close_revoked_logins(&self.shared.plugins));
        }
        self.synced.send_replace(true);
        Ok(())
    }

    fn outstanding(&self) -> Outstanding {
        self.shared.plugins.outstanding().clone()
    }

    fn on_disconnect(&mut self) {
        self.reporter = JoinSet::new();
        self.shared.rotations.disconnect();
    }

    fn mark_stale(&mut self) {
        self.retain_snapshot(&[]);
    }
}

//! What the gateway knows of sandboxes, policies and secrets, kept in step with control.

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use porthole_config::policy::Policy;
use porthole_config::{SandboxId, ScopedName, Secret};
use porthole_wire::channel::Sender;
use porthole_wire::watch::{Egress, Follower, GatewayChange, Report, Update};

use super::Shared;
use super::sandbox::{Rules, Sandbox};
use super::slots::Slots;
use super::stand_ins::StandIns;
use crate::Mint;
use crate::failure::{Code, Failure};

/// Read without locks.
pub(super) struct Directory {
    folder: PathBuf,
    sandboxes: papaya::HashMap<SandboxId, Arc<Sandbox>>,
    secrets: papaya::HashMap<ScopedName, Secret>,
    pub(super) mint: ArcSwapOption<Mint>,
}

impl Directory {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            sandboxes: Default::default(),
            secrets: Default::default(),
            mint: ArcSwapOption::empty(),
        }
    }

    pub(super) fn sandbox(&self, id: &SandboxId) -> Result<Arc<Sandbox>, Failure> {
        let unknown =
            || Code::ControlUnavailable.because("The gateway has not been told this sandbox's policy yet.");
        self.sandboxes.pin().get(id).cloned().ok_or_else(unknown)
    }

    pub(super) fn secret(&self, name: &ScopedName) -> Option<Secret> {
        self.secrets.pin().get(name).cloned()
    }

    fn stand_ins_of(&self, id: &SandboxId) -> PathBuf {
        self.folder.join(format!("{id}.stand-ins"))
    }
}

/// The one writer of the directory.
pub(super) struct Updater {
    shared: Arc<Shared>,
    slots: Slots,
    policies: HashMap<ScopedName, Arc<Policy>>,
}

impl Updater {
    pub(super) fn new(shared: Arc<Shared>, slots: Slots) -> Self {
        Self { shared, slots, policies: HashMap::new() }
    }

    fn drop_all_but(&mut self, snapshot: &[GatewayChange]) {
        let (mut sandboxes, mut secrets) = (HashSet::new(), HashSet::new());
        for change in snapshot {
            match change {
                GatewayChange::Egress(egress) => drop(sandboxes.insert(&egress.id)),
                GatewayChange::Secret { name, .. } => drop(secrets.insert(name)),
                _ => {}
            }
        }
        let directory = &self.shared.directory;
        directory.secrets.pin().retain(|name, _| secrets.contains(name));
        directory.sandboxes.pin().keys().filter(|id| !sandboxes.contains(id)).for_each(|id| self.forget(id));
        let kept_files = std::fs::read_dir(&directory.folder).into_iter().flatten().flatten();
        let kept_ids =
            kept_files.filter_map(|file| file.path().file_stem()?.to_str()?.parse::<SandboxId>().ok());
        kept_ids.filter(|id| !sandboxes.contains(id)).for_each(|id| self.forget(&id));
        // Sandboxes keep theirs until the snapshot reaches them.
        self.policies.clear();
    }

    fn forget(&self, id: &SandboxId) {
        let directory = &self.shared.directory;
        if let Some(sandbox) = directory.sandboxes.pin().remove(id) {
            sandbox.obey(Rules { egress: sandbox.rules().egress.clone(), policy: None });
        }
        self.slots.unwire(id);
        let _ = std::fs::remove_file(directory.stand_ins_of(id));
    }

    fn govern(&self, egress: Egress) {
        let directory = &self.shared.directory;
        let policy =
            egress.policy.as_ref().and_then(|name| self.policies.get(&egress.name.sibling(name))).cloned();
        let (id, rules) = (egress.id.clone(), Rules { egress, policy });
        match directory.sandbox(&id) {
            Ok(sandbox) => sandbox.obey(rules),
            Err(_) => {
                let sandbox = Sandbox::new(rules, StandIns::load(directory.stand_ins_of(&id)));
                directory.sandboxes.pin().insert(id, Arc::new(sandbox));
            }
        }
    }

    async fn learn(&mut self, name: ScopedName, policy: Policy) {
        for (_, injection) in policy.injections() {
            if let Err(error) = self.shared.plugins.prepare(&injection.plugin).await {
                tracing::warn!(plugin = %injection.plugin, %error, "cannot load a plugin");
            }
        }
        self.policies.insert(name, Arc::new(policy));
    }
}

/// Control follows a changed policy with each sandbox that it governs.
impl Follower for Updater {
    type Change = GatewayChange;

    async fn apply(
        &mut self,
        update: Update<GatewayChange>,
        _: &Sender<Report>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        if update.is_snapshot {
            self.drop_all_but(&update.changes);
        }
        for change in update.changes {
            let directory = &self.shared.directory;
            match change {
                GatewayChange::Authority(authority) => {
                    directory.mint.store(Some(Arc::new(Mint::new(authority))))
                }
                GatewayChange::Policy { name, document } => match Policy::parse(&document) {
                    Ok(policy) => self.learn(name, policy).await,
                    Err(fault) => {
                        tracing::error!(%fault, "a stored policy cannot be read; its sandboxes reach nothing");
                        self.policies.remove(&name);
                    }
                },
                GatewayChange::PolicyDeleted(name) => drop(self.policies.remove(&name)),
                GatewayChange::Secret { name, value } => drop(directory.secrets.pin().insert(name, value)),
                GatewayChange::SecretDeleted(name) => drop(directory.secrets.pin().remove(&name)),
                GatewayChange::Egress(egress) => self.govern(egress),
                GatewayChange::SandboxDeleted(id) => self.forget(&id),
            }
        }
        Ok(())
    }
}

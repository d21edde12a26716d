//! The watch updates that one transaction produces. They are published after the commit. Where a later
//! snapshot must repeat an update (a loaded sandbox, an ordered cleanup), adding the update also writes the store.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use porthole_config::{Name, SandboxId, ScopedName};
use porthole_wire::Role;
use porthole_wire::host::Refusal;
use porthole_wire::migration::MigrationId;
use porthole_wire::watch::{EdgeChange, GatewayChange, HostChange, Position, Route};

use super::grants::{Grant, SandboxGrants};
use super::messages;
use crate::error::Result;
use crate::store::{MachineRow, PreviewDependency, SandboxRow, Tx, new_position};

#[derive(Default)]
pub(crate) struct ChangeSet {
    /// For every edge.
    pub(crate) edge: Vec<EdgeChange>,
    /// For the edge on one machine, which has asked for it.
    pub(crate) requested_route: Option<(Name, Route)>,
    /// For every gateway, before the changes in `hosts`.
    pub(crate) gateway: Vec<GatewayChange>,
    /// Changed secrets and plugins. Each goes only to the gateways that are granted it.
    pub(super) granted: Vec<(Grant, GatewayChange)>,
    /// Changed policies. Each goes along with its sandboxes, which must be sent again.
    pub(crate) policies: Vec<ScopedName>,
    pub(crate) hosts: BTreeMap<Name, MachineChanges>,
    /// The migrations that were aborted, each with its reason.
    pub(crate) aborted_migrations: Vec<(MigrationId, Refusal)>,
    /// All machines, if any machine has changed.
    pub(crate) machines: Option<Vec<MachineRow>>,
    /// The fingerprints of all valid API keys, if any key has been revoked.
    pub(crate) api_keys: Option<BTreeSet<String>>,
    /// Sandboxes that have left their hosts, as they were before. Their gateways may still send log entries for them.
    pub(crate) departed: Vec<SandboxRow>,
    /// The new position of each stream that gets any of these changes.
    pub(super) position: Option<Position>,
}

impl ChangeSet {
    pub(crate) fn on(&mut self, host: &Name) -> &mut MachineChanges {
        self.hosts.entry(host.clone()).or_default()
    }

    /// Sends a sandbox to its gateway and its hosts, after a change of its settings, policy or migration. This loads
    /// a cold sandbox that has a host.
    pub(crate) fn update_sandbox(&mut self, tx: &Tx<'_>, row: &SandboxRow) -> Result<()> {
        if row.is_cold {
            self.edge.push(EdgeChange::Route(messages::route(tx, row)?));
        }
        let Some(host) = &row.host else { return Ok(()) };
        if row.is_cold {
            tx.mark_loaded(&row.id)?;
        }
        self.on(host).add_sandbox(tx, row)?;
        for host in row.destination().into_iter().chain([host]) {
            self.on(host).host.push(messages::definition(tx, row, host)?);
        }
        Ok(())
    }

    /// Sends a sandbox's route to the edges, after a change of its tokens, ports or host.
    pub(crate) fn update_route(&mut self, tx: &Tx<'_>, row: &SandboxRow) -> Result<()> {
        match row.is_cold {
            true => self.update_sandbox(tx, row),
            false => messages::route(tx, row).map(|route| self.edge.push(EdgeChange::Route(route))),
        }
    }

    /// Loads a sandbox into the roles' memory, if the sandbox is cold and has a host.
    pub(crate) fn load_if_cold(&mut self, tx: &Tx<'_>, row: &SandboxRow) -> Result<()> {
        if row.is_cold && row.host.is_some() { self.update_sandbox(tx, row) } else { Ok(()) }
    }

    pub(crate) fn evict(&mut self, id: &SandboxId, host: &Name) {
        self.edge.push(EdgeChange::Evicted(id.clone()));
        let machine = self.on(host);
        machine.gateway.push(GatewayChange::Evicted(id.clone()));
        machine.host.push(HostChange::Evicted(id.clone()));
        machine.needs.push((id.clone(), Vec::new()));
    }

    /// Orders a host to delete the files of a sandbox or snapshot. Every snapshot of the watch stream repeats the
    /// order until the host has done so.
    pub(crate) fn order_cleanup(
        &mut self,
        tx: &Tx<'_>,
        id: &SandboxId,
        host: &Name,
        archived: Option<MigrationId>,
    ) -> Result<()> {
        tx.add_cleanup(id, host, archived.as_ref())?;
        let machine = self.on(host);
        machine.gateway.push(GatewayChange::SandboxDeleted(id.clone()));
        machine.host.push(messages::cleanup((id.clone(), archived)));
        machine.needs.push((id.clone(), Vec::new()));
        Ok(())
    }

    /// Orders a host to delete the archive's object of a snapshot or an image, and any files that it has under that id.
    pub(crate) fn order_object_deletion(&mut self, tx: &Tx<'_>, id: &SandboxId, host: &Name) -> Result<()> {
        self.order_cleanup(tx, id, host, Some(id.clone()))
    }

    /// Call after a machine has joined, changed or been removed.
    pub(crate) fn update_machines(&mut self, tx: &Tx<'_>) -> Result<()> {
        tx.machines().map(|machines| self.machines = Some(machines))
    }

    /// Call after a secret has been set, pinned or deleted.
    pub(crate) fn update_secret(&mut self, tx: &Tx<'_>, name: &ScopedName) -> Result<()> {
        self.granted.push((Grant::Secret(name.clone()), GatewayChange::Plugins(messages::secret(tx, name)?)));
        self.update_edge_if_needed(tx, PreviewDependency::Secret(name.clone()))
    }

    /// Call after a plugin has been added, replaced or deleted.
    pub(crate) fn update_plugin(&mut self, tx: &Tx<'_>, name: &ScopedName) -> Result<()> {
        let is_needed = !tx.plugin_uses(name)?.is_empty();
        self.granted.push((
            Grant::Plugin(name.clone()),
            GatewayChange::Plugins(messages::plugin(tx, name, is_needed)?),
        ));
        self.update_edge_if_needed(tx, PreviewDependency::Plugin(name.clone()))
    }

    /// Sends the edges the plugins and secrets that a sandbox's previews now need, and withdraws those that no
    /// preview needs.
    pub(crate) fn update_preview_dependencies(
        &mut self,
        tx: &Tx<'_>,
        before: Option<&SandboxRow>,
        after: Option<&SandboxRow>,
    ) -> Result<()> {
        let [before, after] = [before, after].map(|row| {
            let dependencies = row.into_iter().flat_map(SandboxRow::preview_dependencies);
            dependencies.map(|(dependency, _)| dependency).collect::<HashSet<_>>()
        });
        for dependency in before.symmetric_difference(&after) {
            let is_needed = tx.is_preview_dependency(dependency)?;
            self.edge.push(messages::preview_dependency(tx, dependency, is_needed)?);
        }
        Ok(())
    }

    /// Call once the set is complete, in its transaction. A role that misses the set then cannot resume.
    pub(crate) fn advance_positions(&mut self, tx: &Tx<'_>) -> Result<()> {
        let position = *self.position.insert(new_position());
        if !self.edge.is_empty() {
            tx.advance_role(Role::Edge, position)?;
        }
        if !self.gateway.is_empty() || !self.granted.is_empty() {
            tx.advance_role(Role::Gateway, position)?;
        }
        self.hosts.iter().try_for_each(|(machine, MachineChanges { gateway, host, .. })| {
            let roles =
                [(!gateway.is_empty()).then_some(Role::Gateway), (!host.is_empty()).then_some(Role::Host)];
            tx.advance_machine(machine, roles, position)
        })
    }

    fn update_edge_if_needed(&mut self, tx: &Tx<'_>, dependency: PreviewDependency) -> Result<()> {
        if tx.is_preview_dependency(&dependency)? {
            self.edge.push(messages::preview_dependency(tx, &dependency, true)?);
        }
        Ok(())
    }
}

/// The changes for the gateway and the host of one machine.
#[derive(Default)]
pub(crate) struct MachineChanges {
    pub(crate) gateway: Vec<GatewayChange>,
    pub(crate) host: Vec<HostChange>,
    pub(super) needs: Vec<SandboxGrants>,
    /// The messages for what those sandboxes need. The gateway gets them first, unless it already has them.
    pub(super) provisions: HashMap<Grant, Option<GatewayChange>>,
}

impl MachineChanges {
    pub(super) fn add_sandbox(&mut self, tx: &Tx<'_>, row: &SandboxRow) -> Result<()> {
        let grants = messages::grants_of(tx, row)?;
        for grant in &grants {
            if !self.provisions.contains_key(grant) {
                self.provisions.insert(grant.clone(), messages::provide(tx, grant)?);
            }
        }
        self.needs.push((row.id.clone(), grants));
        messages::egress(tx, row).map(|egress| self.gateway.push(egress))
    }
}

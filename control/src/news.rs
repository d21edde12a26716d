//! What one transaction has to tell the roles.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use porthole_config::{Name, SandboxId, ScopedName};
use porthole_wire::host::Refusal;
use porthole_wire::migration::MigrationId;
use porthole_wire::watch::{EdgeChange, GatewayChange, HostChange};

use crate::error::Result;
use crate::rations::Needs;
use crate::store::{MachineRow, Need, SandboxRow, Tx};
use crate::views::{self, for_edge};

#[derive(Default)]
pub(crate) struct News {
    /// For every edge.
    pub(crate) edge: Vec<EdgeChange>,
    /// For every gateway, before what is for it alone.
    pub(crate) gateway: Vec<GatewayChange>,
    /// For the gateways that use them.
    pub(crate) secrets: Vec<(ScopedName, GatewayChange)>,
    pub(crate) hosts: BTreeMap<Name, HostNews>,
    /// For those who wait for a transit that has been called off.
    pub(crate) setbacks: Vec<(MigrationId, Refusal)>,
    /// All of them, if any has changed.
    pub(crate) machines: Option<Vec<MachineRow>>,
    /// The fingerprints of all that are valid, if any has been revoked.
    pub(crate) api_keys: Option<BTreeSet<String>>,
    /// Sandboxes as they were before they left their hosts, whose gateways have the last of their log entries.
    pub(crate) departed: Vec<SandboxRow>,
}

/// For one machine.
#[derive(Default)]
pub(crate) struct HostNews {
    pub(crate) gateway: Vec<GatewayChange>,
    pub(crate) host: Vec<HostChange>,
    pub(crate) needs: Vec<Needs>,
    /// The secrets that `gateway` has already.
    given: HashSet<ScopedName>,
}

impl HostNews {
    /// Tells the gateway of a sandbox, and before that of the secrets that it uses.
    pub(crate) fn admit(&mut self, tx: &Tx<'_>, row: &SandboxRow) -> Result<()> {
        let secrets = views::secrets_of(tx, row)?;
        for (name, _) in secrets.iter().filter(|(name, _)| self.given.insert(name.clone())) {
            self.gateway.push(GatewayChange::Kit(views::secret(tx, name)?));
        }
        self.needs.push((row.id.clone(), secrets));
        views::egress(tx, row).map(|egress| self.gateway.push(egress))
    }
}

impl News {
    pub(crate) fn on(&mut self, host: &Name) -> &mut HostNews {
        self.hosts.entry(host.clone()).or_default()
    }

    /// A sandbox's variables have changed, or what it may reach, or its transit. This takes it off the shelf, if it
    /// has a host.
    pub(crate) fn govern(&mut self, tx: &Tx<'_>, row: &SandboxRow) -> Result<()> {
        if row.is_shelved {
            self.edge.push(EdgeChange::Route(views::route(tx, row)?));
        }
        let Some(host) = &row.host else { return Ok(()) };
        if row.is_shelved {
            tx.unshelve(&row.id)?;
        }
        self.on(host).admit(tx, row)?;
        for host in row.destination().into_iter().chain([host]) {
            self.on(host).host.push(views::definition(tx, row, host)?);
        }
        Ok(())
    }

    /// Who may come in has changed, or where to.
    pub(crate) fn reroute(&mut self, tx: &Tx<'_>, row: &SandboxRow) -> Result<()> {
        match row.is_shelved {
            true => self.govern(tx, row),
            false => views::route(tx, row).map(|route| self.edge.push(EdgeChange::Route(route))),
        }
    }

    /// Takes a sandbox off the shelf, if it is there and has a host.
    pub(crate) fn recall(&mut self, tx: &Tx<'_>, row: &SandboxRow) -> Result<()> {
        if row.is_shelved && row.host.is_some() { self.govern(tx, row) } else { Ok(()) }
    }

    pub(crate) fn shelve(&mut self, id: &SandboxId, host: &Name) {
        self.edge.push(EdgeChange::Evicted(id.clone()));
        let news = self.on(host);
        news.gateway.push(GatewayChange::Evicted(id.clone()));
        news.host.push(HostChange::Evicted(id.clone()));
        news.needs.push((id.clone(), Vec::new()));
    }

    /// Has a host clear a sandbox or a snapshot away. It is told again until it has.
    pub(crate) fn see_off(
        &mut self,
        tx: &Tx<'_>,
        id: &SandboxId,
        host: &Name,
        archived: Option<MigrationId>,
    ) -> Result<()> {
        tx.see_off(id, host, archived.as_ref())?;
        let news = self.on(host);
        news.gateway.push(GatewayChange::SandboxDeleted(id.clone()));
        news.host.push(views::departure((id.clone(), archived)));
        news.needs.push((id.clone(), Vec::new()));
        Ok(())
    }

    /// A machine has joined, changed or been removed.
    pub(crate) fn machines(&mut self, tx: &Tx<'_>) -> Result<()> {
        tx.machines().map(|machines| self.machines = Some(machines))
    }

    /// A secret has been set, pinned or deleted.
    pub(crate) fn secret(&mut self, tx: &Tx<'_>, name: &ScopedName) -> Result<()> {
        self.secrets.push((name.clone(), GatewayChange::Kit(views::secret(tx, name)?)));
        self.tell_edge_if_needed(tx, Need::Secret(name.clone()))
    }

    /// A plugin has been added, replaced or deleted.
    pub(crate) fn plugin(&mut self, tx: &Tx<'_>, name: &ScopedName) -> Result<()> {
        self.gateway.push(GatewayChange::Kit(views::plugin(tx, name, !tx.plugin_uses(name)?.is_empty())?));
        self.tell_edge_if_needed(tx, Need::Plugin(name.clone()))
    }

    /// Gives the edge what previews have come to need, and takes back what none needs any more.
    pub(crate) fn preview_needs(
        &mut self,
        tx: &Tx<'_>,
        before: Option<&SandboxRow>,
        after: Option<&SandboxRow>,
    ) -> Result<()> {
        let [before, after] = [before, after].map(|row| {
            HashSet::<Need>::from_iter(
                row.into_iter().flat_map(SandboxRow::preview_needs).map(|(need, _)| need),
            )
        });
        for need in before.symmetric_difference(&after) {
            self.edge.push(for_edge(tx, need, tx.previews_need(need)?)?);
        }
        Ok(())
    }

    fn tell_edge_if_needed(&mut self, tx: &Tx<'_>, need: Need) -> Result<()> {
        if tx.previews_need(&need)? {
            self.edge.push(for_edge(tx, &need, true)?);
        }
        Ok(())
    }
}

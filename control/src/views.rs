//! What each role is told of what is in the store.

use std::collections::{BTreeMap, HashSet};

use aws_lc_rs::digest::{SHA256, digest};
use porthole_config::{EnvName, SandboxId, ScopedName};
use porthole_wire::kit::KitChange;
use porthole_wire::token::Revocations;
use porthole_wire::watch::{Definition, EdgeChange, Egress, GatewayChange, HostChange, Route};

use crate::error::Result;
use crate::model::PluginInfo;
use crate::random;
use crate::store::{Need, Purpose, SandboxRow, Tx};

/// What one transaction has to tell the roles.
#[derive(Default)]
pub(crate) struct News {
    pub(crate) edge: Vec<EdgeChange>,
    pub(crate) gateway: Vec<GatewayChange>,
    pub(crate) host: Vec<HostChange>,
}

impl News {
    /// A sandbox's variables have changed, or what it may reach. This takes it off the shelf.
    pub(crate) fn govern(&mut self, tx: &Tx<'_>, row: &SandboxRow) -> Result<()> {
        if row.is_shelved {
            tx.unshelve(&row.id)?;
            self.edge.push(route(tx, row)?);
        }
        self.gateway.push(egress(tx, row)?);
        self.host.push(definition(tx, row)?);
        Ok(())
    }

    /// Who may come in has changed.
    pub(crate) fn reroute(&mut self, tx: &Tx<'_>, row: &SandboxRow) -> Result<()> {
        if row.is_shelved { self.govern(tx, row) } else { route(tx, row).map(|route| self.edge.push(route)) }
    }

    /// Takes a sandbox off the shelf, if it is there.
    pub(crate) fn recall(&mut self, tx: &Tx<'_>, row: &SandboxRow) -> Result<()> {
        if row.is_shelved { self.govern(tx, row) } else { Ok(()) }
    }

    pub(crate) fn shelve(&mut self, id: &SandboxId) {
        self.edge.push(EdgeChange::Shelved(id.clone()));
        self.gateway.push(GatewayChange::Shelved(id.clone()));
        self.host.push(HostChange::Shelved(id.clone()));
    }

    /// A secret has been set, pinned or deleted.
    pub(crate) fn secret(&mut self, tx: &Tx<'_>, name: &ScopedName) -> Result<()> {
        self.gateway.push(GatewayChange::Kit(secret(tx, name)?));
        self.tell_edge_if_needed(tx, Need::Secret(name.clone()))
    }

    /// A plugin has been added, replaced or deleted.
    pub(crate) fn plugin(&mut self, tx: &Tx<'_>, name: &ScopedName) -> Result<()> {
        self.gateway.push(GatewayChange::Kit(plugin(tx, name, !tx.plugin_uses(name)?.is_empty())?));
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

    /// Of a sandbox, or of a snapshot.
    pub(crate) fn delete(&mut self, id: &SandboxId) {
        self.edge.push(EdgeChange::SandboxDeleted(id.clone()));
        self.gateway.push(GatewayChange::SandboxDeleted(id.clone()));
        self.host.push(HostChange::SandboxDeleted(id.clone()));
    }
}

pub(crate) fn edge_snapshot(tx: &Tx<'_>) -> Result<Vec<EdgeChange>> {
    let certificates =
        tx.certificates()?.into_iter().map(|(certificate, _)| Ok(EdgeChange::Certificate(certificate)));
    // A certificate is chosen before there is time to ask for the sandbox that has its name.
    let routes = tx
        .sandboxes_in_use()?
        .into_iter()
        .chain(tx.shelved_sandboxes_with_domains()?)
        .map(|row| route(tx, &row));
    let ssh_key = EdgeChange::SshHostKey(tx.authority(Purpose::Ssh)?.key);
    [Ok(EdgeChange::Authority(tx.authority(Purpose::Previews)?)), Ok(ssh_key), token_keys(tx)]
        .into_iter()
        .chain(certificates)
        .chain(tx.all_preview_needs()?.iter().map(|need| for_edge(tx, need, true)))
        .chain(routes)
        .collect()
}

pub(crate) fn gateway_snapshot(tx: &Tx<'_>) -> Result<Vec<GatewayChange>> {
    let mut snapshot = vec![
        GatewayChange::Authority(tx.authority(Purpose::Interception)?),
        GatewayChange::Ceiling(tx.ceiling()?),
    ];
    snapshot.extend(tx.all_secrets()?.into_iter().map(KitChange::Secret).map(GatewayChange::Kit));
    let taken =
        tx.snapshots(None)?.into_iter().map(|row| GatewayChange::Snapshot { id: row.id, of: row.sandbox });
    snapshot.extend(taken);
    let is_readable = |name: &ScopedName| {
        tx.linked(name).inspect_err(|error| tracing::error!(%error, "a stored policy cannot be read; its sandboxes reach nothing")).is_ok()
    };
    snapshot.extend(policies(tx, &Vec::from_iter(tx.policies(None)?.into_iter().filter(is_readable)))?);
    snapshot.into_iter().map(Ok).chain(tx.sandboxes_in_use()?.iter().map(|row| egress(tx, row))).collect()
}

pub(crate) fn host_snapshot(tx: &Tx<'_>) -> Result<Vec<HostChange>> {
    let mut snapshot = vec![HostChange::InterceptionRoot(tx.authority(Purpose::Interception)?.certificate)];
    snapshot.push(HostChange::HookSecret(tx.authority(Purpose::Hooks)?.key));
    snapshot.extend(tx.departing_sandboxes()?.into_iter().map(HostChange::SandboxDeleted));
    snapshot.into_iter().map(Ok).chain(tx.sandboxes_in_use()?.iter().map(|row| definition(tx, row))).collect()
}

/// With the plugins that they use.
pub(crate) fn policies(tx: &Tx<'_>, names: &[ScopedName]) -> Result<Vec<GatewayChange>> {
    let (mut changes, mut plugins) = (Vec::new(), HashSet::new());
    for name in names {
        let policy = tx.linked(name)?;
        plugins.extend(policy.injections().map(|(_, injection)| name.sibling(&injection.setup.plugin)));
        changes.push(Ok(GatewayChange::Policy { name: name.clone(), sources: policy.sources().clone() }));
    }
    plugins.iter().map(|name| plugin(tx, name, true).map(GatewayChange::Kit)).chain(changes).collect()
}

fn for_edge(tx: &Tx<'_>, need: &Need, is_needed: bool) -> Result<EdgeChange> {
    Ok(EdgeChange::Kit(match need {
        Need::Plugin(name) => plugin(tx, name, is_needed)?,
        Need::Secret(name) if is_needed => secret(tx, name)?,
        Need::Secret(name) => KitChange::SecretDeleted(name.clone()),
    }))
}

fn secret(tx: &Tx<'_>, name: &ScopedName) -> Result<KitChange> {
    Ok(tx.secret(name)?.map_or_else(|| KitChange::SecretDeleted(name.clone()), KitChange::Secret))
}

/// One that does not compile any more is left out, so that it fails only its own requests.
fn plugin(tx: &Tx<'_>, name: &ScopedName, is_needed: bool) -> Result<KitChange> {
    let versions =
        tx.plugins(&name.tenant)?.into_iter().filter(|plugin| is_needed && plugin.name == name.name);
    let versions = versions.map(|PluginInfo { digest, .. }| {
        Ok((digest.clone(), tx.compiler.code(&digest, || tx.wasm(&digest))?))
    });
    let versions = versions
        .collect::<Result<_>>()
        .inspect_err(|error| tracing::error!(plugin = %name.name, %error, "cannot compile a plugin"));
    Ok(KitChange::Plugin { name: name.clone(), versions: versions.unwrap_or_default() })
}

pub(crate) fn token_keys(tx: &Tx<'_>) -> Result<EdgeChange> {
    Ok(EdgeChange::TokenKeys(
        tx.signing_keys()?.iter().map(|(signer, _)| signer.public_key().clone()).collect(),
    ))
}

fn route(tx: &Tx<'_>, row: &SandboxRow) -> Result<EdgeChange> {
    let revocations = Revocations {
        generation: row.token_generation.into(),
        last: row.revoked_at.map(i64::unsigned_abs),
        ids: tx.revoked_tokens(&row.id)?,
    };
    Ok(EdgeChange::Route(Route {
        id: row.id.clone(),
        name: row.name.clone(),
        label: row.label.clone(),
        ports: row.ports.clone(),
        revocations,
        ssh_keys: tx.ssh_keys(&row.id)?.into_iter().map(|key| key.fingerprint).collect(),
        is_quarantined: row.is_quarantined,
    }))
}

/// The sandbox's own variables, with its placeholders over them.
fn environment(tx: &Tx<'_>, row: &SandboxRow) -> Result<BTreeMap<EnvName, String>> {
    Ok(row.spec.env.clone().into_iter().chain(placeholders(tx, row)?).collect())
}

fn egress(tx: &Tx<'_>, row: &SandboxRow) -> Result<GatewayChange> {
    Ok(GatewayChange::Egress(Egress {
        id: row.id.clone(),
        name: row.name.clone(),
        policy: row.policy.clone(),
        placeholders: placeholders(tx, row)?,
        bindings: row.bindings.clone(),
        link: row.spec.link.clone(),
        origin: row.origin.clone(),
        is_quarantined: row.is_quarantined,
    }))
}

fn definition(tx: &Tx<'_>, row: &SandboxRow) -> Result<HostChange> {
    Ok(HostChange::Sandbox(Box::new(Definition {
        id: row.id.clone(),
        name: row.name.name.clone(),
        spec: porthole_config::sandbox::Spec { env: environment(tx, row)?, ..row.spec.clone() },
        labels: if row.spec.hook.is_some() { row.labels.clone() } else { BTreeMap::new() },
        sleep: row.sleep,
        created_at: row.created_at,
        origin: row.origin.clone(),
        openings: tx.openings_of(row)?,
        is_quarantined: row.is_quarantined,
    })))
}

/// Derived from the variable's name alone, so a placeholder survives changes of policy and of secret.
fn placeholders(tx: &Tx<'_>, row: &SandboxRow) -> Result<BTreeMap<EnvName, String>> {
    let policy = tx.evaluator_of(row)?.policy;
    let variables =
        policy.iter().flat_map(|policy| policy.injections()).flat_map(|(_, injection)| injection.env.clone());
    let with_placeholder = |variable| {
        let digest = digest(&SHA256, format!("{}/{variable}", row.placeholder_seed).as_bytes());
        (variable, format!("porthole-placeholder-{}", random::spell(&digest.as_ref()[..20])))
    };
    Ok(variables.map(with_placeholder).collect())
}

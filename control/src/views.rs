//! What each role is told of what is in the store.

use std::collections::{BTreeMap, HashSet};

use aws_lc_rs::digest::{SHA256, digest};
use porthole_api::model::PluginInfo;
use porthole_config::{EnvName, Name, SandboxId, ScopedName};
use porthole_wire::migration::{Migration, MigrationId, MigrationSide};
use porthole_wire::plugins::PluginChange;
use porthole_wire::token::Revocations;
use porthole_wire::watch::{Definition, EdgeChange, Egress, GatewayChange, HostChange, Route};

use crate::error::Result;
use crate::news::HostNews;
use crate::random;
use crate::rations::{Rations, SecretUse};
use crate::store::{Journey, Need, Purpose, SandboxRow, Tx};

/// The store is held while they are read. An edge that knows more forgets the rest, and asks again.
const MAX_KNOWN_ROUTES: usize = 100_000;

/// An edge that learns routes on demand says which it knows. Any other gets all that are in use.
pub(crate) fn edge_snapshot(tx: &Tx<'_>, known: Option<&[SandboxId]>) -> Result<Vec<EdgeChange>> {
    let certificates =
        tx.certificates()?.into_iter().map(|(certificate, _)| Ok(EdgeChange::Certificate(certificate)));
    let rows = match known {
        Some(known) => tx.sandboxes_with_ids(&known[..known.len().min(MAX_KNOWN_ROUTES)])?,
        None => tx.sandboxes_in_use()?,
    };
    // A certificate is chosen before there is time to ask for the sandbox that has its name.
    let routes = routes(tx, &[rows, tx.sandboxes_with_domains()?].concat())?
        .into_iter()
        .map(EdgeChange::Route)
        .map(Ok);
    let ssh_key = EdgeChange::SshHostKey(tx.authority(Purpose::Ssh)?.key);
    [Ok(EdgeChange::Authority(tx.authority(Purpose::Previews)?.into())), Ok(ssh_key), token_keys(tx)]
        .into_iter()
        .chain(certificates)
        .chain(tx.all_preview_needs()?.iter().map(|need| for_edge(tx, need, true)))
        .chain(routes)
        .collect()
}

pub(crate) fn gateway_snapshot(tx: &Tx<'_>, host: &Name) -> Result<(Vec<GatewayChange>, Rations)> {
    let mut snapshot = vec![
        GatewayChange::Authority(tx.authority(Purpose::Interception)?.into()),
        GatewayChange::Ceiling(tx.ceiling()?),
    ];
    snapshot.extend(tx.departures_from(host)?.into_iter().map(|(id, _)| GatewayChange::SandboxDeleted(id)));
    let taken = tx.snapshots(None)?.into_iter().filter(|row| row.host == *host);
    snapshot.extend(taken.map(|row| GatewayChange::Snapshot { id: row.id, of: row.sandbox }));
    let is_readable = |name: &ScopedName| {
        tx.linked(name).inspect_err(|error| tracing::error!(%error, "a stored policy cannot be read; its sandboxes reach nothing")).is_ok()
    };
    snapshot.extend(policies(tx, &Vec::from_iter(tx.policies(None)?.into_iter().filter(is_readable)))?);
    let (mut own, mut rations) = (HostNews::default(), Rations::default());
    tx.sandboxes_in_use_on(host)?.iter().try_for_each(|row| own.admit(tx, row))?;
    snapshot.extend(own.gateway);
    rations.revise(own.needs);
    Ok((snapshot, rations))
}

pub(crate) fn host_snapshot(tx: &Tx<'_>, host: &Name) -> Result<Vec<HostChange>> {
    let mut snapshot = vec![HostChange::InterceptionRoot(tx.authority(Purpose::Interception)?.certificate)];
    snapshot.push(HostChange::HookSecret(tx.authority(Purpose::Hooks)?.key));
    snapshot.extend(tx.departures_from(host)?.into_iter().map(departure));
    let arriving = tx.sandboxes_in_migration()?.into_iter().filter(|row| row.destination() == Some(host));
    let rows = tx.sandboxes_in_use_on(host)?.into_iter().chain(arriving);
    snapshot.into_iter().map(Ok).chain(rows.map(|row| definition(tx, &row, host))).collect()
}

pub(crate) fn departure((id, archived): (SandboxId, Option<MigrationId>)) -> HostChange {
    match archived {
        Some(migration_id) => HostChange::ArchivedSandboxDeleted(id, migration_id),
        None => HostChange::SandboxDeleted(id),
    }
}

/// The stored secrets that a sandbox's injections use.
pub(crate) fn secrets_of(tx: &Tx<'_>, row: &SandboxRow) -> Result<Vec<SecretUse>> {
    let policy = tx.evaluator_of(row)?.policy;
    let named = policy.iter().flat_map(|policy| policy.injections()).flat_map(|injection| {
        injection.setup.secrets.iter().map(|(alias, name)| (name, injection.writable.contains(alias)))
    });
    Ok(named
        .map(|(name, is_writable)| (row.name.sibling(row.bindings.get(name).unwrap_or(name)), is_writable))
        .collect())
}

/// With the plugins that they use.
pub(crate) fn policies(tx: &Tx<'_>, names: &[ScopedName]) -> Result<Vec<GatewayChange>> {
    let (mut changes, mut plugins) = (Vec::new(), HashSet::new());
    for name in names {
        let policy = tx.linked(name)?;
        plugins.extend(policy.injections().map(|injection| name.sibling(&injection.setup.plugin)));
        changes.push(Ok(GatewayChange::Policy { name: name.clone(), sources: policy.sources().clone() }));
    }
    plugins.iter().map(|name| plugin(tx, name, true).map(GatewayChange::Kit)).chain(changes).collect()
}

pub(crate) fn for_edge(tx: &Tx<'_>, need: &Need, is_needed: bool) -> Result<EdgeChange> {
    Ok(EdgeChange::Kit(match need {
        Need::Plugin(name) => plugin(tx, name, is_needed)?,
        Need::Secret(name) if is_needed => secret(tx, name)?,
        Need::Secret(name) => PluginChange::SecretDeleted(name.clone()),
    }))
}

pub(crate) fn secret(tx: &Tx<'_>, name: &ScopedName) -> Result<PluginChange> {
    Ok(tx.secret(name)?.map_or_else(|| PluginChange::SecretDeleted(name.clone()), PluginChange::Secret))
}

/// One that does not compile any more is left out, so that it fails only its own requests.
pub(crate) fn plugin(tx: &Tx<'_>, name: &ScopedName, is_needed: bool) -> Result<PluginChange> {
    let versions =
        tx.plugins(&name.tenant)?.into_iter().filter(|plugin| is_needed && plugin.name == name.name);
    let versions = versions.map(|PluginInfo { digest, .. }| {
        Ok((digest.clone(), tx.compiler.code(&digest, || tx.wasm(&digest))?))
    });
    let versions = versions
        .collect::<Result<_>>()
        .inspect_err(|error| tracing::error!(plugin = %name.name, %error, "cannot compile a plugin"));
    Ok(PluginChange::Plugin { name: name.clone(), versions: versions.unwrap_or_default() })
}

pub(crate) fn token_keys(tx: &Tx<'_>) -> Result<EdgeChange> {
    Ok(EdgeChange::TokenKeys(
        tx.signing_keys()?.iter().map(|(signer, _)| signer.public_key().clone()).collect(),
    ))
}

pub(crate) fn route(tx: &Tx<'_>, row: &SandboxRow) -> Result<Route> {
    Ok(routes(tx, std::slice::from_ref(row))?.remove(0))
}

fn routes(tx: &Tx<'_>, rows: &[SandboxRow]) -> Result<Vec<Route>> {
    let ids = Vec::from_iter(rows.iter().map(|row| row.id.clone()));
    let (revoked, ssh_keys) = (tx.revoked_tokens(&ids)?, tx.ssh_fingerprints(&ids)?);
    let route = |row: &SandboxRow| Route {
        id: row.id.clone(),
        name: row.name.clone(),
        label: row.label.clone(),
        ports: row.ports.clone(),
        revocations: Revocations {
            generation: row.token_generation.into(),
            last: row.revoked_at.map(i64::unsigned_abs),
            ids: revoked.get(&row.id).cloned().unwrap_or_default(),
        },
        ssh_keys: ssh_keys.get(&row.id).into_iter().flatten().cloned().collect(),
        host: row.host.clone(),
        is_quarantined: row.is_quarantined,
    };
    Ok(rows.iter().map(route).collect())
}

/// The sandbox's own variables, with its placeholders over them.
fn environment(tx: &Tx<'_>, row: &SandboxRow) -> Result<BTreeMap<EnvName, String>> {
    Ok(row.spec.env.clone().into_iter().chain(placeholders(tx, row)?).collect())
}

pub(crate) fn egress(tx: &Tx<'_>, row: &SandboxRow) -> Result<GatewayChange> {
    Ok(GatewayChange::Egress(Egress {
        id: row.id.clone(),
        name: row.name.clone(),
        policy: row.policy.clone(),
        placeholders: placeholders(tx, row)?,
        bindings: row.bindings.clone(),
        link: row.spec.link.clone(),
        origin: row.origin.clone(),
        gateway_state: row.gateway_state.clone(),
        is_quarantined: row.is_quarantined,
    }))
}

pub(crate) fn definition(tx: &Tx<'_>, row: &SandboxRow, host: &Name) -> Result<HostChange> {
    let is_owner = row.host.as_ref() == Some(host);
    let migration = row.journey.clone().map(|Journey { migration_id, destination }| Migration {
        migration_id,
        side: if is_owner {
            destination.map_or(MigrationSide::ToArchive, MigrationSide::ToHost)
        } else {
            MigrationSide::Arrival
        },
    });
    let archive_record = row.archive_record.clone().filter(|_| is_owner);
    let to_write = migration
        .iter()
        .filter(|migration| migration.side == MigrationSide::ToArchive)
        .map(|migration| &migration.migration_id);
    let to_read = archive_record
        .iter()
        .filter(|archive_record| archive_record.is_encrypted)
        .map(|archive_record| &archive_record.migration_id);
    let with_key =
        |migration_id: &MigrationId| Ok((migration_id.clone(), tx.archive_key(&row.id, migration_id)?));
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
        archive_keys: to_write.chain(to_read).map(with_key).collect::<Result<_>>()?,
        migration,
        archive_record,
    })))
}

/// Derived from the variable's name alone, so a placeholder survives changes of policy and of secret.
fn placeholders(tx: &Tx<'_>, row: &SandboxRow) -> Result<BTreeMap<EnvName, String>> {
    let policy = tx.evaluator_of(row)?.policy;
    let variables =
        policy.iter().flat_map(|policy| policy.injections()).flat_map(|injection| injection.env.clone());
    let with_placeholder = |variable| {
        let digest = digest(&SHA256, format!("{}/{variable}", row.placeholder_seed).as_bytes());
        (variable, format!("porthole-placeholder-{}", random::spell(&digest.as_ref()[..20])))
    };
    Ok(variables.map(with_placeholder).collect())
}

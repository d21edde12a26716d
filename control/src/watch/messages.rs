//! Builds the watch stream's messages from the store's rows.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{SHA256, digest};
use porthole_config::policy::Evaluator;
use porthole_config::{EnvName, Name, SandboxId, ScopedName};
use porthole_runtime::authority::DerivedKey;
use porthole_wire::images::ImageId;
use porthole_wire::migration::{Migration, MigrationId, MigrationSide};
use porthole_wire::plugins::PluginChange;
use porthole_wire::token_keys::Revocations;
use porthole_wire::watch::{Definition, EdgeChange, Egress, GatewayChange, HostChange, Route};
use ssh_key::PrivateKey;
use ssh_key::private::Ed25519Keypair;

use super::grants::Grant;
use crate::error::{Error, Result};
use crate::random;
use crate::store::{ActiveMigration, PreviewDependency, Purpose, SandboxRow, Tx};

pub(crate) fn cleanup((id, archived): (SandboxId, Option<MigrationId>)) -> HostChange {
    match archived {
        Some(migration_id) => HostChange::ArchivedSandboxDeleted(id, migration_id),
        None => HostChange::SandboxDeleted(id),
    }
}

pub(crate) fn interception_root(tx: &Tx<'_>) -> Result<HostChange> {
    let authority = tx.authority(Purpose::Interception)?;
    let ssh = PrivateKey::from(Ed25519Keypair::from_seed(&authority.derive_key(DerivedKey::SshAuthority)));
    let ssh = ssh.public_key().to_openssh().map_err(anyhow::Error::new)?;
    Ok(HostChange::InterceptionRoot(format!(
        "{}\n@cert-authority * {ssh}\n",
        authority.certificate.trim_end()
    )))
}

/// What a sandbox's gateway needs. A policy that cannot be read is left out, and its sandboxes then reach nothing.
pub(crate) fn grants_of(tx: &Tx<'_>, row: &SandboxRow) -> Result<Vec<Grant>> {
    let (Evaluator { policy, ceiling, .. }, mut grants) = (tx.evaluator_of(row)?, Vec::new());
    for injection in policy.iter().flat_map(|policy| policy.injections()) {
        for name in &injection.secrets {
            grants.push(Grant::Secret(row.bound_secret(name)));
            grants.extend(injection.may_replace(name).then(|| Grant::Rotation(row.bound_secret(name))));
        }
        grants.extend(injection.setup.iter().map(|setup| Grant::Plugin(row.name.sibling(&setup.plugin))));
    }
    grants.extend(
        policy.and(row.policy_name()).into_iter().chain(ceiling.and(tx.ceiling()?)).map(Grant::Policy),
    );
    Ok(grants)
}

/// The message that gives a gateway what it has been granted, if that takes a message.
pub(super) fn provide(tx: &Tx<'_>, grant: &Grant) -> Result<Option<GatewayChange>> {
    Ok(match grant {
        Grant::Secret(name) => Some(GatewayChange::Plugins(secret(tx, name)?)),
        Grant::Plugin(name) => Some(GatewayChange::Plugins(plugin(tx, name, true)?)),
        Grant::Policy(name) => Some(GatewayChange::Policy {
            name: name.clone(),
            sources: tx.compiled_policy(name)?.sources().clone(),
        }),
        Grant::Rotation(_) => None,
    })
}

pub(super) fn withdraw(grant: Grant) -> Option<GatewayChange> {
    match grant {
        Grant::Secret(name) => Some(GatewayChange::Plugins(PluginChange::SecretDeleted(name))),
        Grant::Plugin(name) => {
            Some(GatewayChange::Plugins(PluginChange::Plugin { name, versions: Vec::new() }))
        }
        Grant::Policy(name) => Some(GatewayChange::PolicyDeleted(name)),
        Grant::Rotation(_) => None,
    }
}

pub(crate) fn preview_dependency(
    tx: &Tx<'_>,
    dependency: &PreviewDependency,
    is_needed: bool,
) -> Result<EdgeChange> {
    Ok(EdgeChange::Plugins(match dependency {
        PreviewDependency::Plugin(name) => plugin(tx, name, is_needed)?,
        PreviewDependency::Secret(name) if is_needed => secret(tx, name)?,
        PreviewDependency::Secret(name) => PluginChange::SecretDeleted(name.clone()),
    }))
}

pub(crate) fn secret(tx: &Tx<'_>, name: &ScopedName) -> Result<PluginChange> {
    Ok(tx.secret(name)?.map_or_else(|| PluginChange::SecretDeleted(name.clone()), PluginChange::Secret))
}

/// A plugin that no longer compiles is sent with no versions, so that only the requests which need it fail.
pub(crate) fn plugin(tx: &Tx<'_>, name: &ScopedName, is_needed: bool) -> Result<PluginChange> {
    let versions = match is_needed.then(|| tx.compiled_plugin(name)).transpose() {
        Err(error @ Error::Unavailable(_)) => return Err(error),
        compiled => compiled
            .inspect_err(|error| tracing::error!(plugin = %name.name, %error, "cannot compile a plugin")),
    };
    Ok(PluginChange::Plugin { name: name.clone(), versions: versions.ok().flatten().unwrap_or_default() })
}

pub(crate) fn token_keys(tx: &Tx<'_>) -> Result<EdgeChange> {
    let keys = tx.signing_keys()?.iter().map(|(signer, _)| signer.public_key().clone()).collect();
    Ok(EdgeChange::TokenKeys(keys))
}

pub(crate) fn route(tx: &Tx<'_>, row: &SandboxRow) -> Result<Route> {
    Ok(routes(tx, std::slice::from_ref(row))?.remove(0))
}

pub(super) fn routes(tx: &Tx<'_>, rows: &[SandboxRow]) -> Result<Vec<Route>> {
    let ids = Vec::from_iter(rows.iter().map(|row| row.id.clone()));
    let (revoked, ssh_keys) = (tx.revoked_tokens(&ids)?, tx.ssh_fingerprints(&ids)?);
    let route = |row: &SandboxRow| Route {
        id: row.id.clone(),
        name: row.name.clone(),
        label: row.label.clone(),
        ports: row.settings.ports.clone(),
        is_public: row.is_public,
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

pub(crate) fn egress(tx: &Tx<'_>, row: &SandboxRow) -> Result<GatewayChange> {
    let counts_tokens = tx.evaluator_of(row)?.policy.is_some_and(|policy| policy.counts_tokens());
    Ok(GatewayChange::Egress(Egress {
        id: row.id.clone(),
        name: row.name.clone(),
        policy: row.settings.policy.clone(),
        restriction: row.settings.restriction.clone(),
        placeholders: placeholders(tx, row)?,
        bindings: row.settings.bindings.clone(),
        link: row.settings.spec.link.clone(),
        origin: row.origin.clone(),
        gateway_state: row.gateway_state.clone(),
        is_quarantined: row.is_quarantined,
        grants: row.grants.clone(),
        budget_owner: row.shares_budgets_of.clone(),
        tokens_spent: if counts_tokens { tx.token_shares(row.budget_owner())? } else { Vec::new() },
    }))
}

pub(crate) fn definition(tx: &Tx<'_>, row: &SandboxRow, host: &Name) -> Result<HostChange> {
    let is_owner = row.host.as_ref() == Some(host);
    let migration = row.migration.clone().map(|ActiveMigration { migration_id, destination }| {
        let source = destination.map_or(MigrationSide::ToArchive, MigrationSide::ToHost);
        Migration { migration_id, side: if is_owner { source } else { MigrationSide::Destination } }
    });
    let archive_record = row.archive_record.clone().filter(|_| is_owner);
    let to_write = migration.iter().filter(|migration| migration.side == MigrationSide::ToArchive);
    let to_write = to_write.map(|migration| &migration.migration_id);
    let to_read =
        archive_record.iter().filter(|record| record.is_encrypted).map(|record| &record.migration_id);
    // A placeholder overrides a variable of the same name.
    let mut spec = row.settings.spec.clone();
    spec.env.extend(placeholders(tx, row)?);
    let with_key =
        |migration_id: &MigrationId| Ok((migration_id.clone(), tx.archive_key(&row.id, migration_id)?));
    Ok(HostChange::Sandbox(Box::new(Definition {
        id: row.id.clone(),
        name: row.name.name.clone(),
        tenant: Some(row.name.tenant.clone()),
        oci_image: spec
            .image_digest
            .clone()
            .map(|digest| ImageId { tenant: row.name.tenant.clone(), digest }),
        spec,
        labels: if row.settings.spec.hook.is_some() { row.settings.labels.clone() } else { BTreeMap::new() },
        sleep: row.settings.sleep,
        created_at: row.created_at,
        origin: row.origin.clone(),
        openings: tx.openings_of(row)?,
        is_quarantined: row.is_quarantined,
        archive_keys: to_write.chain(to_read).map(with_key).collect::<Result<_>>()?,
        migration,
        archive_record,
    })))
}

/// A placeholder depends only on the sandbox's seed and the variable's name, so it survives changes of policy and
/// secret.
fn placeholders(tx: &Tx<'_>, row: &SandboxRow) -> Result<BTreeMap<EnvName, String>> {
    let policy = tx.evaluator_of(row)?.policy;
    let injections = Vec::from_iter(policy.iter().flat_map(|policy| policy.injections()));
    let mut placeholders = BTreeMap::new();
    // A shape wins over the default, whichever injection comes first.
    for has_shape in [false, true] {
        for injection in injections.iter().filter(|injection| injection.placeholder.is_some() == has_shape) {
            for variable in &injection.env {
                let digest =
                    digest(&SHA256, format!("{}/{variable}", row.settings.placeholder_seed).as_bytes());
                let default = || format!("porthole-placeholder-{}", random::base32(&digest.as_ref()[..20]));
                let shaped = injection.placeholder.as_ref().map(|shape| shape.fill(digest.as_ref()));
                placeholders.insert(variable.clone(), shaped.unwrap_or_else(default));
            }
        }
    }
    Ok(placeholders)
}

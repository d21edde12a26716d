//! What each role is told of what is in the store.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{SHA256, digest};
use porthole_config::{EnvName, SandboxId, ScopedName};
use porthole_wire::token::Revocations;
use porthole_wire::watch::{Definition, EdgeChange, Egress, GatewayChange, HostChange, Route};

use crate::error::{Error, Result};
use crate::random;
use crate::store::{Purpose, SandboxRow, Tx};

/// What one transaction has to tell the roles.
#[derive(Default)]
pub(crate) struct News {
    pub(crate) edge: Vec<EdgeChange>,
    pub(crate) gateway: Vec<GatewayChange>,
    pub(crate) host: Vec<HostChange>,
}

impl News {
    /// A sandbox's variables have changed, or what it may reach.
    pub(crate) fn govern(&mut self, tx: &Tx<'_>, row: &SandboxRow) -> Result<()> {
        self.gateway.push(egress(tx, row)?);
        self.host.push(definition(tx, row)?);
        Ok(())
    }

    pub(crate) fn delete(&mut self, id: &SandboxId) {
        self.edge.push(EdgeChange::SandboxDeleted(id.clone()));
        self.gateway.push(GatewayChange::SandboxDeleted(id.clone()));
        self.host.push(HostChange::SandboxDeleted(id.clone()));
    }
}

pub(crate) fn edge_snapshot(tx: &Tx<'_>) -> Result<Vec<EdgeChange>> {
    let certificates =
        tx.certificates()?.into_iter().map(|(certificate, _)| Ok(EdgeChange::Certificate(certificate)));
    let routes = tx.all_sandboxes()?.into_iter().map(|row| route(tx, &row));
    [Ok(EdgeChange::Authority(tx.authority(Purpose::Previews)?)), token_keys(tx)]
        .into_iter()
        .chain(certificates)
        .chain(routes)
        .collect()
}

pub(crate) fn gateway_snapshot(tx: &Tx<'_>) -> Result<Vec<GatewayChange>> {
    let mut snapshot = vec![
        GatewayChange::Authority(tx.authority(Purpose::Interception)?),
        GatewayChange::Ceiling(tx.ceiling()?),
    ];
    snapshot.extend(tx.all_secrets()?.into_iter().map(|(name, value)| GatewayChange::Secret { name, value }));
    for name in tx.policies(None)? {
        match policy(tx, name) {
            Err(Error::Invalid(fault)) => {
                tracing::error!(fault, "a stored policy cannot be read; its sandboxes reach nothing")
            }
            policy => snapshot.push(policy?),
        }
    }
    snapshot.into_iter().map(Ok).chain(tx.all_sandboxes()?.iter().map(|row| egress(tx, row))).collect()
}

pub(crate) fn host_snapshot(tx: &Tx<'_>) -> Result<Vec<HostChange>> {
    let mut snapshot = vec![HostChange::InterceptionRoot(tx.authority(Purpose::Interception)?.certificate)];
    snapshot.extend(tx.departing_sandboxes()?.into_iter().map(HostChange::SandboxDeleted));
    snapshot.into_iter().map(Ok).chain(tx.all_sandboxes()?.iter().map(|row| definition(tx, row))).collect()
}

pub(crate) fn policy(tx: &Tx<'_>, name: ScopedName) -> Result<GatewayChange> {
    Ok(GatewayChange::Policy { sources: tx.linked(&name)?.sources().clone(), name })
}

pub(crate) fn token_keys(tx: &Tx<'_>) -> Result<EdgeChange> {
    Ok(EdgeChange::TokenKeys(
        tx.signing_keys()?.iter().map(|(signer, _)| signer.public_key().clone()).collect(),
    ))
}

pub(crate) fn route(tx: &Tx<'_>, row: &SandboxRow) -> Result<EdgeChange> {
    let revocations = Revocations {
        generation: row.token_generation.into(),
        last: row.revoked_at.map(i64::unsigned_abs),
        ids: tx.revoked_tokens(&row.id)?,
    };
    Ok(EdgeChange::Route(Route {
        id: row.id.clone(),
        label: row.label.clone(),
        ports: row.ports.clone(),
        revocations,
        is_quarantined: row.is_quarantined,
    }))
}

/// The sandbox's own variables, with its placeholders over them.
pub(crate) fn environment(tx: &Tx<'_>, row: &SandboxRow) -> Result<BTreeMap<EnvName, String>> {
    Ok(row.spec.env.clone().into_iter().chain(placeholders(tx, row)?).collect())
}

fn egress(tx: &Tx<'_>, row: &SandboxRow) -> Result<GatewayChange> {
    Ok(GatewayChange::Egress(Egress {
        id: row.id.clone(),
        name: row.name.clone(),
        policy: row.policy.clone(),
        placeholders: placeholders(tx, row)?,
        is_quarantined: row.is_quarantined,
    }))
}

fn definition(tx: &Tx<'_>, row: &SandboxRow) -> Result<HostChange> {
    Ok(HostChange::Sandbox(Definition {
        id: row.id.clone(),
        name: row.name.name.clone(),
        spec: porthole_config::sandbox::Spec { env: environment(tx, row)?, ..row.spec.clone() },
        openings: tx.openings_of(row)?,
        is_quarantined: row.is_quarantined,
    }))
}

/// Derived from the variable's name alone, so a placeholder survives changes of policy and of secret.
fn placeholders(tx: &Tx<'_>, row: &SandboxRow) -> Result<BTreeMap<EnvName, String>> {
    let policy = tx.evaluator_of(row)?.policy;
    let variables = policy
        .iter()
        .flat_map(|policy| policy.injections())
        .filter_map(|(_, injection)| injection.env.clone());
    let with_placeholder = |variable| {
        let digest = digest(&SHA256, format!("{}/{variable}", row.placeholder_seed).as_bytes());
        (variable, format!("porthole-placeholder-{}", random::spell(&digest.as_ref()[..20])))
    };
    Ok(variables.map(with_placeholder).collect())
}

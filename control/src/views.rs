//! What each role is told of what is in the store.

use std::collections::{BTreeMap, HashMap};

use aws_lc_rs::digest::{SHA256, digest};
use porthole_config::policy::Policy;
use porthole_config::{EnvName, SandboxId, ScopedName};
use porthole_wire::token::Revocations;
use porthole_wire::watch::{Definition, EdgeChange, Egress, GatewayChange, HostChange, Route};

use crate::error::Result;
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
    /// A sandbox's policy or variables have changed.
    pub(crate) fn govern(&mut self, row: &SandboxRow, policy: Option<&Policy>) {
        self.gateway.push(egress(row, policy));
        self.host.push(definition(row, policy));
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
    let mut snapshot = vec![GatewayChange::Authority(tx.authority(Purpose::Interception)?)];
    snapshot.extend(tx.all_secrets()?.into_iter().map(|(name, value)| GatewayChange::Secret { name, value }));
    snapshot.extend(
        tx.all_policies()?.into_iter().map(|(name, document)| GatewayChange::Policy { name, document }),
    );
    snapshot.extend(each_sandbox(tx, egress)?);
    Ok(snapshot)
}

pub(crate) fn host_snapshot(tx: &Tx<'_>) -> Result<Vec<HostChange>> {
    let mut snapshot = vec![HostChange::InterceptionRoot(tx.authority(Purpose::Interception)?.certificate)];
    snapshot.extend(tx.departing_sandboxes()?.into_iter().map(HostChange::SandboxDeleted));
    snapshot.extend(each_sandbox(tx, definition)?);
    Ok(snapshot)
}

fn each_sandbox<C>(tx: &Tx<'_>, view: fn(&SandboxRow, Option<&Policy>) -> C) -> Result<Vec<C>> {
    let parse = |(name, document)| Some((name, Policy::parse(&document).ok()?));
    let policies: HashMap<ScopedName, Policy> = tx.all_policies()?.into_iter().filter_map(parse).collect();
    let policy_of = |row: &SandboxRow| policies.get(&row.name.sibling(row.policy.as_ref()?));
    Ok(tx.all_sandboxes()?.iter().map(|row| view(row, policy_of(row))).collect())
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
    }))
}

pub(crate) fn policy_of(tx: &Tx<'_>, row: &SandboxRow) -> Result<Option<Policy>> {
    row.policy.as_ref().map(|name| Ok(Policy::parse(&tx.policy(&row.name.sibling(name))?)?)).transpose()
}

/// The sandbox's own variables, with its placeholders over them.
pub(crate) fn environment(row: &SandboxRow, policy: Option<&Policy>) -> BTreeMap<EnvName, String> {
    row.spec.env.clone().into_iter().chain(placeholders(row, policy)).collect()
}

fn egress(row: &SandboxRow, policy: Option<&Policy>) -> GatewayChange {
    let placeholders = placeholders(row, policy).collect();
    GatewayChange::Egress(Egress {
        id: row.id.clone(),
        name: row.name.clone(),
        policy: row.policy.clone(),
        placeholders,
    })
}

fn definition(row: &SandboxRow, policy: Option<&Policy>) -> HostChange {
    HostChange::Sandbox(Definition {
        id: row.id.clone(),
        name: row.name.name.clone(),
        spec: porthole_config::sandbox::Spec { env: environment(row, policy), ..row.spec.clone() },
        other_ports: policy.map(Policy::other_ports).unwrap_or_default(),
    })
}

/// Derived from the variable's name alone, so a placeholder survives changes of policy and of secret.
fn placeholders(row: &SandboxRow, policy: Option<&Policy>) -> impl Iterator<Item = (EnvName, String)> {
    policy.into_iter().flat_map(Policy::injections).filter_map(|(_, injection)| injection.env.clone()).map(
        |variable| {
            let digest = digest(&SHA256, format!("{}/{variable}", row.placeholder_seed).as_bytes());
            (variable, format!("porthole-placeholder-{}", random::spell(&digest.as_ref()[..20])))
        },
    )
}

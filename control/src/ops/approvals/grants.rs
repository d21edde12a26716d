//! Adds, lists and revokes grants. A grant is stored with its sandbox, so it outlasts reloads and migrations.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use porthole_api::model::{self, Applied, Decided};
use porthole_config::Name;
use porthole_config::approval::{Grant, Scope};

use crate::error::{Error, Result};
use crate::held_requests::{Held, not_waiting};
use crate::store::{SandboxRow, Tx};
use crate::watch::ChangeSet;
use crate::write_queue::WriteQueue;

const MAX_PER_SANDBOX: usize = 256;

pub(super) async fn add(
    queue: &Arc<WriteQueue>,
    held: &Held,
    scope: Scope,
    seconds: u64,
) -> Result<Applied<()>> {
    let grant = Grant {
        id: held.request.id.clone(),
        expires_at: Timestamp::now() + Duration::from_secs(seconds),
        scope,
    };
    let sandbox = held.request.sandbox.clone();
    let added = queue.apply(move |tx, changes| {
        let mut row = tx.sandbox_with_id(&sandbox)?.ok_or_else(not_waiting)?;
        row.grants.retain(|other| other.id != grant.id && is_current(other));
        if row.grants.len() >= MAX_PER_SANDBOX {
            return Err(Error::Conflict(format!(
                "a sandbox can have {MAX_PER_SANDBOX} grants; revoke some, or add a rule"
            )));
        }
        row.grants.push(grant);
        store(tx, changes, &row)
    });
    added.await
}

/// The grants of `tenant`, or of all tenants, that have not expired.
pub(crate) async fn list(queue: &Arc<WriteQueue>, tenant: Option<Name>) -> Result<Vec<model::Grant>> {
    let rows = queue.read(move |tx| tx.sandboxes_with_grants(tenant.as_ref())).await?;
    let grants = rows.iter().flat_map(|row| {
        row.grants.iter().filter(|grant| is_current(grant)).map(|Grant { id, expires_at, scope }| {
            model::Grant {
                id: id.to_string(),
                tenant: row.name.tenant.clone(),
                sandbox: row.name.name.clone(),
                expires_at: *expires_at,
                summary: scope.describe(),
            }
        })
    });
    Ok(grants.collect())
}

/// Also closes the connections that are open under the grant.
pub(crate) async fn revoke(
    queue: &Arc<WriteQueue>,
    tenant: Option<Name>,
    id: String,
) -> Result<Applied<Decided>> {
    let revoked = queue.apply(move |tx, changes| {
        for mut row in tx.sandboxes_with_grants(tenant.as_ref())? {
            if let Some(position) =
                row.grants.iter().position(|grant| grant.id.as_str() == id && is_current(grant))
            {
                let summary = format!("revoked: {}", row.grants.remove(position).scope.describe());
                store(tx, changes, &row)?;
                return Ok(Decided { id, tenant: row.name.tenant, sandbox: row.name.name, summary });
            }
        }
        Err(Error::NotFound("there is no such grant, or it has expired".into()))
    });
    revoked.await
}

fn store(tx: &Tx<'_>, changes: &mut ChangeSet, row: &SandboxRow) -> Result<()> {
    tx.set_grants(row)?;
    changes.update_sandbox(tx, row)
}

fn is_current(grant: &Grant) -> bool {
    grant.expires_at > Timestamp::now()
}

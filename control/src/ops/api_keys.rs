//! Manages API keys, and reads the audit log.

use std::sync::Arc;

use porthole_api::model::{Applied, AuditEntry, AuditQuery, IssuedKey, Key, NewKey, RoleInstance};
use porthole_config::Name;

use crate::auth::revocation;
use crate::auth::rights::Right;
use crate::credentials::{first_api_key, provisioning};
use crate::error::{Error, Result};
use crate::leader::Leader;
use crate::store::{ApiKeyRow, AuditRow, FIRST_KEY, new_api_key};
use crate::watch::unconfirmed;
use crate::write_queue::WriteQueue;

const DEFAULT_AUDIT_PAGE: u32 = 100;
const MAX_AUDIT_PAGE: u32 = 1000;

impl From<ApiKeyRow> for Key {
    fn from(ApiKeyRow { id, name, role, tenant, created_at, expires_at }: ApiKeyRow) -> Self {
        Self { id, name, role, tenant, created_at, expires_at }
    }
}

pub(crate) async fn list(queue: &Arc<WriteQueue>, tenant: Option<Name>) -> Result<Vec<Key>> {
    Ok(queue.read(move |tx| tx.api_keys(tenant.as_ref())).await?.into_iter().map(Key::from).collect())
}

pub(crate) async fn create(
    queue: &Arc<WriteQueue>,
    key: ApiKeyRow,
    tenant: Option<Name>,
    new: NewKey,
) -> Result<IssuedKey> {
    let (row, secret) = (ApiKeyRow::new(new.name, new.role, new.tenant.or(tenant)), new_api_key());
    if row.tenant != key.tenant {
        Right::Operate.require(&key, "a key for another tenant")?;
    }
    let issued = IssuedKey { about: row.clone().into(), key: secret };
    let added = queue.transact(move |tx| {
        tx.require_unrevoked(&key)?;
        tx.add_api_key(&row, &issued.key).map(|()| issued)
    });
    added.await
}

/// `id` is a key's id or name.
pub(crate) async fn revoke(leader: &Leader, tenant: Option<Name>, id: String) -> Result<Applied<Key>> {
    let is_cluster = leader.queue.watchers().is_cluster;
    let revoked = leader.queue.apply(move |tx, changes| {
        let mut keys = tx.api_keys(tenant.as_ref())?;
        keys.retain(|key| key.id == id || key.name.as_str() == id);
        match &keys[..] {
            [] => Err(Error::NotFound("there is no key with that id or name".into())),
            [key] if key.id == FIRST_KEY && is_cluster => Ok(Key::from(key.clone())),
            [key] if key.id == FIRST_KEY => Err(Error::Conflict(
                "this key is the file control/api-key in the state folder: delete that, and reload".into(),
            )),
            [key] => {
                tx.revoke_api_key(&key.id)?;
                changes.api_keys = Some(tx.api_key_fingerprints()?);
                Ok(Key::from(key.clone()))
            }
            _ => Err(Error::Conflict("keys of several tenants have that name: give its id".into())),
        }
    });
    let mut revoked = revoked.await?;
    if revoked.result.id == FIRST_KEY {
        revoked.unconfirmed = replace_first_key(leader).await?;
    }
    Ok(revoked)
}

/// Replaces the first API key in a cluster, where every control has the key's file. Returns the controls that do not
/// confirm the new key.
async fn replace_first_key(Leader { queue, installation, .. }: &Leader) -> Result<Vec<RoleInstance>> {
    let (installation, watchers) = (Arc::clone(installation), Arc::clone(queue.watchers()));
    let replaced = queue.with_store(move |store| {
        let valid = store.transact(|tx| {
            first_api_key::renew(tx, &installation.state).and_then(|()| tx.api_key_fingerprints())
        })?;
        let mut pending = revocation::announce(&watchers, valid);
        pending.extend(provisioning::update_standbys(&installation, &watchers, store)?);
        Ok(pending)
    });
    Ok(unconfirmed(replaced.await?).await)
}

pub(crate) async fn audit(
    queue: &Arc<WriteQueue>,
    tenant: Option<Name>,
    AuditQuery { before, limit }: AuditQuery,
) -> Result<Vec<AuditEntry>> {
    let limit = limit.unwrap_or(DEFAULT_AUDIT_PAGE);
    if !(1..=MAX_AUDIT_PAGE).contains(&limit) {
        return Err(Error::Invalid(format!("`limit` takes 1 to {MAX_AUDIT_PAGE}, not {limit}")));
    }
    let rows = queue.read(move |tx| tx.audit(tenant.as_ref(), before, limit)).await?;
    let to_api = |AuditRow { id, time, tenant, key, key_id, method, path, subjects, status, detail }| {
        AuditEntry { detail, id, time, tenant, key, key_id, method, path, subjects, status }
    };
    Ok(rows.into_iter().map(to_api).collect())
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use porthole_config::key_role::KeyRole;

    use super::*;
    use crate::testing::{name, queue};

    #[tokio::test]
    async fn a_call_that_its_keys_revocation_overtakes_creates_no_key() {
        let (queue, _folder) = queue(false);
        let key = ApiKeyRow::new(name("own"), KeyRole::Admin, Some(name("acme")));
        let stored = key.clone();
        queue.transact(move |tx| tx.add_api_key(&stored, &new_api_key())).await.unwrap();
        let mint = |new: &str| {
            let new = NewKey { name: name(new), role: KeyRole::Admin, tenant: None };
            create(&queue, key.clone(), key.tenant.clone(), new)
        };
        mint("before").await.unwrap();
        let id = key.id.clone();
        queue.transact(move |tx| tx.revoke_api_key(&id)).await.unwrap();
        assert_matches!(mint("after").await, Err(Error::Unauthorized));
    }
}

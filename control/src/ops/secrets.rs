//! Sets, lists and deletes secrets, and rotates the master key. No operation returns a secret's value.

use std::sync::Arc;

use porthole_api::model::{Applied, Named, Reencrypted, SecretChange, SecretInfo};
use porthole_config::{HostPattern, Name, ScopedName};
use porthole_wire::watch::{MasterKey, StandbyChange};

use crate::auth::rights::Right;
use crate::credentials::provisioning;
use crate::error::{Error, Result};
use crate::installation::Installation;
use crate::leader::Leader;
use crate::secrets::sources::{self, MAX_SECRET_BYTES, SecretSources};
use crate::store::{self, ApiKeyRow, SecretRow};
use crate::watch::unconfirmed;
use crate::write_queue::WriteQueue;

pub(crate) async fn list(sources: &SecretSources, key: &ApiKeyRow, tenant: Name) -> Result<Vec<SecretInfo>> {
    let scope = tenant.clone();
    let rows = sources.queue.read(move |tx| tx.secrets(&scope)).await?;
    let to_api = |SecretRow { name, updated_at, hosts, source }| {
        let failure = sources.failure(&ScopedName { tenant: tenant.clone(), name: name.clone() });
        // A source and its error reveal details of control's machine, and a command may contain a credential.
        let (source, failure) = match Right::Operate.is_held_by(key) {
            true => (source, failure),
            false => (None, failure.map(|_| "its source has failed".into())),
        };
        SecretInfo { name, updated_at, hosts, source, failure }
    };
    Ok(rows.into_iter().map(to_api).collect())
}

pub(crate) async fn set(
    leader: &Leader,
    key: &ApiKeyRow,
    name: ScopedName,
    change: SecretChange,
) -> Result<Applied<Named>> {
    let SecretChange { value, source, hosts } = change;
    if source.is_some() {
        Right::Operate.require(key, "a secret from a file or a command")?;
    } else if value.is_none() && hosts.is_some() {
        // Otherwise a policy key could unpin a secret, and then send the secret anywhere.
        Right::Administer.require(key, "changing a secret's hosts without its value")?;
    }
    let value = match (value, &source) {
        (None, Some(source)) => {
            Some(sources::read(source).await.map_err(|error| Error::Invalid(format!("{error:#}")))?)
        }
        (value, None) if value.is_some() || hosts.is_some() => value,
        _ => return Err(Error::Invalid("give either a value or a source".into())),
    };
    let length = value.as_ref().map(|value| value.expose().len());
    if let Some(length) = length.filter(|length| !(1..=MAX_SECRET_BYTES).contains(length)) {
        return Err(Error::Invalid(format!(
            "a secret has 1 to {MAX_SECRET_BYTES} bytes, and this has {length}"
        )));
    } else if hosts.iter().flatten().any(|host| *host == HostPattern::Any) {
        return Err(Error::Invalid("to pin a secret to \"*\" would be no pin: name the hosts".into()));
    }
    let (secret, is_new) = (name.clone(), value.is_some());
    let set = leader.queue.apply(move |tx, changes| {
        value.map(|value| tx.put_secret(&name, &value, source.as_ref())).transpose()?;
        hosts.map(|hosts| tx.pin_secret(&name, &hosts)).transpose()?;
        changes.update_secret(tx, &name)?;
        Ok(Named { name: name.name })
    });
    let set = set.await?;
    if is_new {
        leader.secret_locks.reset(&secret);
    }
    leader.secret_sources.follow(secret, is_new);
    Ok(set)
}

pub(crate) async fn delete(queue: &Arc<WriteQueue>, name: ScopedName) -> Result<Applied<Named>> {
    let deleted = queue.apply(move |tx, changes| {
        tx.delete_secret(&name)?;
        changes.update_secret(tx, &name)?;
        Ok(Named { name: name.name })
    });
    deleted.await
}

pub(crate) async fn rotate_master_key(
    queue: &Arc<WriteQueue>,
    installation: &Arc<Installation>,
) -> Result<Reencrypted> {
    static ROTATION: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let (_rotation, key) = (ROTATION.lock().await, store::MasterKey::generate());
    let (installation, watchers) = (Arc::clone(installation), Arc::clone(queue.watchers()));
    // Standbys get the key first, because a standby without the new key could not become the leader.
    let sent = watchers.broadcast(&[StandbyChange::NextMasterKey(MasterKey(key.into()))]);
    if let Some(standby) = unconfirmed(sent).await.first() {
        return Err(Error::Conflict(format!(
            "every control needs the new key, and the {standby} is unavailable: start it, or remove it"
        )));
    }
    let rotated = queue.with_readers_suspended(move |store| {
        let values = store.rotate_master_key(&key)?;
        provisioning::update_standbys(&installation, &watchers, store)?;
        Ok(Reencrypted { values })
    });
    rotated.await
}

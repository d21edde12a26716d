//! Makes and restores backups, and manages the recovery key that decrypts a backup on another installation.

use std::fs::File;
use std::sync::Arc;

use porthole_api::backup_keys::BackupKeys;
use porthole_api::model::{Applied, BackupQuery, RecoveryKey, RecoveryKeySet, Restored};
use tempfile::TempPath;
use tokio::task::spawn_blocking;

use crate::backup_key_file;
use crate::cluster::registration;
use crate::credentials::provisioning;
use crate::error::{Error, Result};
use crate::installation::Installation;
use crate::leader::Leader;
use crate::store::backup::{self, Protection};
use crate::watch::unconfirmed;
use crate::write_queue::WriteQueue;

/// Returns the encrypted backup, and whether it can be restored without this installation.
pub(crate) async fn back_up(
    queue: &Arc<WriteQueue>,
    installation: &Installation,
    query: BackupQuery,
) -> Result<(File, bool)> {
    let (folder, postgres) = (installation.folder(), installation.postgres.clone());
    let keys = queue.with_store({
        let folder = folder.clone();
        move |store| {
            let own_keys = backup_key_file::load_or_create(&folder)?;
            Ok((store.master_key()?, own_keys, store.transact(|tx| tx.recovery_key())?))
        }
    });
    let (key, own_keys, recovery_key) = keys.await?;
    let is_recoverable = recovery_key.is_some() || query.without_master_key;
    let export = move || {
        let (included_key, protection) = match query.without_master_key {
            true => (None, Protection::MasterKey(key.clone())),
            false => {
                let recipients = recovery_key.into_iter().chain([own_keys.recipient()?]);
                (Some(&key[..]), Protection::Recipients(recipients.collect()))
            }
        };
        backup::export(&folder, postgres.as_ref(), included_key, &protection).map(|file| (file, key))
    };
    let (file, key) = spawn_blocking(export).await.map_err(anyhow::Error::new)??;
    if queue.with_store(|store| store.master_key()).await? != key {
        return Err(Error::Conflict("the master key was replaced meanwhile; try again".into()));
    }
    Ok((file, is_recoverable))
}

/// Replaces the store with the encrypted backup in `upload`, and waits until the roles have applied the result.
pub(crate) async fn restore(
    leader: &Leader,
    upload: TempPath,
    recovery_keys: BackupKeys,
    delete_newer: bool,
) -> Result<Applied<Restored>> {
    let Leader { queue, installation, .. } = leader;
    let (folder, state) = (installation.folder(), installation.state.clone());
    let decrypt = move || {
        let keys = backup_key_file::load(&folder)?.and(recovery_keys);
        backup::decrypt(&folder, File::open(&upload)?, keys.identities())
    };
    let decrypted = spawn_blocking(decrypt).await.map_err(anyhow::Error::new)??;
    let shared = Arc::clone(queue);
    let restored = queue.with_readers_suspended(move |store| {
        store.restore(decrypted, delete_newer)?;
        shared.watchers().disconnect_all();
        store.transact(|tx| provisioning::create_missing_keys(tx, &state, false))?;
        let machines =
            store.transact(|tx| registration::register_self(tx, None, &state).and_then(|_| tx.machines()))?;
        shared.publisher.set_machines(machines);
        // Each role confirms this empty update by acknowledging its new snapshot.
        Ok(Vec::from_iter(shared.watchers().all().iter().map(|stream| stream.publish(Vec::new()))))
    });
    let unconfirmed = unconfirmed(restored.await?).await;
    provisioning::install_roots(queue, installation).await?;
    leader.renewals.wake();
    leader.secret_sources.follow_all().await?;
    let sandboxes = queue.transact(|tx| tx.count_by_state(None)).await?.values().sum();
    Ok(Applied { result: Restored { sandboxes }, unconfirmed })
}

pub(crate) async fn recovery_key(queue: &Arc<WriteQueue>) -> Result<RecoveryKey> {
    let missing =
        || Error::NotFound("there is no recovery key; `porthole recovery-key new` makes one".into());
    let key = queue.transact(|tx| tx.recovery_key()).await?.ok_or_else(missing)?;
    Ok(RecoveryKey { public_key: key.to_string() })
}

pub(crate) async fn set_recovery_key(queue: &Arc<WriteQueue>, key: RecoveryKey) -> Result<RecoveryKeySet> {
    let invalid = |_| Error::Invalid("`public_key` is not an age recipient that begins with age1pq1".into());
    let public_key = key.public_key.parse().map_err(invalid)?;
    let replace = queue.transact(move |tx| {
        let replaced = tx.recovery_key()?.is_some();
        tx.put_recovery_key(&public_key).map(|()| RecoveryKeySet { replaced })
    });
    replace.await
}

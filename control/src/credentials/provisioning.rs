//! Creates the installation's keys, and distributes them to the standbys.

use std::sync::Arc;

use porthole_runtime::StateDir;
use porthole_wire::watch::{BackupKeyFile, MasterKey, StandbyChange};

use super::{first_api_key, roots};
use crate::backup_key_file;
use crate::error::Result;
use crate::installation::Installation;
use crate::store::{Purpose, Store, Tx};
use crate::watch::{PendingAck, Watchers};
use crate::write_queue::WriteQueue;

pub(crate) fn create_missing_keys(tx: &Tx<'_>, state: &StateDir, is_cluster: bool) -> Result<()> {
    first_api_key::adopt(tx, state, is_cluster)?;
    tx.authority(Purpose::Previews)?;
    tx.authority(Purpose::Interception)?;
    tx.authority(Purpose::Ssh)?;
    tx.authority(Purpose::E2b)?;
    tx.authority(Purpose::Hooks)?;
    if tx.signing_keys()?.is_empty() {
        tx.sign_with(&tx.add_signing_key()?)?;
    }
    Ok(())
}

/// The keys that a standby needs in order to become the leader.
pub(crate) fn standby_keys(installation: &Installation, store: &mut Store) -> Result<StandbyChange> {
    Ok(StandbyChange::Keys {
        master: MasterKey(store.master_key()?),
        api: first_api_key::read(&installation.state),
        authority: store.transact(|tx| roots::for_api(tx, &installation.settings))?.into(),
        backup: Some(BackupKeyFile(backup_key_file::load_or_create(&installation.folder())?.join("\n"))),
    })
}

/// Sends the current keys to every standby. Does nothing outside a cluster.
pub(crate) fn update_standbys(
    installation: &Installation,
    watchers: &Watchers,
    store: &mut Store,
) -> Result<Vec<PendingAck>> {
    let keys = watchers.is_cluster.then(|| standby_keys(installation, store)).transpose()?;
    Ok(keys.map(|keys| watchers.broadcast(&[keys])).unwrap_or_default())
}

/// Updates the stored roots to match the settings, and makes every control's API use the new roots.
pub(crate) async fn install_roots(
    queue: &Arc<WriteQueue>,
    installation: &Arc<Installation>,
) -> Result<Vec<PendingAck>> {
    let (installation, watchers) = (Arc::clone(installation), Arc::clone(queue.watchers()));
    let installed = queue.with_store(move |store| {
        let settings = &installation.settings;
        let api = store
            .transact(|tx| roots::for_previews(tx, settings).and_then(|_| roots::for_api(tx, settings)))?;
        if !api.is_constrained() {
            tracing::warn!("the local root can sign for any name; `porthole ca rotate` replaces it");
        }
        installation.api_certificates.issue_from(&api)?;
        update_standbys(&installation, &watchers, store)
    });
    installed.await
}

//! The first API key, which is a file in control's folder.

use std::fs;
use std::sync::Arc;

use porthole_api::model::Post;
use porthole_config::Secret;
use porthole_runtime::{StateDir, write_atomically};

use crate::error::Result;
use crate::feeds::unconfirmed;
use crate::service::Service;
use crate::store::{FIRST_KEY, Store, Tx, new_api_key};
use crate::{cluster, revocation};

/// Deleting the file gets a new key, and ends the old one. In a cluster, a file that the store does not know may be
/// a deputy's copy of a key that has been revoked, so that is replaced too.
pub(crate) fn adopt(tx: &Tx<'_>, state: &StateDir, is_cluster: bool) -> Result<()> {
    let key = read(state);
    let is_stale =
        is_cluster && tx.api_key(&key)?.is_none() && tx.api_keys(None)?.iter().any(|key| key.id == FIRST_KEY);
    if key.expose().is_empty() || is_stale { renew(tx, state) } else { tx.put_first_key(&key) }
}

/// For a cluster, in which every control has the file. Returns those that do not confirm it.
pub(crate) async fn replace(service: &Arc<Service>) -> Result<Vec<Post>> {
    let replace = |service: &Service, store: &mut Store| {
        let valid =
            store.transact(|tx| renew(tx, &service.state).and_then(|()| tx.api_key_fingerprints()))?;
        let mut pending = revocation::announce(service, valid);
        pending.extend(service.feeds.tell_all(&[cluster::keys(service, store)?]));
        Ok(pending)
    };
    Ok(unconfirmed(service.with_store(replace).await?).await)
}

/// Empty if there is none.
pub(crate) fn read(state: &StateDir) -> Secret {
    Secret::new(fs::read_to_string(state.api_key()).unwrap_or_default().trim().into())
}

pub(crate) fn write(state: &StateDir, key: &Secret) -> std::io::Result<()> {
    write_atomically(&state.api_key(), format!("{}\n", key.expose()).as_bytes())
}

fn renew(tx: &Tx<'_>, state: &StateDir) -> Result<()> {
    let key = new_api_key();
    write(state, &key)?;
    tx.put_first_key(&key)
}

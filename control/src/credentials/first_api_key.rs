//! The first API key, which is a file in control's folder.

use std::fs;

use porthole_config::Secret;
use porthole_runtime::{StateDir, write_atomically};

use crate::error::Result;
use crate::store::{FIRST_KEY, Tx, new_api_key};

/// Makes the store accept the key in the file. A missing file gets a new key, which revokes the old key. In a
/// cluster, a file that the store does not know is replaced too, because it may be a standby's copy of a revoked key.
pub(crate) fn adopt(tx: &Tx<'_>, state: &StateDir, is_cluster: bool) -> Result<()> {
    let key = read(state);
    let is_stale =
        is_cluster && tx.api_key(&key)?.is_none() && tx.api_keys(None)?.iter().any(|key| key.id == FIRST_KEY);
    if key.expose().is_empty() || is_stale { renew(tx, state) } else { tx.put_first_key(&key) }
}

/// Returns an empty key if the file is missing.
pub(crate) fn read(state: &StateDir) -> Secret {
    Secret::new(fs::read_to_string(state.api_key()).unwrap_or_default().trim().into())
}

pub(crate) fn write(state: &StateDir, key: &Secret) -> std::io::Result<()> {
    write_atomically(&state.api_key(), format!("{}\n", key.expose()).as_bytes())
}

pub(crate) fn renew(tx: &Tx<'_>, state: &StateDir) -> Result<()> {
    let key = new_api_key();
    write(state, &key)?;
    tx.put_first_key(&key)
}

//! Manages the SSH keys that may log in to sandboxes.

use std::sync::Arc;

use porthole_api::model::{Applied, Named, NewSshKey, SshKey};
use porthole_config::ScopedName;
use ssh_key::{Algorithm, HashAlg, PublicKey};

use super::previews;
use crate::error::{Error, Result};
use crate::store::{Purpose, SshKeyRow};
use crate::write_queue::WriteQueue;

const MAX_KEYS: usize = 64;
const MAX_KEY_BYTES: usize = 8192;

pub(crate) async fn host_key(queue: &Arc<WriteQueue>) -> Result<SshKey> {
    parse(&queue.read(|tx| tx.authority(Purpose::Ssh)).await?.certificate)
}

pub(crate) async fn keys(queue: &Arc<WriteQueue>, name: ScopedName) -> Result<Vec<SshKey>> {
    let rows = queue.read(move |tx| tx.ssh_keys(&tx.sandbox(&name)?.id)).await?;
    Ok(rows.into_iter().map(|SshKeyRow { fingerprint, key }| SshKey { fingerprint, key }).collect())
}

pub(crate) async fn add_key(
    queue: &Arc<WriteQueue>,
    name: ScopedName,
    new: NewSshKey,
) -> Result<Applied<SshKey>> {
    let key = parse(&new.key)?;
    let stored = SshKeyRow { fingerprint: key.fingerprint.clone(), key: key.key.clone() };
    let added = previews::change_route(queue, name, move |tx, row| {
        tx.add_ssh_key(&row.id, &stored)?;
        match tx.ssh_keys(&row.id)?.len() {
            ..=MAX_KEYS => Ok(()),
            _ => Err(Error::Invalid(format!("a sandbox can have {MAX_KEYS} keys"))),
        }
    });
    Ok(added.await?.with(key))
}

pub(crate) async fn remove_key(
    queue: &Arc<WriteQueue>,
    name: ScopedName,
    fingerprint: String,
) -> Result<Applied<Named>> {
    let removed =
        previews::change_route(queue, name.clone(), move |tx, row| tx.remove_ssh_key(&row.id, &fingerprint));
    Ok(removed.await?.with(Named { name: name.name }))
}

fn parse(line: &str) -> Result<SshKey> {
    let line =
        Some(line.trim()).filter(|line| line.len() <= MAX_KEY_BYTES && !line.contains(char::is_control));
    let parsed = line.and_then(|line| Some((line, PublicKey::from_openssh(line).ok()?)));
    let (line, key) = parsed.filter(|(_, key)| !matches!(key.algorithm(), Algorithm::Dsa | Algorithm::Other(_))).ok_or(Error::Invalid(
        "this is not a public key: give the one line of a file such as id_ed25519.pub, for Ed25519, ECDSA or RSA".into(),
    ))?;
    Ok(SshKey { fingerprint: key.fingerprint(HashAlg::Sha256).to_string(), key: line.into() })
}

//! Routes for the SSH gateway's keys.

use axum::Json;
use axum::extract::{Path, State};
use porthole_api::model::{Applied, Named, NewSshKey, SshKey};
use ssh_key::{Algorithm, HashAlg, PublicKey};

use super::Shared;
use super::extract::{Body, Subject};
use super::previews::reroute;
use crate::error::{Error, Result};
use crate::store::Purpose;

const MAX_KEYS: usize = 64;
const MAX_KEY_BYTES: usize = 8192;

/// The key by which clients know the gateway, for `known_hosts`.
#[utoipa::path(get, path = "/v1/ssh-host-key", tag = "ssh", responses((status = 200, body = SshKey), Error))]
pub(super) async fn get_host_key(State(service): Shared) -> Result<Json<SshKey>> {
    parse(&service.transact(|tx| tx.authority(Purpose::Ssh)).await?.certificate).map(Json)
}

/// List the keys that may log in to a sandbox.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/ssh-keys", tag = "ssh", params(("name" = String, Path)),
    responses((status = 200, body = Vec<SshKey>), Error))]
pub(super) async fn list_keys(State(service): Shared, Subject(name): Subject) -> Result<Json<Vec<SshKey>>> {
    service.transact(move |tx| tx.ssh_keys(&tx.sandbox(&name)?.id)).await.map(Json)
}

/// Let a key log in, with the sandbox's name or id for a user name.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/ssh-keys", tag = "ssh", params(("name" = String, Path)),
    request_body = NewSshKey, responses((status = "2XX", body = Applied<SshKey>), Error))]
pub(super) async fn add_key(
    State(service): Shared,
    Subject(name): Subject,
    Body(new): Body<NewSshKey>,
) -> Result<Applied<SshKey>> {
    let key = parse(&new.key)?;
    let stored = key.clone();
    let added = reroute(&service, name, move |tx, row| {
        tx.add_ssh_key(&row.id, &stored)?;
        match tx.ssh_keys(&row.id)?.len() {
            ..=MAX_KEYS => Ok(()),
            _ => Err(Error::Invalid(format!("a sandbox can have {MAX_KEYS} keys"))),
        }
    });
    Ok(added.await?.with(key))
}

/// Take a key away, and cut its connections.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/ssh-keys/{fingerprint}", tag = "ssh",
    params(("name" = String, Path), ("fingerprint" = String, Path)), responses((status = "2XX", body = Applied<Named>), Error))]
pub(super) async fn remove_key(
    State(service): Shared,
    Subject(name): Subject,
    Path((_, fingerprint)): Path<(String, String)>,
) -> Result<Applied<Named>> {
    let removed = reroute(&service, name.clone(), move |tx, row| tx.remove_ssh_key(&row.id, &fingerprint));
    Ok(removed.await?.with(Named { name: name.name }))
}

fn parse(line: &str) -> Result<SshKey> {
    let line =
        Some(line.trim()).filter(|line| line.len() <= MAX_KEY_BYTES && !line.contains(char::is_control));
    let parsed = line.and_then(|line| Some((line, PublicKey::from_openssh(line).ok()?)));
    let (line, key) = parsed.filter(|(_, key)| !matches!(key.algorithm(), Algorithm::Dsa | Algorithm::Other(_))).ok_or(Error::Invalid(
        "this is no public key: give the one line of a file such as id_ed25519.pub, for Ed25519, ECDSA or RSA".into(),
    ))?;
    Ok(SshKey { fingerprint: key.fingerprint(HashAlg::Sha256).to_string(), key: line.into() })
}

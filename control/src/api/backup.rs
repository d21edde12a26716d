//! Routes that take the store out and put it back, and the recovery key that opens it elsewhere.

use std::fs::File;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use futures_util::TryStreamExt;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, StatusCode};
use porthole_api::backup_keys::BackupKeys;
use porthole_api::model::{
    Applied, BackupQuery, NewRecoveryKey, RECOVERABLE_HEADER, RECOVERY_KEY_HEADER, RecoveryKey, RestoreQuery,
    Restored,
};
use porthole_wire::Role;
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;

use super::Shared;
use super::extract::Parameters;
use crate::backup_key_file;
use crate::backup_keys::Protection;
use crate::error::{Error, Result};
use crate::store::backup;

/// Get an encrypted copy of the store as it is now. It holds neither the sandboxes' disks nor the log.
#[utoipa::path(get, path = "/v1/backup", tag = "system", params(BackupQuery),
    responses((status = 200, body = [u8], content_type = "application/octet-stream", headers(
        ("porthole-recoverable" = bool, description = "False if only this installation can open it, since there is no recovery key."))), Error))]
pub(super) async fn back_up(
    State(service): Shared,
    Parameters(query): Parameters<BackupQuery>,
) -> Result<impl IntoResponse> {
    let (folder, address) = (service.state.of(Role::Control), service.address.clone());
    let keys = service.with_store(|service, store| {
        let own_keys = backup_key_file::load_or_create(&service.state.of(Role::Control))?;
        Ok((store.master_key()?, own_keys, store.transact(|tx| tx.recovery_key())?))
    });
    let (key, own_keys, recovery_key) = keys.await?;
    let is_recoverable = recovery_key.is_some() || query.without_master_key;
    let copy = move || {
        let (inside, protection) = match query.without_master_key {
            true => (None, Protection::MasterKey(key.clone())),
            false => {
                let recipients = recovery_key.into_iter().chain([own_keys.recipient()?]);
                (Some(&key[..]), Protection::Recipients(recipients.collect()))
            }
        };
        backup::copy(&folder, address.as_ref(), inside, &protection).map(|file| (file, key))
    };
    let (file, key) = spawn_blocking(copy).await.map_err(anyhow::Error::new)??;
    if service.with_store(|_, store| store.master_key()).await? != key {
        return Err(Error::Conflict("the master key was replaced meanwhile; try again".into()));
    }
    let headers = [
        (CONTENT_TYPE, "application/octet-stream".into()),
        (CONTENT_LENGTH, file.metadata()?.len().to_string()),
        (HeaderName::from_static(RECOVERABLE_HEADER), is_recoverable.to_string()),
    ];
    Ok((headers, Body::from_stream(ReaderStream::new(tokio::fs::File::from_std(file)))))
}

/// Go back to a backup. Sandboxes run on, and what has been revoked or quarantined stays so.
#[utoipa::path(put, path = "/v1/backup", tag = "system", params(RestoreQuery,
        ("porthole-recovery-key" = Option<String>, Header, nullable = false, description = "Needed only for a backup that this installation has not made.")),
    request_body(content = [u8], content_type = "application/octet-stream"),
    responses((status = "2XX", body = Applied<Restored>), Error))]
pub(super) async fn restore(
    State(service): Shared,
    Parameters(query): Parameters<RestoreQuery>,
    headers: HeaderMap,
    body: Body,
) -> Result<Applied<Restored>> {
    let recovery_keys = headers.get(RECOVERY_KEY_HEADER).map(|keys| BackupKeys::from_saved(keys.as_bytes()));
    let recovery_keys = recovery_keys
        .transpose()
        .map_err(|error| Error::Invalid(format!("cannot use the header {RECOVERY_KEY_HEADER}: {error}")))?;
    let folder = service.state.of(Role::Control);
    let (file, upload) = backup::draft(&folder)?.into_parts();
    let (mut file, mut chunks) = (tokio::fs::File::from_std(file), body.into_data_stream());
    while let Some(chunk) =
        chunks.try_next().await.map_err(|_| Error::Invalid("the upload broke off".into()))?
    {
        file.write_all(&chunk).await?;
    }
    file.flush().await?;
    drop(file);
    let decrypt = move || {
        let keys = backup_key_file::load(&folder)?.and(recovery_keys.unwrap_or_default());
        backup::decrypt(&folder, File::open(&upload)?, keys.identities())
    };
    let path = spawn_blocking(decrypt).await.map_err(anyhow::Error::new)??;
    let restored = service.restore(path, query.delete_newer).await?;
    Ok(restored.with(Restored { sandboxes: service.transact(|tx| tx.census(None)).await?.values().sum() }))
}

/// The public half of the recovery key.
#[utoipa::path(get, path = "/v1/recovery-key", tag = "system", responses((status = 200, body = RecoveryKey), Error))]
pub(super) async fn get_recovery_key(State(service): Shared) -> Result<Json<RecoveryKey>> {
    let missing =
        || Error::NotFound("there is no recovery key; `porthole recovery-key new` makes one".into());
    let key = service.transact(|tx| tx.recovery_key()).await?.ok_or_else(missing)?;
    Ok(Json(RecoveryKey { public_key: key.to_string() }))
}

/// Make the key to which backups are encrypted from now on. Its secret half is not kept.
#[utoipa::path(post, path = "/v1/recovery-key", tag = "system", responses((status = 201, body = NewRecoveryKey), Error))]
pub(super) async fn create_recovery_key(
    State(service): Shared,
) -> Result<(StatusCode, Json<NewRecoveryKey>)> {
    let key = BackupKeys::generate();
    let public_key = key.recipient()?;
    let replace = service.transact(move |tx| {
        let replaced = tx.recovery_key()?.is_some();
        tx.put_recovery_key(&public_key).map(|()| replaced)
    });
    let replaced = replace.await?;
    Ok((StatusCode::CREATED, Json(NewRecoveryKey { key: key.join(""), replaced })))
}

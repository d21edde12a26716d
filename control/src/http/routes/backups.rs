//! Routes for backups and the recovery key.

use axum::Json;

use axum::response::IntoResponse;
use futures_util::TryStreamExt;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderName};
use porthole_api::backup_keys::BackupKeys;
use porthole_api::model::{
    Applied, BackupQuery, RECOVERABLE_HEADER, RECOVERY_KEY_HEADER, RecoveryKey, RecoveryKeySet, RestoreQuery,
    Restored,
};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use crate::error::{Error, Result};
use crate::http::extract::{Body, Call, Parameters};
use crate::http::responses::Reply;
use crate::ops::backups;
use crate::store::backup;

/// Download an encrypted backup of the store. The backup has neither the sandboxes' disks nor the egress log.
#[utoipa::path(get, path = "/v1/backup", tag = "system", params(BackupQuery),
    responses((status = 200, body = [u8], content_type = "application/octet-stream", headers(
        ("porthole-recoverable" = bool, description = "False if there is no recovery key, so that only this installation can decrypt the backup."))), Error))]
pub(crate) async fn back_up(
    call: Call,
    Parameters(query): Parameters<BackupQuery>,
) -> Result<impl IntoResponse> {
    let (file, is_recoverable) =
        backups::back_up(&call.leader.queue, &call.leader.installation, query).await?;
    let headers = [
        (CONTENT_TYPE, "application/octet-stream".into()),
        (CONTENT_LENGTH, file.metadata()?.len().to_string()),
        (HeaderName::from_static(RECOVERABLE_HEADER), is_recoverable.to_string()),
    ];
    Ok((headers, axum::body::Body::from_stream(ReaderStream::new(tokio::fs::File::from_std(file)))))
}

/// Restore a backup. Sandboxes keep running, and revocations and quarantines stay in force.
#[utoipa::path(put, path = "/v1/backup", tag = "system", params(RestoreQuery,
        ("porthole-recovery-key" = Option<String>, Header, nullable = false, description = "Needed only for a backup that another installation made.")),
    request_body(content = [u8], content_type = "application/octet-stream"),
    responses((status = "2XX", body = Applied<Restored>), Error))]
pub(crate) async fn restore(
    call: Call,
    Parameters(query): Parameters<RestoreQuery>,
    headers: HeaderMap,
    body: axum::body::Body,
) -> Result<Applied<Restored>> {
    let keys = headers.get(RECOVERY_KEY_HEADER).map(|keys| BackupKeys::from_saved(keys.as_bytes()));
    let unusable = |error| Error::Invalid(format!("cannot use the header {RECOVERY_KEY_HEADER}: {error}"));
    let keys = keys.transpose().map_err(unusable)?.unwrap_or_default();
    let (file, upload) = backup::temporary_file(&call.leader.installation.folder())?.into_parts();
    let (mut file, mut chunks) = (tokio::fs::File::from_std(file), body.into_data_stream());
    let interrupted = |_| Error::Invalid("the upload was interrupted".into());
    while let Some(chunk) = chunks.try_next().await.map_err(interrupted)? {
        file.write_all(&chunk).await?;
    }
    file.flush().await?;
    drop(file);

    backups::restore(&call.leader, upload, keys, query.delete_newer).await
}

/// Show the public half of the recovery key.
#[utoipa::path(get, path = "/v1/recovery-key", tag = "system", responses((status = 200, body = RecoveryKey), Error))]
pub(crate) async fn get_recovery_key(call: Call) -> Reply<RecoveryKey> {
    backups::recovery_key(&call.leader.queue).await.map(Json)
}

/// Set the recovery key to which later backups are encrypted. Store its secret half first: Porthole never sees it.
#[utoipa::path(put, path = "/v1/recovery-key", tag = "system", request_body = RecoveryKey,
    responses((status = 200, body = RecoveryKeySet), Error))]
pub(crate) async fn set_recovery_key(call: Call, Body(key): Body<RecoveryKey>) -> Reply<RecoveryKeySet> {
    backups::set_recovery_key(&call.leader.queue, key).await.map(Json)
}

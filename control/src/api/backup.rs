//! Routes that take the store out and put it back.

use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use futures_util::TryStreamExt;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use porthole_wire::Role;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::Shared;
use super::extract::Parameters;
use crate::error::{Error, Result};
use crate::model::{Applied, BackupQuery, RestoreQuery, Restored};
use crate::store::backup;

/// Get a copy of the store as it is now. It holds neither the sandboxes' disks nor the log.
#[utoipa::path(get, path = "/v1/backup", tag = "system", params(BackupQuery),
    responses((status = 200, body = [u8], content_type = "application/octet-stream"), Error))]
pub(super) async fn back_up(
    State(service): Shared,
    Parameters(query): Parameters<BackupQuery>,
) -> Result<impl IntoResponse> {
    let (folder, key) =
        (service.state.of(Role::Control), service.with_store(|_, store| store.master_key()).await?);
    let address = service.address.clone();
    let copy = move || {
        backup::copy(&folder, address.as_ref(), (!query.without_master_key).then_some(&key))
            .map(|file| (file, key))
    };
    let (file, key) = tokio::task::spawn_blocking(copy).await.map_err(anyhow::Error::new)??;
    if service.with_store(|_, store| store.master_key()).await? != key {
        return Err(Error::Conflict("the master key was replaced meanwhile; try again".into()));
    }
    let headers = [
        (CONTENT_TYPE, "application/octet-stream".into()),
        (CONTENT_LENGTH, file.metadata()?.len().to_string()),
    ];
    Ok((headers, Body::from_stream(ReaderStream::new(tokio::fs::File::from_std(file)))))
}

/// Go back to a backup. Sandboxes run on, and what has been revoked or quarantined stays so.
#[utoipa::path(put, path = "/v1/backup", tag = "system", params(RestoreQuery),
    request_body(content = [u8], content_type = "application/octet-stream"),
    responses((status = "2XX", body = Applied<Restored>), Error))]
pub(super) async fn restore(
    State(service): Shared,
    Parameters(query): Parameters<RestoreQuery>,
    body: Body,
) -> Result<Applied<Restored>> {
    let (file, path) = backup::draft(&service.state.of(Role::Control))?.into_parts();
    let (mut file, mut chunks) = (tokio::fs::File::from_std(file), body.into_data_stream());
    while let Some(chunk) =
        chunks.try_next().await.map_err(|_| Error::Invalid("the upload broke off".into()))?
    {
        file.write_all(&chunk).await?;
    }
    file.flush().await?;
    drop(file);
    let restored = service.restore(path, query.delete_newer).await?;
    Ok(restored.with(Restored { sandboxes: service.transact(|tx| tx.census(None)).await?.values().sum() }))
}

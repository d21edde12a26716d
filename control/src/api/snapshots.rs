//! Routes for named snapshots, from which sandboxes can be created.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use porthole_api::model::{Applied, Named, NewSnapshot, Snapshot};
use porthole_config::ScopedName;
use porthole_wire::host::{Refusal, Request};
use porthole_wire::watch::GatewayChange;

use super::extract::{Body, Subject, Tenant};
use super::sandboxes::made;
use super::{Shared, quarantine};
use crate::error::{Error, Result};
use crate::removal::remove_snapshot;
use crate::service::Service;
use crate::store::{SandboxRow, SnapshotRow};
use crate::{migration, placement};

/// List snapshots.
#[utoipa::path(get, path = "/v1/snapshots", tag = "snapshots", responses((status = 200, body = Vec<Snapshot>), Error))]
pub(super) async fn list_snapshots(
    State(service): Shared,
    Tenant(tenant): Tenant,
) -> Result<Json<Vec<Snapshot>>> {
    let rows = service.transact(move |tx| tx.snapshots(Some(&tenant))).await?;
    let show = |SnapshotRow { name, legacy, created_at, host, .. }| {
        Some(Snapshot { name: name?, sandbox: legacy.parent, host, created_at })
    };
    Ok(Json(rows.into_iter().filter_map(show).collect()))
}

/// Keep a VM's memory and disk as they are now. The VM runs on.
#[utoipa::path(post, path = "/v1/snapshots", tag = "snapshots", request_body = NewSnapshot,
    responses((status = 201, body = Snapshot), Error))]
pub(super) async fn create_snapshot(
    State(service): Shared,
    Tenant(tenant): Tenant,
    Body(NewSnapshot { name, sandbox }): Body<NewSnapshot>,
) -> Result<(StatusCode, Json<Snapshot>)> {
    let parent = made(&service, ScopedName { tenant, name: sandbox.clone() }).await?;
    let scoped = parent.name.sibling(&name);
    if service.transact(move |tx| tx.snapshot(&scoped)).await.is_ok() {
        return Err(Error::taken("snapshot", &name));
    }
    let row = take(&service, parent).await?;
    let named = service.transact({
        let (id, name) = (row.id.clone(), name.clone());
        move |tx| tx.name_snapshot(&id, &name)
    });
    if let Err(error) = named.await {
        return remove_snapshot(&service, row).await.and(Err(error));
    }
    Ok((StatusCode::CREATED, Json(Snapshot { name, sandbox, host: row.host, created_at: row.created_at })))
}

/// Delete a snapshot. Sandboxes that were made from it are not affected.
#[utoipa::path(delete, path = "/v1/snapshots/{name}", tag = "snapshots", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(super) async fn delete_snapshot(
    State(service): Shared,
    Subject(name): Subject,
) -> Result<Applied<Named>> {
    let named = Named { name: name.name.clone() };
    let row = service.transact(move |tx| tx.snapshot(&name)).await?;
    Ok(remove_snapshot(&service, row).await?.with(named))
}

/// It has no name yet. Its record comes first, so that a crash leaves no files of which nobody knows.
pub(super) async fn take(service: &Arc<Service>, parent: SandboxRow) -> Result<SnapshotRow> {
    quarantine::protect(&parent)?;
    if !parent.spec.driver.runs_vm() {
        let (name, driver) = (parent.name.name, parent.spec.driver);
        return Err(Error::Conflict(format!(
            "only a VM that Porthole runs can be copied, and `{name}` has the {driver} driver"
        )));
    }
    let parent = migration::at_rest(service, parent).await?;
    let host = placement::house(service, parent.clone(), None).await?;
    let row = service.transact(|tx| {
        let (tenant, row) = (parent.name.tenant.clone(), SnapshotRow::of(parent, host));
        tx.insert_snapshot(&tenant, &row).map(|()| row)
    });
    let row = row.await?;
    if let Err(refusal) =
        service.hosts.link(&row.host).call(&row.sandbox, Request::Snapshot(row.id.clone())).await
    {
        let error = match refusal {
            Refusal::NoSandbox => Error::Conflict("the sandbox has just been moved or deleted".into()),
            refusal => refusal.into(),
        };
        return remove_snapshot(service, row).await.and(Err(error));
    }
    let told = service.change(|_, news| {
        news.on(&row.host)
            .gateway
            .push(GatewayChange::Snapshot { id: row.id.clone(), of: row.sandbox.clone() });
        Ok(row)
    });
    Ok(told.await?.result)
}

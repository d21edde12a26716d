//! Routes that cut sandboxes off, and release them.

use std::sync::Arc;

use axum::extract::State;
use porthole_api::model::{Applied, EventKind, Selected, Selection};
use porthole_config::lifecycle::Cause;
use porthole_config::{Name, ScopedName};

use super::Shared;
use super::extract::{Body, Tenant};
use crate::error::{Error, Result};
use crate::service::Service;
use crate::store::{SandboxRow, Search};

/// Cut all traffic in and out. Nothing wakes these sandboxes, and they cannot be stopped or deleted.
#[utoipa::path(post, path = "/v1/quarantine", tag = "sandboxes", request_body = Selection,
    responses((status = "2XX", body = Applied<Selected>), Error))]
pub(super) async fn quarantine(
    State(service): Shared,
    Tenant(tenant): Tenant,
    Body(selection): Body<Selection>,
) -> Result<Applied<Selected>> {
    set(&service, tenant, selection, true).await
}

/// End a quarantine.
#[utoipa::path(post, path = "/v1/release", tag = "sandboxes", request_body = Selection,
    responses((status = "2XX", body = Applied<Selected>), Error))]
pub(super) async fn release(
    State(service): Shared,
    Tenant(tenant): Tenant,
    Body(selection): Body<Selection>,
) -> Result<Applied<Selected>> {
    set(&service, tenant, selection, false).await
}

/// Refuses what would cost a sandbox in quarantine its memory.
pub(super) fn protect(row: &SandboxRow) -> Result<()> {
    match row.is_quarantined {
        true => Err(Error::Conflict(format!(
            "the sandbox `{}` is in quarantine, which keeps it as it is: release it first",
            row.name.name
        ))),
        false => Ok(()),
    }
}

async fn set(
    service: &Arc<Service>,
    tenant: Name,
    selection: Selection,
    is_quarantined: bool,
) -> Result<Applied<Selected>> {
    let labels = Vec::from_iter(selection.labels);
    let changed = service.change(move |tx, news| {
        let mut rows = match (selection.name, labels.is_empty()) {
            (Some(name), true) => vec![tx.sandbox(&ScopedName { tenant, name })?],
            (None, false) => tx.sandboxes(&tenant, &Search { labels, ..Search::default() })?,
            _ => return Err(Error::Invalid("give either a name or labels".into())),
        };
        if rows.is_empty() {
            return Err(Error::NotFound("no sandbox has these labels".into()));
        }
        for row in &mut rows {
            if std::mem::replace(&mut row.is_quarantined, is_quarantined) != is_quarantined {
                tx.note_event(
                    row,
                    if is_quarantined { EventKind::Quarantined } else { EventKind::Released },
                    Cause::Order,
                )?;
            }
            tx.update_sandbox(row)?;
            news.reroute(tx, row)?;
            news.govern(tx, row)?;
        }
        Ok(Selected { sandboxes: rows.into_iter().map(|row| row.name.name).collect() })
    });
    changed.await
}

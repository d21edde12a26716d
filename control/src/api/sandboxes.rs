//! Routes that show, change and delete sandboxes.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use axum::response::IntoResponse;
use http::header::LINK;
use jiff::Timestamp;
use porthole_api::model::{Applied, Named, PAGE_OF_SANDBOXES, Sandbox, SandboxChange, StateChange};
use porthole_config::ScopedName;
use porthole_config::lifecycle::{self, Cause, Goal};
use porthole_config::link::SlotInfo;
use porthole_config::sandbox::Driver;
use porthole_wire::host::{Refusal, Request};

use super::changes::apply;
use super::extract::{Body, Caller, Subject, Tenant};
use super::presentation::{Occasion, current, present, slot_of};
use super::rights::Right;
use super::{Shared, quarantine};
use crate::error::{Error, Result};
use crate::log::catch_up_with;
use crate::service::Service;
use crate::store::{SandboxRow, Search, Tx};
use crate::{placement, removal};

/// List sandboxes, in the order of their names. Where there may be more, `Link` names the next page.
#[utoipa::path(get, path = "/v1/sandboxes", tag = "sandboxes",
    params(
        ("label" = Option<Vec<String>>, Query, description = "KEY=VALUE; a sandbox must have each"),
        ("state" = Option<lifecycle::State>, Query),
        ("search" = Option<String>, Query, description = "Part of the name"),
        ("after" = Option<String>, Query, description = "The last name of the page before"),
        ("limit" = Option<u32>, Query, description = "From 1 to 1000, which is the default"),
    ),
    responses((status = 200, body = Vec<Sandbox>), Error))]
pub(super) async fn list_sandboxes(
    State(service): Shared,
    Tenant(tenant): Tenant,
    Query(query): Query<Vec<(String, String)>>,
) -> Result<impl IntoResponse> {
    let search = search(&query)?;
    let limit = search.limit;
    service.catch_up_with_only_host().await;
    let rows = service.transact(move |tx| tx.sandboxes(&tenant, &search)).await?;
    let next = rows.last().filter(|_| Some(rows.len() as u32) == limit).map(|last| {
        let others = query.into_iter().filter(|(parameter, _)| parameter != "after");
        let query = Vec::from_iter(others.chain([("after".into(), last.name.name.to_string())]));
        [(
            LINK,
            format!(
                "</v1/sandboxes?{}>; rel=\"next\"",
                serde_urlencoded::to_string(query).unwrap_or_default()
            ),
        )]
    });
    Ok((next, Json(present(&service, rows, Occasion::List).await?)))
}

/// Show a sandbox.
#[utoipa::path(get, path = "/v1/sandboxes/{name}", tag = "sandboxes", params(("name" = String, Path)),
    responses((status = 200, body = Sandbox), Error))]
pub(super) async fn get_sandbox(State(service): Shared, Subject(name): Subject) -> Result<Json<Sandbox>> {
    let mut row = service.transact(move |tx| tx.sandbox(&name)).await?;
    if let Some(host) = row.host.clone().filter(|_| !row.is_shelved) {
        tokio::join!(catch_up_with(&service, &host), service.catch_up_with([host.clone()]));
        row = service.transact(move |tx| tx.sandbox(&row.name)).await?;
    }
    Ok(Json(present(&service, vec![row], Occasion::Visit).await?.remove(0)))
}

/// Change a sandbox's policy, labels, variables, secrets, resources or timers.
#[utoipa::path(patch, path = "/v1/sandboxes/{name}", tag = "sandboxes", params(("name" = String, Path)),
    request_body = SandboxChange, responses((status = "2XX", body = Applied<Sandbox>), Error))]
pub(super) async fn change_sandbox(
    State(service): Shared,
    caller: Caller,
    Subject(name): Subject,
    Body(change): Body<SandboxChange>,
) -> Result<Applied<Sandbox>> {
    if change.hook.is_some() {
        Right::Operate.require(&caller.key, "a hook")?;
    }
    let changed = service.change(move |tx, news| {
        let mut row = tx.sandbox(&name)?;
        let before = row.sleep;
        apply(tx, change, &mut row)?;
        tx.update_sandbox(&row)?;
        if row.host.is_none() && row.sleep != before {
            // As on a host, idleness starts afresh under changed rules.
            row.archive_record
                .iter_mut()
                .for_each(|archive_record| archive_record.last_use = Timestamp::now());
            tx.set_whereabouts(&row)?;
        }
        news.govern(tx, &row).map(|()| name)
    });
    let changed = changed.await?;
    let sandbox = current(&service, changed.result.clone()).await?;
    Ok(changed.with(sandbox))
}

/// Delete a sandbox, with its disk, URLs and tokens.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}", tag = "sandboxes", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(super) async fn delete_sandbox(State(service): Shared, Subject(name): Subject) -> Result<Applied<Named>> {
    let row = made(&service, name).await?;
    let find = move |tx: &Tx<'_>| {
        let row = tx.sandbox_with_id(&row.id)?;
        row.iter().try_for_each(quarantine::protect).map(|()| row)
    };
    Ok(removal::remove(&service, Cause::Order, find).await?.with(Named { name: row.name.name }))
}

/// Pause, hibernate, resume, stop or start a sandbox. Answers when it is done; repeating it is harmless.
#[utoipa::path(put, path = "/v1/sandboxes/{name}/state", tag = "sandboxes", params(("name" = String, Path)),
    request_body = StateChange, responses((status = 200, body = Sandbox), Error))]
pub(super) async fn set_state(
    State(service): Shared,
    Subject(name): Subject,
    Body(change): Body<StateChange>,
) -> Result<Json<Sandbox>> {
    let row = made(&service, name).await?;
    let request = if change.reported {
        require_external(&row).map(|()| Request::Follow(change.state))?
    } else if change.state == Goal::Stopped || row.status.state == lifecycle::State::Stopped {
        quarantine::protect(&row).map(|()| Request::Reach(change.state))?
    } else {
        Request::Reach(change.state)
    };
    // To ask would give it a host.
    match (row.status.state, change.state) {
        (lifecycle::State::Archived, Goal::Hibernated) => {}
        (lifecycle::State::Archived, Goal::Paused) => {
            return Err(Error::Conflict("an archived sandbox cannot be paused".into()));
        }
        _ => drop(placement::ask(&service, &row, request).await?),
    }
    current(&service, row.name).await.map(Json)
}

/// Show what a platform needs to start an `external` sandbox's guest.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/slot", tag = "sandboxes", params(("name" = String, Path)),
    responses((status = 200, body = SlotInfo), Error))]
pub(super) async fn get_slot(State(service): Shared, Subject(name): Subject) -> Result<Json<SlotInfo>> {
    let row = made(&service, name).await?;
    require_external(&row)?;
    slot_of(&service, &row, true).await.map(Json).ok_or(Refusal::HostUnavailable.into())
}

fn require_external(row: &SandboxRow) -> Result<()> {
    match row.spec.driver {
        Driver::External => Ok(()),
        driver => Err(Error::Conflict(format!(
            "this is for the external driver, and `{}` has {driver}",
            row.name.name
        ))),
    }
}

/// The sandbox, once its creation is over.
pub(super) async fn made(service: &Arc<Service>, name: ScopedName) -> Result<SandboxRow> {
    service.creations.wait_for(&name).await;
    service.transact(move |tx| tx.sandbox(&name)).await
}

fn search(query: &[(String, String)]) -> Result<Search> {
    let mut search = Search { limit: Some(PAGE_OF_SANDBOXES), ..Search::default() };
    for (parameter, value) in query {
        let wrong = |expected: &str| Error::Invalid(format!("`{parameter}` takes {expected}, not {value:?}"));
        match parameter.as_str() {
            "label" => search.labels.push(
                value
                    .split_once('=')
                    .map(|(key, value)| (key.into(), value.into()))
                    .ok_or(wrong("KEY=VALUE"))?,
            ),
            "state" => {
                search.state = Some(
                    serde_json::from_value(value.as_str().into())
                        .map_err(|_| wrong("a state such as paused"))?,
                )
            }
            "search" => search.part = value.to_lowercase(),
            "after" => search.after = Some(value.parse()?),
            "limit" => {
                let limit = value.parse().ok().filter(|limit| (1..=PAGE_OF_SANDBOXES).contains(limit));
                search.limit = Some(limit.ok_or(wrong(&format!("1 to {PAGE_OF_SANDBOXES}")))?);
            }
            _ => {
                return Err(Error::Invalid(
                    "the parameters are label=KEY=VALUE, state, search, after and limit".into(),
                ));
            }
        }
    }
    Ok(search)
}

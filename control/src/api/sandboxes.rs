//! Routes that make, show, change and delete sandboxes.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use axum::response::Response;
use http::StatusCode;
use porthole_config::sandbox::{Goal, Spec};
use porthole_config::{SandboxId, ScopedName};
use porthole_wire::Role;
use porthole_wire::host::{Refusal, Request};

use super::extract::{Body, Subject, Tenant};
use super::{Shared, quarantine};
use crate::error::{Error, Result};
use crate::log::{Reader, catch_up};
use crate::model::{Applied, Labels, Named, NewSandbox, Sandbox, SandboxChange, StateChange};
use crate::service::Service;
use crate::store::SandboxRow;
use crate::views;

const MAX_BINDINGS: usize = 64;
const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 256;

/// List sandboxes.
#[utoipa::path(get, path = "/v1/sandboxes", tag = "sandboxes",
    params(("label" = Option<Vec<String>>, Query, description = "KEY=VALUE; a sandbox must have each")),
    responses((status = 200, body = Vec<Sandbox>), Error))]
pub(super) async fn list_sandboxes(
    State(service): Shared,
    Tenant(tenant): Tenant,
    Query(query): Query<Vec<(String, String)>>,
) -> Result<Json<Vec<Sandbox>>> {
    let wanted = query.iter().map(|(parameter, label)| {
        label.split_once('=').filter(|_| parameter == "label").map(|(key, value)| (key.into(), value.into()))
    });
    let wanted: Vec<_> = wanted
        .collect::<Option<_>>()
        .ok_or(Error::Invalid("the only parameter is label=KEY=VALUE".into()))?;

    service.catch_up_with_host().await;
    let rows = service.transact(move |tx| tx.sandboxes(&tenant)).await?;
    let show = move |log: &Reader| {
        rows.into_iter().filter(|row| row.has_labels(&wanted)).map(|row| present(log, row)).collect()
    };
    service.log.read(show).await.map(Json)
}

/// Create a sandbox and start it. If it does not start, nothing is left of it.
#[utoipa::path(post, path = "/v1/sandboxes", tag = "sandboxes", request_body = NewSandbox,
    responses((status = "2XX", body = Applied<Sandbox>), Error))]
pub(super) async fn create_sandbox(
    State(service): Shared,
    Tenant(tenant): Tenant,
    Body(new): Body<NewSandbox>,
) -> Result<Response> {
    let NewSandbox { name, driver, image, policy, labels, env, secrets, mounts, command } = new;
    let mut row = SandboxRow::new(
        ScopedName { tenant, name },
        Spec { driver, image, command, env, mounts },
        policy,
        labels,
    );
    row.bindings = secrets;
    check(&row)?;
    let (id, name) = (row.id.clone(), row.name.clone());

    let announced = service.change(move |tx, news| {
        tx.insert_sandbox(&row)?;
        news.edge.push(views::route(tx, &row)?);
        news.govern(tx, &row)
    });
    let announced = announced.await?;
    let started = if announced.unconfirmed.contains(&Role::Host) {
        Err(Refusal::HostUnavailable)
    } else {
        service.host_link.call(&id, Request::Reach(Goal::Running)).await
    };
    if let Err(refusal) = started {
        remove(&service, name, Some(id)).await?;
        return Err(refusal.into());
    }
    Ok(announced.with(current(&service, name).await?).answer(StatusCode::CREATED))
}

/// Show a sandbox.
#[utoipa::path(get, path = "/v1/sandboxes/{name}", tag = "sandboxes", params(("name" = String, Path)),
    responses((status = 200, body = Sandbox), Error))]
pub(super) async fn get_sandbox(State(service): Shared, Subject(name): Subject) -> Result<Json<Sandbox>> {
    catch_up(&service).await;
    current(&service, name).await.map(Json)
}

/// Change a sandbox's policy, labels, variables or secrets.
#[utoipa::path(patch, path = "/v1/sandboxes/{name}", tag = "sandboxes", params(("name" = String, Path)),
    request_body = SandboxChange, responses((status = "2XX", body = Applied<Sandbox>), Error))]
pub(super) async fn change_sandbox(
    State(service): Shared,
    Subject(name): Subject,
    Body(change): Body<SandboxChange>,
) -> Result<Applied<Sandbox>> {
    service.catch_up_with_host().await;
    let changed = service.change(move |tx, news| {
        let mut row = tx.sandbox(&name)?;
        row.policy = change.policy.unwrap_or(row.policy);
        merge(&mut row.labels, change.labels);
        merge(&mut row.spec.env, change.env);
        merge(&mut row.bindings, change.secrets);
        check(&row)?;
        tx.update_sandbox(&row)?;
        news.govern(tx, &row)?;
        Ok(row)
    });
    let changed = changed.await?;
    let row = changed.result.clone();
    Ok(changed.with(service.log.read(|log| present(log, row)).await?))
}

/// Delete a sandbox, with its disk, URLs and tokens.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}", tag = "sandboxes", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(super) async fn delete_sandbox(State(service): Shared, Subject(name): Subject) -> Result<Applied<Named>> {
    Ok(remove(&service, name.clone(), None).await?.with(Named { name: name.name }))
}

/// Pause, resume, stop or start a sandbox. Answers when it is done; repeating it is harmless.
#[utoipa::path(put, path = "/v1/sandboxes/{name}/state", tag = "sandboxes", params(("name" = String, Path)),
    request_body = StateChange, responses((status = 200, body = Sandbox), Error))]
pub(super) async fn set_state(
    State(service): Shared,
    Subject(name): Subject,
    Body(change): Body<StateChange>,
) -> Result<Json<Sandbox>> {
    let row = service.transact(move |tx| tx.sandbox(&name)).await?;
    if change.state == Goal::Stopped || row.status.state == porthole_config::sandbox::State::Stopped {
        quarantine::protect(&row)?;
    }
    service.host_link.call(&row.id, Request::Reach(change.state)).await?;
    current(&service, row.name).await.map(Json)
}

async fn current(service: &Arc<Service>, name: ScopedName) -> Result<Sandbox> {
    service.catch_up_with_host().await;
    let row = service.transact(move |tx| tx.sandbox(&name)).await?;
    service.log.read(|log| present(log, row)).await
}

fn present(log: &Reader, row: SandboxRow) -> Result<Sandbox> {
    let SandboxRow { id, name, status, spec, policy, labels, created_at, is_quarantined, bindings, .. } = row;
    let traffic = log.traffic_of(&id)?;
    Ok(Sandbox {
        id,
        name: name.name,
        status,
        spec,
        policy,
        secrets: bindings,
        quarantined: is_quarantined,
        traffic,
        labels,
        created_at,
    })
}

/// With `only`, a newer sandbox of that name is left alone.
async fn remove(service: &Arc<Service>, name: ScopedName, only: Option<SandboxId>) -> Result<Applied<()>> {
    let deleted = service.change(move |tx, news| {
        let row = only.is_none().then(|| tx.sandbox(&name)).transpose()?;
        row.iter().try_for_each(quarantine::protect)?;
        let id =
            only.or(row.as_ref().map(|row| row.id.clone())).ok_or(Error::missing("sandbox", &name.name))?;
        tx.delete_sandbox(&id)?;
        news.delete(&id);
        row.iter().try_for_each(|row| news.preview_needs(tx, row, None))?;
        Ok((id, name))
    });
    let mut deleted = deleted.await?;
    let (id, name) = deleted.result.clone();
    if let Err(error) = service.log.write(move |log| log.note_deletion(&id, &name)).await {
        tracing::warn!(%error, "cannot note a deletion in the log");
    }
    if !deleted.unconfirmed.contains(&Role::Host) && !service.is_removed(&deleted.result.0).await? {
        deleted.unconfirmed.push(Role::Host);
    }
    Ok(deleted.with(()))
}

fn merge<K: Ord, V>(map: &mut BTreeMap<K, V>, changes: BTreeMap<K, Option<V>>) {
    for (key, value) in changes {
        match value {
            Some(value) => map.insert(key, value),
            None => map.remove(&key),
        };
    }
}

fn check(row: &SandboxRow) -> Result<()> {
    if row.bindings.len() > MAX_BINDINGS {
        return Err(Error::Invalid(format!("a sandbox can bind {MAX_BINDINGS} secrets")));
    }
    row.spec.check()?;
    check_labels(&row.labels)
}

fn check_labels(labels: &Labels) -> Result<()> {
    let is_fit = |text: &str| text.len() <= MAX_LABEL_BYTES && !text.contains(char::is_control);
    if labels.len() > MAX_LABELS {
        return Err(Error::Invalid(format!("a sandbox can have {MAX_LABELS} labels")));
    }
    match labels
        .iter()
        .find(|(key, value)| key.is_empty() || key.contains('=') || !is_fit(key) || !is_fit(value))
    {
        Some((key, _)) => Err(Error::Invalid(format!(
            "the label {key:?} is unfit: key and value have at most {MAX_LABEL_BYTES} bytes each and no control \
             characters, and the key is not empty and has no ="
        ))),
        None => Ok(()),
    }
}

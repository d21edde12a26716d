//! Routes that show, change and delete sandboxes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use axum::response::IntoResponse;
use futures_util::future::join_all;
use http::header::LINK;
use jiff::Timestamp;
use porthole_config::life::{self, Cause, Goal, Wakefulness};
use porthole_config::link::SlotInfo;
use porthole_config::sandbox::{Driver, Resources};
use porthole_config::{Name, Period, ScopedName};
use porthole_wire::Role;
use porthole_wire::host::{Answer, Refusal, Request};

use super::extract::{Body, Caller, Subject, Tenant};
use super::rights::Right;
use super::{Shared, quarantine};
use crate::error::{Error, Result};
use crate::log::catch_up_with;
use crate::model::{
    Applied, Labels, MAX_LABELS, Named, PAGE_OF_SANDBOXES, Sandbox, SandboxChange, StateChange,
};
use crate::service::Service;
use crate::store::{SandboxRow, Search, Tx};
use crate::{placement, removal};

const INSPECTION_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_BINDINGS: usize = 64;
const MAX_LABEL_BYTES: usize = 256;

/// List sandboxes, in the order of their names. Where there may be more, `Link` names the next page.
#[utoipa::path(get, path = "/v1/sandboxes", tag = "sandboxes",
    params(
        ("label" = Option<Vec<String>>, Query, description = "KEY=VALUE; a sandbox must have each"),
        ("state" = Option<life::State>, Query),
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
            row.stowage.iter_mut().for_each(|stowage| stowage.last_use = Timestamp::now());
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
    } else if change.state == Goal::Stopped || row.status.state == life::State::Stopped {
        quarantine::protect(&row).map(|()| Request::Reach(change.state))?
    } else {
        Request::Reach(change.state)
    };
    // To ask would give it a host.
    match (row.status.state, change.state) {
        (life::State::Archived, Goal::Hibernated) => {}
        (life::State::Archived, Goal::Paused) => {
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

pub(super) async fn current(service: &Arc<Service>, name: ScopedName) -> Result<Sandbox> {
    Ok(current_of(service, vec![name], None).await?.remove(0))
}

/// `hosts` are theirs, where the caller has just made them.
pub(super) async fn current_of(
    service: &Arc<Service>,
    names: Vec<ScopedName>,
    hosts: Option<Vec<Name>>,
) -> Result<Vec<Sandbox>> {
    let read = |names: Vec<ScopedName>| {
        service.transact(move |tx| names.iter().map(|name| tx.sandbox(name)).collect::<Result<Vec<_>>>())
    };
    let (hosts, occasion) = match hosts {
        Some(hosts) => (hosts, Occasion::Creation),
        None => {
            (read(names.clone()).await?.into_iter().filter_map(|row| row.host).collect(), Occasion::Visit)
        }
    };
    service.catch_up_with(hosts).await;
    present(service, read(names).await?, occasion).await
}

#[derive(Clone, Copy, PartialEq)]
enum Occasion {
    List,
    Visit,
    /// The log has had no time to hear of any traffic.
    Creation,
}

async fn present(service: &Arc<Service>, rows: Vec<SandboxRow>, occasion: Occasion) -> Result<Vec<Sandbox>> {
    let with_bundles = occasion != Occasion::List;
    // To ask the host about one that is on the shelf takes it off, which a list must not do.
    let ask = async |row: &SandboxRow| match row.is_shelved && !with_bundles {
        true => Default::default(),
        false => tokio::join!(inspect(service, row), slot_of(service, row, with_bundles)),
    };
    let inspected = join_all(rows.iter().map(ask)).await;
    let ids = Vec::from_iter(rows.iter().map(|row| row.id.clone()));
    let traffic = match occasion {
        Occasion::Creation => Default::default(),
        _ => service.log.read(move |log| log.traffic_of(&ids)).await?,
    };
    let present = |(row, (wakefulness, slot))| {
        let SandboxRow {
            id,
            name,
            status,
            spec,
            sleep,
            policy,
            labels,
            created_at,
            is_quarantined,
            bindings,
            host,
            host_labels,
            ..
        } = row;
        let (name, traffic, secrets, quarantined) =
            (name.name, traffic.get(&id).copied().unwrap_or_default(), bindings, is_quarantined);
        Ok(Sandbox {
            id,
            name,
            status,
            wakefulness,
            spec,
            sleep,
            host,
            host_labels,
            slot,
            policy,
            secrets,
            quarantined,
            traffic,
            labels,
            created_at,
        })
    };
    rows.into_iter().zip(inspected).map(present).collect()
}

async fn inspect(service: &Service, row: &SandboxRow) -> Wakefulness {
    if row.is_shelved {
        return Wakefulness::default();
    }
    match ask_host(service, row, Request::Inspect).await {
        Some(Answer::Wakefulness(wakefulness)) => wakefulness,
        _ => Wakefulness::default(),
    }
}

async fn slot_of(service: &Service, row: &SandboxRow, with_bundle: bool) -> Option<SlotInfo> {
    require_external(row).ok()?;
    let Answer::Slot(slot) = ask_host(service, row, Request::DescribeSlot { with_bundle }).await? else {
        return None;
    };
    Some(*slot)
}

/// `None` while the host is away: what the store knows is worth showing without it.
async fn ask_host(service: &Service, row: &SandboxRow, request: Request) -> Option<Answer> {
    let host = row.host.as_ref()?;
    let link = service.feeds.of(host, Role::Host)?.is_soon_ready().await.then(|| service.hosts.link(host))?;
    tokio::time::timeout(INSPECTION_TIMEOUT, link.call(&row.id, request)).await.ok()?.ok()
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

/// Changes the row, and checks what comes of it.
pub(super) fn apply(tx: &Tx<'_>, change: SandboxChange, row: &mut SandboxRow) -> Result<()> {
    let SandboxChange { policy, labels, env, secrets, cpus, memory, disk, sleep, hook, helper } = change;
    if let Some(size) = row.spec.resources.disk.filter(|size| disk.is_some_and(|disk| disk < *size)) {
        return Err(Error::Invalid(format!("a disk can only grow, and this one has {size}")));
    }
    if sleep
        .lifetime
        .and_then(Period::duration)
        .is_some_and(|lifetime| row.created_at + lifetime <= Timestamp::now())
    {
        return Err(Error::Invalid(
            "a lifetime counts from the sandbox's creation, and this one is already over".into(),
        ));
    }
    row.policy = policy.unwrap_or(row.policy.take());
    row.spec.resources = Resources { cpus, memory, disk }.or(row.spec.resources);
    row.sleep = sleep.over(row.sleep);
    if hook.is_some() && porthole_wire::has_one_user() {
        return Err(Error::Invalid(
            "hooks take a Porthole that runs as root: without, they would have no network".into(),
        ));
    }
    if row.sleep.archive_after != Period::Never && !row.spec.driver.runs_vm() {
        return Err(Error::Invalid("only a VM that Porthole runs can be archived".into()));
    }
    row.spec.hook = hook.or(row.spec.hook.take());
    row.spec.helper = helper.unwrap_or(row.spec.helper);
    if row.spec.driver == Driver::External && row.spec.hook.is_none() && row.sleep.has_idle_timers() {
        return Err(Error::Invalid("an external sandbox needs a hook for its timers to work".into()));
    }
    secrets
        .iter()
        .filter(|(_, stored)| stored.is_some())
        .try_for_each(|(name, _)| check_binding(tx, row, name))?;
    merge(&mut row.labels, labels);
    merge(&mut row.spec.env, env);
    merge(&mut row.bindings, secrets);
    if row.bindings.len() > MAX_BINDINGS {
        return Err(Error::Invalid(format!("a sandbox can bind {MAX_BINDINGS} secrets")));
    }
    row.spec.check()?;
    check_labels(&row.labels).and(check_labels(&row.host_labels))
}

/// With a slip in the name, the sandbox would go on using somebody else's key.
fn check_binding(tx: &Tx<'_>, row: &SandboxRow, name: &Name) -> Result<()> {
    let policy = row.policy_name().map(|policy| tx.linked(&policy)).transpose()?;
    let mut named = policy
        .iter()
        .flat_map(|policy| policy.injections())
        .flat_map(|(_, injection)| injection.setup.secrets.values());
    match named.any(|named| named == name) {
        true => Ok(()),
        false => Err(Error::Invalid(format!(
            "the sandbox's policy names no secret `{name}`, so that cannot be bound"
        ))),
    }
}

pub(super) fn merge<K: Ord, V>(map: &mut BTreeMap<K, V>, changes: BTreeMap<K, Option<V>>) {
    for (key, value) in changes {
        match value {
            Some(value) => map.insert(key, value),
            None => map.remove(&key),
        };
    }
}

pub(super) fn check_labels(labels: &Labels) -> Result<()> {
    let is_fit = |text: &str| text.len() <= MAX_LABEL_BYTES && !text.contains(char::is_control);
    if labels.len() > MAX_LABELS {
        return Err(Error::Invalid(format!("there can be {MAX_LABELS} labels")));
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

//! Creates, forks, pauses, resumes and kills sandboxes, and sets their timeouts.
//!
//! While a sandbox runs, control keeps its timeout. Once it is paused, its host's idle timers take over, because
//! traffic can wake it without control: it then pauses again when it has been idle for as long as its timeout.

use std::sync::Arc;
use std::time::Duration;

use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use porthole_api::model::{NewForks, StateChange};
use porthole_config::lifecycle::{Goal, Sleep};
use porthole_config::{Name, Period, ScopedName, Size};
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::{Call, find};
use super::describe::{self, is_running};
use super::model::{self, is_empty};
use super::state::E2b;
use super::{access_tokens, network, templates};
use crate::error::{Error, Result};
use crate::http::AuditSubjects;
use crate::http::extract::{Body, Id, OptionalBody, bad_json};
use crate::name_claims::NameClaim;
use crate::ops::sandboxes::{create, lifecycle};
use crate::ops::{labels, previews, quarantine};
use crate::random;
use crate::store::{E2bRecord, E2bSandbox, OnTimeout, SandboxRow, Tx};

const DEFAULT_TIMEOUT_SECONDS: u32 = 300;
const MAX_TIMEOUT_SECONDS: u32 = 30 * 86_400;
const MAX_RETENTION_SECONDS: u32 = 36_500 * 86_400;
const MIN_RETENTION_SECONDS: u32 = 3600;
const NAME_CHARACTERS: usize = 20;
const MAX_METADATA_BYTES: usize = 64 * 1024;
/// A timeout counts from the end of the creation. Until then, this much is added to it.
const CREATION_TIME: Duration = Duration::from_secs(600);

pub(super) async fn create(call: Call, headers: HeaderMap, Body(json): Body<Value>) -> Result<Response> {
    let new = model::NewSandbox::deserialize(&json).map_err(|error| bad_json(&error))?;
    let record = new_record(&new)?;
    let mut options = new.network.unwrap_or_default();
    // The option can stand in both places, and either can deny.
    options.allow_internet_access =
        options.allow_internet_access.into_iter().chain(new.allow_internet_access).min();
    let (wants_public, restriction) = (options.allow_public_traffic, network::restriction(options)?);

    // A repeated request gets the same name, and so finds the sandbox of the first. One with other options must not.
    let request = headers.get("idempotency-key").map(|key| format!("{} {key:?} {json}", call.key.id));
    let (leader, key, tenant) = (&call.e2b.leader, call.key.clone(), call.tenant.clone());
    let installation = Arc::clone(&leader.installation);
    let resolve = move |tx: &Tx<'_>| {
        let name = match request {
            Some(request) => name_from(access_tokens::keyed_digest(tx, &request)?.as_ref()),
            None => random_name(),
        };
        templates::resolve(tx, &installation.settings.e2b, &key, &ScopedName { tenant, name }, &new.template)
    };
    let (mut settings, is_public_by_default) = leader.queue.transact(resolve).await?;
    settings.env = new.env_vars.unwrap_or_default();
    settings.cpus = new.cpu_count.or(settings.cpus);
    settings.memory = new.memory_mib.map(mebibytes).or(settings.memory);

    let timeout = record.timeout_seconds;
    let prepare = move |tx: &Tx<'_>, row: &mut SandboxRow| {
        row.is_public = wants_public.unwrap_or(is_public_by_default);
        // A snapshot's own restriction stays, unless the caller gives another.
        row.settings.restriction = restriction.clone().or(row.settings.restriction.take());
        if labels::check(&record.metadata).is_ok() {
            row.settings.labels = record.metadata.clone();
        }
        begin(tx, row, record.clone())
    };
    let created = create::create(leader, &call.key, call.tenant.clone(), settings, prepare).await?;
    let name = created.applied.result.name;
    let body = if created.is_repeat {
        let options = model::Connection { timeout: Some(timeout), ..Default::default() };
        connect(call, Id(name.to_string()), OptionalBody(options)).await?.1.0
    } else {
        issue_tokens(&call, name.clone(), Some(timeout)).await?
    };
    Ok((StatusCode::CREATED, Extension(AuditSubjects(vec![name])), Json(body)).into_response())
}

pub(super) async fn fork(
    call: Call,
    Id(id): Id,
    OptionalBody(new): OptionalBody<model::Forks>,
) -> Result<Response> {
    let (E2bSandbox { row: parent, record }, timeout) =
        (call.sandbox(&id).await?, timeout_seconds(new.timeout)?);
    let record = E2bRecord { timeout_seconds: timeout, keys: Vec::new(), ..record };
    let names = Vec::from_iter((0..new.count.unwrap_or(1)).map(|_| random_name()));
    let forks = NewForks { names, labels: Default::default(), sleep: Default::default() };
    let policy = templates::policy_of_key(&call.e2b.leader.settings().e2b, &call.key);
    let prepare = move |tx: &Tx<'_>, row: &mut SandboxRow| {
        row.is_public = tx.sandbox_with_id(&parent.id)?.is_some_and(|parent| parent.is_public);
        row.settings.policy = policy.clone().or(row.settings.policy.take());
        begin(tx, row, record.clone())
    };
    let created = create::fork(&call.e2b.leader, parent.name, forks, prepare).await?;
    let (names, mut results) =
        (Vec::from_iter(created.applied.result.sandboxes.into_iter().map(|fork| fork.name)), Vec::new());
    for name in &names {
        results.push(json!({ "sandbox": issue_tokens(&call, name.clone(), Some(timeout)).await? }));
    }
    Ok((StatusCode::CREATED, Extension(AuditSubjects(names)), Json(results)).into_response())
}

/// Resumes the sandbox if it is paused. Never shortens the timeout of a running sandbox.
pub(super) async fn connect(
    call: Call,
    Id(id): Id,
    OptionalBody(options): OptionalBody<model::Connection>,
) -> Result<(StatusCode, Json<Value>)> {
    if options.cpu_count.is_some() || options.memory_mib.is_some() {
        return Err(Error::Invalid("change a sandbox's CPUs or memory with `porthole sandbox set`".into()));
    }
    let timeout = timeout_seconds(options.timeout)?;
    let (_lock, E2bSandbox { row, record }) = lock(&call, &id).await?;
    let was_running = is_running(&row);
    if !was_running {
        if options.memory == Some(false) {
            set_state(&call.e2b, &row, Goal::Stopped).await?;
        }
        set_state(&call.e2b, &row, Goal::Running).await?;
    }
    let keeps_timeout = was_running && !record.is_timeout_suspended && record.ends_at > after(timeout);
    let body = issue_tokens(&call, row.name.name, (!keeps_timeout).then_some(timeout)).await?;
    Ok((if was_running { StatusCode::OK } else { StatusCode::CREATED }, Json(body)))
}

/// The older SDKs' form of [`connect`].
pub(super) async fn resume(
    call: Call,
    id: Id,
    options: OptionalBody<model::Connection>,
) -> Result<impl IntoResponse> {
    connect(call, id, options).await.map(|(_, body)| (StatusCode::CREATED, body))
}

pub(super) async fn pause(
    call: Call,
    Id(id): Id,
    OptionalBody(options): OptionalBody<model::Pause>,
) -> Result<StatusCode> {
    let (_lock, sandbox) = lock(&call, &id).await?;
    if sandbox.record.is_timeout_suspended && !is_running(&sandbox.row) {
        return Err(Error::Conflict("the sandbox is already paused".into()));
    }
    suspend(&call.e2b, sandbox, options.memory.unwrap_or(true)).await.map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn kill(call: Call, Id(id): Id) -> Result<StatusCode> {
    let name = call.sandbox(&id).await?.row.name;
    lifecycle::delete(&call.e2b.leader, name).await.map(|_| StatusCode::NO_CONTENT)
}

pub(super) async fn set_timeout(
    call: Call,
    Id(id): Id,
    Body(new): Body<model::Timeout>,
) -> Result<StatusCode> {
    let (timeout, (_lock, sandbox)) = (timeout_seconds(Some(new.timeout))?, lock(&call, &id).await?);
    if !is_running(&sandbox.row) {
        return Err(Error::NotFound("the sandbox is paused; connect to it first".into()));
    }
    update(&call.e2b, &sandbox.row, move |_, sandbox| {
        restart_timeout(&mut sandbox.record, timeout);
        Ok(())
    })
    .await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn set_retention(
    call: Call,
    Id(id): Id,
    Body(new): Body<model::Retention>,
) -> Result<StatusCode> {
    let (retention, (_lock, sandbox)) =
        (check_retention(new.paused_retention_seconds)?, lock(&call, &id).await?);
    update(&call.e2b, &sandbox.row, move |_, sandbox| {
        sandbox.record.retention_seconds = retention;
        Ok(())
    })
    .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Pauses a sandbox. The caller must hold its lock.
pub(super) async fn suspend(e2b: &E2b, E2bSandbox { row, .. }: E2bSandbox, keeps_memory: bool) -> Result<()> {
    quarantine::require_released(&row)?;
    let goal = match keeps_memory {
        true if row.settings.spec.driver.runs_vm() => Goal::Hibernated,
        true => Goal::Paused,
        false => Goal::Stopped,
    };
    if is_running(&row) {
        set_state(e2b, &row, goal).await?;
    }
    let mark = |_: &Tx<'_>, E2bSandbox { record, .. }: &mut E2bSandbox| {
        (record.is_timeout_suspended, record.ends_at) = (true, Timestamp::now());
        Ok(())
    };
    update(e2b, &row, mark).await
}

/// Gives the caller its tokens for a running sandbox, and restarts the timeout if one is given.
async fn issue_tokens(call: &Call, name: Name, timeout: Option<u32>) -> Result<Value> {
    let (e2b, key) = (&call.e2b, call.key.id.clone());
    let row = e2b.leader.created_sandbox(ScopedName { tenant: call.tenant.clone(), name }).await?;
    let issue = move |tx: &Tx<'_>, sandbox: &mut E2bSandbox| {
        timeout.into_iter().for_each(|timeout| restart_timeout(&mut sandbox.record, timeout));
        let tokens =
            (access_tokens::issue(tx, sandbox, &key)?, previews::token_for_all_ports(tx, &sandbox.row)?);
        Ok((sandbox.clone(), tokens))
    };
    let (sandbox, (access_token, traffic_token)) = update(e2b, &row, issue).await?;
    let mut body = describe::details(e2b, &sandbox);
    (body["envdAccessToken"], body["trafficAccessToken"]) =
        (access_token.text.clone().into(), traffic_token.into());
    e2b.issued_tokens.add(access_token);
    Ok(body)
}

/// Changes a sandbox's record, and gives the sandbox the timers that follow from the record.
async fn update<T: Send + 'static>(
    e2b: &E2b,
    row: &SandboxRow,
    change: impl FnOnce(&Tx<'_>, &mut E2bSandbox) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (tenant, id) = (row.name.tenant.clone(), row.label.clone());
    let updated = e2b.leader.queue.apply(move |tx, changes| {
        let mut sandbox = find(tx, &tenant, &id)?;
        let (before, result) = (timers(&sandbox), change(tx, &mut sandbox)?);
        tx.put_e2b_record(&sandbox.row, &sandbox.record)?;
        // Timers that an operator has set stay, until the sandbox pauses or resumes.
        if timers(&sandbox) != before {
            sandbox.row.settings.sleep = timers(&sandbox);
            tx.update_sandbox(&sandbox.row)?;
            changes.update_sandbox(tx, &sandbox.row)?;
        }
        Ok(result)
    });
    let updated = updated.await?;
    e2b.timeout_changed.notify_one();
    Ok(updated.result)
}

fn timers(E2bSandbox { row, record }: &E2bSandbox) -> Sleep {
    let period = |seconds: Option<u32>| {
        seconds
            .filter(|_| record.is_timeout_suspended)
            .map_or(Period::Never, |seconds| Period::Seconds(seconds.into()))
    };
    let idle = period(Some(describe::idle_seconds(record)));
    let (pause_after, hibernate_after) =
        if row.settings.spec.driver.runs_vm() { (Period::Never, idle) } else { (idle, Period::Never) };
    let delete_after = period(record.retention_seconds);
    Sleep {
        pause_after,
        hibernate_after,
        delete_after,
        wake: record.resumes_on_traffic,
        ..row.settings.sleep
    }
}

/// Stores the record of a sandbox that is about to be created.
fn begin(tx: &Tx<'_>, row: &mut SandboxRow, record: E2bRecord) -> Result<()> {
    let record = E2bRecord {
        is_timeout_suspended: false,
        ends_at: after(record.timeout_seconds) + CREATION_TIME,
        ..record
    };
    // The SDKs build a preview's name from the sandbox's id. The name cannot be guessed, as a label must not be.
    row.label = row.name.name.to_string();
    for (name, value) in
        [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", &row.label), ("E2B_TEMPLATE_ID", &record.template)]
    {
        row.settings.spec.env.insert(name.parse()?, value.into());
    }
    row.settings.spec.check()?;
    tx.put_e2b_record(row, &record)?;
    row.settings.sleep = timers(&E2bSandbox { row: row.clone(), record });
    Ok(())
}

fn new_record(new: &model::NewSandbox) -> Result<E2bRecord> {
    let refuse = |reason: &str| Err(Error::Invalid(reason.into()));
    let metadata = new.metadata.clone().unwrap_or_default();
    let on_timeout = match new.auto_pause {
        Some(true) => OnTimeout::Pause { keeps_memory: new.auto_pause_memory.unwrap_or(true) },
        _ => OnTimeout::Kill,
    };
    let resumes_on_traffic = new.auto_resume.as_ref().is_some_and(|resume| resume.enabled);
    if new.timeout == Some(0) {
        return refuse("a new sandbox's timeout must be at least a second");
    } else if !is_empty(&new.volume_mounts) {
        return refuse(
            "Porthole has no volumes: keep the data in a paused sandbox or a snapshot, or write it as files",
        );
    } else if !is_empty(&new.iam) {
        return refuse(
            "Porthole issues no workload identities: add credentials with an [[inject]] table in the policy",
        );
    } else if resumes_on_traffic && on_timeout != (OnTimeout::Pause { keeps_memory: true }) {
        return refuse("autoResume needs a sandbox that pauses at its timeout, and keeps its memory");
    } else if metadata.iter().map(|(key, value)| key.len() + value.len() + 1).sum::<usize>()
        > MAX_METADATA_BYTES
    {
        return refuse(&format!("metadata can have {MAX_METADATA_BYTES} bytes"));
    }
    Ok(E2bRecord {
        template: new.template.clone(),
        metadata,
        ends_at: Timestamp::now(),
        is_timeout_suspended: false,
        timeout_seconds: timeout_seconds(new.timeout)?,
        on_timeout,
        resumes_on_traffic,
        retention_seconds: check_retention(new.paused_retention_seconds)?,
        keys: Vec::new(),
    })
}

async fn lock<'a>(call: &'a Call, id: &str) -> Result<(NameClaim<'a>, E2bSandbox)> {
    let name = call.sandbox(id).await?.row.name;
    Ok((call.e2b.locks.claim(vec![name]).await, call.sandbox(id).await?))
}

async fn set_state(e2b: &E2b, row: &SandboxRow, state: Goal) -> Result<()> {
    lifecycle::set_state(&e2b.leader, row.name.clone(), StateChange { state, reported: false })
        .await
        .map(drop)
}

fn restart_timeout(record: &mut E2bRecord, seconds: u32) {
    (record.is_timeout_suspended, record.timeout_seconds, record.ends_at) = (false, seconds, after(seconds));
}

fn timeout_seconds(given: Option<u32>) -> Result<u32> {
    match given.unwrap_or(DEFAULT_TIMEOUT_SECONDS) {
        seconds @ ..=MAX_TIMEOUT_SECONDS => Ok(seconds),
        _ => Err(Error::Invalid(format!("a timeout can be up to {MAX_TIMEOUT_SECONDS} seconds"))),
    }
}

fn check_retention(seconds: Option<u32>) -> Result<Option<u32>> {
    match seconds {
        None | Some(MIN_RETENTION_SECONDS..=MAX_RETENTION_SECONDS) => Ok(seconds),
        _ => Err(Error::Invalid("a paused sandbox can be kept for 1 hour to 100 years".into())),
    }
}

fn after(seconds: u32) -> Timestamp {
    Timestamp::now() + Duration::from_secs(seconds.into())
}

fn mebibytes(count: u32) -> Size {
    Size(u64::from(count) << 20)
}

fn random_name() -> Name {
    name_from(&random::bytes::<NAME_CHARACTERS>())
}

fn name_from(bytes: &[u8]) -> Name {
    format!("e2b-{}", random::base32(&bytes[..NAME_CHARACTERS])).parse().expect("this is what a name is")
}

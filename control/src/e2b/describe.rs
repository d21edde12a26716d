//! Shows and lists sandboxes, and measures what they use, in E2B's terms.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::response::{AppendHeaders, IntoResponse, Response};
use jiff::Timestamp;
use porthole_config::lifecycle::State;
use porthole_config::sandbox::DEFAULT_PROCESS_MEMORY;
use porthole_wire::helper::{Job, Task, Usage};
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::Call;
use super::state::E2b;
use crate::error::{Error, Result};
use crate::http::extract::{Id, Parameters};
use crate::ops::guest::job;
use crate::store::{E2bCursor, E2bRecord, E2bSandbox, OnTimeout, SandboxRow};

/// The version of E2B's guest agent whose features are served. The SDKs choose their requests by it.
const ENVD_VERSION: &str = "0.6.4";
pub(super) const NEXT_TOKEN: &str = "x-next-token";
pub(super) const MAX_PAGE: usize = 100;
const MIN_IDLE_SECONDS: u32 = 300;
const SANDBOXES_PER_QUERY: u32 = 200;
/// A caller's "now" is earlier than the measurement, and its range is still meant to include that.
const METRICS_SLACK_SECONDS: i64 = 5;

pub(super) fn is_running(row: &SandboxRow) -> bool {
    matches!(
        row.status.state,
        State::Starting
            | State::Running
            | State::Resuming
            | State::Restoring
            | State::Snapshotting
            | State::Moving
    )
}

/// The idle time after which a sandbox that traffic has woken pauses again.
pub(super) fn idle_seconds(record: &E2bRecord) -> u32 {
    record.timeout_seconds.max(MIN_IDLE_SECONDS)
}

/// Has the fields of each of E2B's three descriptions of a sandbox, but no token.
pub(super) fn details(e2b: &E2b, E2bSandbox { row, record }: &E2bSandbox) -> Value {
    let (resources, limits) = (row.settings.spec.resources, row.status.limits.unwrap_or_default());
    let restriction = row.settings.restriction.as_deref().cloned().unwrap_or_default();
    let allowed = restriction.allow_hosts.iter().map(ToString::to_string);
    let allowed = Vec::from_iter(allowed.chain(restriction.allow_cidrs.iter().map(ToString::to_string)));
    let retention = record.retention_seconds.map(|seconds| Duration::from_secs(seconds.into()));
    let after_idling = Timestamp::now() + Duration::from_secs(idle_seconds(record).into());
    json!({
        "sandboxID": row.label,
        "templateID": record.template,
        "alias": record.template,
        "clientID": "porthole",
        "envdVersion": ENVD_VERSION,
        "domain": e2b.leader.settings().edge.domain_with_port(),
        "state": state_name(row),
        "startedAt": row.created_at,
        "endAt": if is_running(row) && record.is_timeout_suspended { after_idling } else { record.ends_at },
        "cpuCount": resources.cpus.unwrap_or(1),
        "memoryMB": resources.memory.or(limits.memory).unwrap_or(DEFAULT_PROCESS_MEMORY).0 >> 20,
        "diskSizeMB": resources.disk.max(limits.disk).map_or(0, |size| size.0 >> 20),
        "metadata": record.metadata,
        "pausedRetentionSeconds": record.retention_seconds,
        "expiresAt": retention.filter(|_| !is_running(row)).map(|retention| record.ends_at + retention),
        "allowInternetAccess": !restriction.denies_all(),
        "network": { "allowPublicTraffic": row.is_public, "allowOut": allowed, "denyOut": restriction.deny },
        "lifecycle": {
            "autoResume": record.resumes_on_traffic,
            "onTimeout": if record.on_timeout == OnTimeout::Kill { "kill" } else { "pause" },
        },
    })
}

fn state_name(row: &SandboxRow) -> &'static str {
    if is_running(row) { "running" } else { "paused" }
}

pub(super) async fn show(call: Call, Id(id): Id) -> Result<Json<Value>> {
    Ok(Json(details(&call.e2b, &call.sandbox(&id).await?)))
}

#[derive(Default)]
struct Search {
    metadata: BTreeMap<String, String>,
    states: Vec<String>,
    template: Option<String>,
    started_after: Option<Timestamp>,
    is_ascending: bool,
    after: Option<E2bCursor>,
    limit: Option<usize>,
}

impl Search {
    /// `state` may be repeated, which a struct cannot take.
    fn parse(parameters: Vec<(String, String)>) -> Result<Self> {
        let mut search = Self::default();
        for (name, value) in parameters {
            let invalid = || Error::Invalid(format!("{value:?} is not a valid `{name}`"));
            match &*name {
                "metadata" => search.metadata = parse_metadata(&value),
                "state" => search.states.extend(value.split(',').map(String::from)),
                "template" => search.template = Some(value),
                "startedAfter" => search.started_after = Some(value.parse().map_err(|_| invalid())?),
                "order" => search.is_ascending = value == "asc",
                "limit" => {
                    search.limit = Some(value.parse().ok().filter(|limit| *limit > 0).ok_or_else(invalid)?)
                }
                "nextToken" => {
                    let cursor =
                        value.split_once('.').and_then(|(time, id)| Some((time.parse().ok()?, id.into())));
                    search.after = Some(cursor.ok_or_else(invalid)?);
                }
                _ => {}
            }
        }
        Ok(search)
    }

    fn matches(&self, E2bSandbox { row, record }: &E2bSandbox) -> bool {
        self.metadata.iter().all(|(key, value)| record.metadata.get(key) == Some(value))
            && (self.states.is_empty() || self.states.iter().any(|state| state == state_name(row)))
            && self.template.as_ref().is_none_or(|template| *template == record.template)
            && self.started_after.is_none_or(|time| row.created_at >= time)
    }
}

/// A query string, whose names and values the SDKs have percent-encoded once more.
fn parse_metadata(text: &str) -> BTreeMap<String, String> {
    let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    form_urlencoded::parse(text.as_bytes()).map(|(key, value)| (decode(&key), decode(&value))).collect()
}

pub(super) async fn list(
    call: Call,
    Parameters(query): Parameters<Vec<(String, String)>>,
) -> Result<Response> {
    let search = Search::parse(query)?;
    let limit = search.limit.unwrap_or(MAX_PAGE).min(MAX_PAGE);
    let mut found = find(&call, &search, limit + 1).await?;
    let next = (found.len() > limit).then(|| found[limit - 1].cursor());
    found.truncate(limit);
    let page = Vec::from_iter(found.iter().map(|sandbox| details(&call.e2b, sandbox)));
    Ok((AppendHeaders(next.map(|(time, id)| (NEXT_TOKEN, format!("{time}.{id}")))), Json(page))
        .into_response())
}

/// The older SDKs' list, which has no pages.
pub(super) async fn list_running(
    call: Call,
    Parameters(query): Parameters<Vec<(String, String)>>,
) -> Result<Json<Value>> {
    let search = Search { states: vec!["running".into()], ..Search::parse(query)? };
    Ok(Json(
        find(&call, &search, usize::MAX).await?.iter().map(|sandbox| details(&call.e2b, sandbox)).collect(),
    ))
}

/// Reads in short transactions, so that a long search does not hold up the store.
async fn find(call: &Call, search: &Search, limit: usize) -> Result<Vec<E2bSandbox>> {
    let (leader, is_ascending) = (&call.e2b.leader, search.is_ascending);
    leader.hosts.watchers.await_statuses_unless_cluster().await;
    let first = (if is_ascending { 0 } else { i64::MAX }, String::new());
    let (mut found, mut next) = (Vec::new(), Some(search.after.clone().unwrap_or(first)));
    while let Some(after) = next.filter(|_| found.len() < limit) {
        let tenant = call.tenant.clone();
        let page = leader
            .queue
            .read(move |tx| tx.e2b_sandboxes(&tenant, &after, is_ascending, SANDBOXES_PER_QUERY))
            .await?;
        next = page.last().map(E2bSandbox::cursor);
        found.extend(page.into_iter().filter(|sandbox| search.matches(sandbox)));
    }
    Ok(found)
}

/// Seconds since the Unix epoch.
#[derive(Deserialize)]
pub(super) struct Range {
    start: Option<i64>,
    end: Option<i64>,
}

/// No history is kept: this measures now, if the range includes now and the sandbox is running.
pub(super) async fn metrics(
    call: Call,
    Id(id): Id,
    Parameters(range): Parameters<Range>,
) -> Result<Json<Vec<Value>>> {
    let (row, now) = (call.sandbox(&id).await?.row, Timestamp::now());
    if !is_running(&row)
        || range.start.is_some_and(|start| start > now.as_second() + METRICS_SLACK_SECONDS)
        || range.end.is_some_and(|end| end < now.as_second() - METRICS_SLACK_SECONDS)
    {
        return Ok(Json(Vec::new()));
    }
    let usage: Usage =
        job::start(&call.e2b.leader, row.name, Job::new(Task::Usage)).await?.0.answer().await?;
    let cpus = row.settings.spec.resources.cpus.map_or(usage.cpus, u32::from).max(1);
    let memory_limit = row.status.limits.and_then(|limits| limits.memory);
    Ok(Json(vec![json!({
        "timestamp": now,
        "timestampUnix": now.as_second(),
        "cpuCount": cpus,
        "cpuUsedPct": (f64::from(usage.cpu_percent) / f64::from(cpus)).min(100.0),
        "memUsed": usage.memory_used,
        "memCache": usage.memory_cached,
        "memTotal": memory_limit.map_or(usage.memory_total, |limit| limit.0),
        "diskUsed": usage.disk_used,
        "diskTotal": usage.disk_total,
    })]))
}

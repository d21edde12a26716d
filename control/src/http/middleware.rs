//! The phases of every API call: admit, authenticate, authorise, write the audit entry, run the handler, finish the entry.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::MethodRouter;
use futures_util::future::Shared;
use futures_util::{FutureExt, StreamExt, stream};
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method};
use http_body_util::BodyExt;
use porthole_api::model::TENANT_HEADER;
use porthole_config::{Name, Secret};
use porthole_runtime::{drain, metrics};
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use super::connections::Connection;
use super::responses::JSON_LINES;
use super::rule::{Effect, Rule};
use crate::auth::call_rates::CallRates;
use crate::auth::revocation;
use crate::auth::rights::{Caller, Right};
use crate::disk_reserve::DiskReserve;
use crate::error::{Error, Result};
use crate::leader::Leader;
use crate::store::{ApiKeyRow, AuditNote, Durability, KeyDigest, KnownKey, Tx};
use crate::watch::ChangeSet;
use crate::write_queue::{LaneKey, WriteQueue, pace};

/// The response header that holds the id of a call's audit entry.
pub(crate) const REQUEST_ID: &str = "porthole-request-id";
const MAX_RECORDED_PATH: usize = 512;
/// The longest wait for each chunk of a request's body.
pub(super) const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// A call counts as slow after this long. A draining control keeps accepting calls while a slow call runs, because
/// its successor cannot take over the store until the slow call ends, and new calls would have to wait.
pub(super) const SLOW_CALL: Duration = Duration::from_secs(1);

/// Tracks the calls whose responses have not begun, and which may therefore still need the store.
#[derive(Clone, Default)]
pub(super) struct Calls {
    pub(super) all: TaskTracker,
    pub(super) slow: TaskTracker,
}

/// The state of [`guard`] for one route.
struct RouteGuard {
    rule: Rule,
    queue: Arc<WriteQueue>,
    reserve: DiskReserve,
    rates: Arc<CallRates>,
    calls: Calls,
}

/// Puts routes behind authentication, authorisation and the audit log.
pub(crate) struct Guards<'a> {
    pub(super) leader: &'a Leader,
    pub(super) calls: &'a Calls,
}

impl Guards<'_> {
    pub(crate) fn protect<S: Clone + Send + Sync + 'static>(
        &self,
        rule: Rule,
        route: MethodRouter<S>,
    ) -> MethodRouter<S> {
        let (queue, reserve) = (Arc::clone(&self.leader.queue), self.leader.reserve.clone());
        let state = Arc::new(RouteGuard {
            rule,
            queue,
            reserve,
            rates: Arc::clone(&self.leader.call_rates),
            calls: self.calls.clone(),
        });
        route.route_layer(from_fn_with_state(state, guard))
    }
}

/// In a request's extensions: the key that an outer layer has found in another form than a bearer token.
#[derive(Clone)]
pub(crate) struct PresentedKey(pub(crate) KeyDigest);

/// In a response's extensions: the names of what the call has changed, for its audit entry.
#[derive(Clone)]
pub(crate) struct AuditSubjects(pub(crate) Vec<Name>);

/// Wraps every response, including errors: records the metric, and closes the connection if the process is draining.
pub(super) async fn observe(request: Request, next: Next) -> Response {
    let began = Instant::now();
    let mut response = next.run(request).await;
    metrics::API.time(metrics::status_class(response.status().as_u16()), began.elapsed());
    if drain::is_draining() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// Wraps each authenticated route.
async fn guard(State(guard): State<Arc<RouteGuard>>, request: Request, next: Next) -> Result<Response> {
    // The call runs in its own task, so that a client's disconnect cannot cancel an operation halfway.
    let call = guard.calls.all.clone().spawn(async move {
        let mark_as_slow = async {
            sleep(SLOW_CALL).await;
            let _slow = guard.calls.slow.token();
            std::future::pending().await
        };
        tokio::select! {
            response = call(&guard, request, next) => response,
            never = mark_as_slow => never,
        }
    });
    call.await.map_err(anyhow::Error::new)?
}

async fn call(guard: &RouteGuard, mut request: Request, next: Next) -> Result<Response> {
    let connection: Connection = request.extensions_mut().remove().context("a call has no connection")?;
    let presented = request.extensions_mut().remove().map(|PresentedKey(digest)| digest);
    let digest = presented.or_else(|| bearer(request.headers())).ok_or(Error::Unauthorized)?;
    let revoked = revocation::revoked(&digest);
    let Some(KnownKey { row: key, calls_per_second }) = guard.queue.api_key(&digest).await? else {
        connection.note_bad_key();
        return Err(Error::Unauthorized);
    };
    let tenant = key.tenant.clone();
    if let Some((tenant, rate)) = tenant.as_ref().zip(calls_per_second).filter(|_| !guard.rule.is_urgent) {
        guard.rates.admit(tenant, rate, Instant::now())?;
    }
    let lane =
        if guard.rule.is_urgent { LaneKey::UrgentCalls(tenant, key.role) } else { LaneKey::Calls(tenant) };
    let (lane, busy) = (guard.queue.lanes.admit(lane)?, connection.begin_call());
    connection.count_against(&key.id)?;
    let response = lane.run(admitted_call(guard, (key, digest), revoked.shared(), request, next)).await?;
    // The connection is busy for as long as the body lives. `map_err` holds the guard, and keeps the body's length.
    Ok(response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _ = &busy;
            error
        }))
    }))
}

async fn admitted_call(
    guard: &RouteGuard,
    (key, digest): (ApiKeyRow, KeyDigest),
    revoked: Shared<impl Future<Output = ()> + Send + 'static>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let caller = authorise(guard, key, request.headers().get(TENANT_HEADER).cloned()).await?;
    let (method, path) =
        (request.method().clone(), request.uri().path().chars().take(MAX_RECORDED_PATH).collect());
    let entry = begin_audit(guard, caller.clone(), digest, method, path).await?;

    let chunk_timeout = if guard.rule.has_body_timeout { BODY_TIMEOUT } else { Duration::MAX };
    request = request.map(|body| limit_body(body, chunk_timeout, revoked.clone()));
    request.extensions_mut().insert(caller);

    let mut response = if entry.is_some() { next.run(request).await } else { pace(next.run(request)).await };
    if let Some(entry) = entry {
        let mut subjects =
            response.extensions_mut().remove().map(|AuditSubjects(names)| names).unwrap_or_default();
        if guard.rule.audits_response {
            (response, subjects) = with_subjects(response).await?;
        }
        let (status, note) = (response.status().as_u16(), response.extensions_mut().remove::<AuditNote>());
        let finish = move |tx: &Tx<'_>, _: &mut ChangeSet| {
            tx.finish_audit(entry, status, &subjects)?;
            note.iter().try_for_each(|note| tx.annotate_audit(entry, note))
        };
        if let Err(error) = guard.queue.commit_as(Durability::Deferred, finish).await {
            tracing::warn!(%error, "cannot record how a change ended");
        }
        response.headers_mut().insert(REQUEST_ID, entry.into());
    } else if revoked.clone().now_or_never().is_some() {
        // The read may have waited, and seen what came after the revocation.
        return Err(Error::Unauthorized);
    }
    if response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == JSON_LINES) {
        response = response.map(|body| Body::from_stream(body.into_data_stream().take_until(revoked)));
    } else if response.body().size_hint().exact().is_none() {
        // A download must fail, since a clean end would pass for the whole file.
        response = response.map(|body| limit_body(body, Duration::MAX, revoked));
    }
    Ok(response)
}

/// `named` is the tenant that the request names.
async fn authorise(guard: &RouteGuard, key: ApiKeyRow, named: Option<HeaderValue>) -> Result<Caller> {
    let named = named.map(|name| String::from_utf8_lossy(name.as_bytes()).parse::<Name>()).transpose()?;
    if let Some(other) = named.clone().filter(|_| named != key.tenant) {
        Right::ReadAllTenants.require(&key, "naming another tenant")?;
        guard.queue.read(move |tx| tx.require_tenant(&other)).await?;
    }
    let caller = Caller { tenant: named.or(key.tenant.clone()), key };
    guard.rule.right.require(&caller.key, "this")?;
    if guard.rule.covers_all_tenants && caller.tenant.is_some() {
        return Err(Error::Invalid("a backup is of all tenants together, so name none".into()));
    }
    Ok(caller)
}

/// Returns the id of the call's audit entry, unless the call only reads.
async fn begin_audit(
    guard: &RouteGuard,
    Caller { key, tenant }: Caller,
    digest: KeyDigest,
    method: Method,
    path: String,
) -> Result<Option<i64>> {
    match guard.rule.effect {
        Effect::Read => return Ok(None),
        Effect::Cleanup => guard.reserve.make_room(),
        Effect::Change if guard.reserve.has_room() => {}
        Effect::Change => return Err(Error::DiskFull),
    }
    let tenant = match guard.rule.right {
        Right::Operate => None,
        Right::Administer => key.tenant.clone(),
        _ => Some(tenant.unwrap_or_else(Name::default_tenant)),
    };
    let begin = move |tx: &Tx<'_>, _: &mut ChangeSet| match tx.shared.api_key(&digest) {
        // The key's revocation has overtaken this call.
        Some(None) => Err(Error::Unauthorized),
        _ => tx.begin_audit(&key, tenant.as_ref(), method.as_str(), &path).map(Some),
    };
    guard.queue.commit_as(Durability::Deferred, begin).await
}

/// Fails a body if it stalls or its key is revoked. Otherwise a caller could delay a body, and act long
/// after its key had been revoked.
fn limit_body(body: Body, chunk_timeout: Duration, revoked: impl Future + Send + Unpin + 'static) -> Body {
    let state = (body.into_data_stream(), revoked);
    Body::from_stream(stream::try_unfold(state, move |(mut chunks, mut revoked)| async move {
        let chunk = tokio::select! {
            biased;
            _ = &mut revoked => anyhow::bail!("the key has been revoked"),
            chunk = timeout(chunk_timeout, chunks.next()) => chunk?.transpose()?,
        };
        Ok(chunk.map(|chunk| (chunk, (chunks, revoked))))
    }))
}

fn bearer(headers: &HeaderMap) -> Option<KeyDigest> {
    let (scheme, key) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| KeyDigest::of(&Secret::new(key.trim().into())))
}

/// Buffers a response, and extracts the names of the objects in it for the audit entry.
async fn with_subjects(response: Response) -> Result<(Response, Vec<Name>)> {
    let (head, body) = response.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.map_err(anyhow::Error::new)?;
    let json: Value = serde_json::from_slice(&body).unwrap_or_default();
    let items = json["sandboxes"].as_array().map_or(std::slice::from_ref(&json), Vec::as_slice);
    let names = items.iter().filter_map(|item| item.get("name").unwrap_or(item).as_str()?.parse().ok());
    Ok((Response::from_parts(head, body.into()), names.collect()))
}

//! What every call goes through: authenticate, authorise, record, run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use axum::body::Body;
use axum::extract::{MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{FutureExt, StreamExt, stream};
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method};
use http_body_util::BodyExt;
use porthole_api::model::TENANT_HEADER;
use porthole_config::{Name, Secret};
use porthole_runtime::{drain, metrics};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::Shared;
use super::extract::{Caller, Tenant};
use super::rights::{Right, is_relief, only_reads};
use crate::connections::Connection;
use crate::error::{Error, Result};
use crate::news::News;
use crate::revocation;
use crate::server::SLOW_CALL;
use crate::service::Service;
use crate::store::{Durability, Tx};

const MAX_RECORDED_PATH: usize = 512;
/// For each part of a body, other than the input of `exec`.
pub(super) const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// Around every answer, refusals too.
pub(super) async fn observe(request: Request, next: Next) -> Response {
    let began = Instant::now();
    let mut response = next.run(request).await;
    metrics::API.time(metrics::class_of(response.status().as_u16()), began.elapsed());
    if drain::is_draining() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

pub(super) async fn admit(
    State(service): Shared,
    route: MatchedPath,
    request: Request,
    next: Next,
) -> Result<Response> {
    // In a task of its own, so that a client that hangs up leaves nothing half done.
    let call = service.calls.clone().spawn(async move {
        let mark_as_slow = async {
            sleep(SLOW_CALL).await;
            let _slow = service.slow_calls.token();
            std::future::pending().await
        };
        tokio::select! {
            response = call(Arc::clone(&service), route, request, next) => response,
            never = mark_as_slow => never,
        }
    });
    call.await.map_err(anyhow::Error::new)?
}

async fn call(
    service: Arc<Service>,
    route: MatchedPath,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let connection: Connection = request.extensions_mut().remove().context("a call has no connection")?;
    let secret = bearer(request.headers()).ok_or(Error::Unauthorized)?;
    let (busy, revoked) = (connection.begin_call(), revocation::of(&secret).shared());
    let (Caller { key, tenant }, entry) =
        let_in(&service, connection, secret, route.clone(), &request).await?;
    let method = request.method().clone();
    let time_limit = if route.as_str().ends_with("/exec") { Duration::MAX } else { BODY_TIMEOUT };
    request = request.map(|body| guarded(body, time_limit, revoked.clone()));
    request.extensions_mut().insert(Tenant(tenant.clone().unwrap_or_else(Name::default_tenant)));
    request.extensions_mut().insert(Caller { key, tenant });

    let mut response = next.run(request).await;
    if let Some(entry) = entry {
        let mut subjects = Vec::new();
        if method == Method::POST && (!route.as_str().contains('{') || route.as_str().ends_with("/forks")) {
            (response, subjects) = with_subjects(response).await?;
        }
        let status = response.status().as_u16();
        let finish = service
            .commit_as(Durability::WithTheNext, move |tx, _| tx.finish_audit(entry, status, &subjects));
        if let Err(error) = finish.await {
            tracing::warn!(%error, "cannot record how a change ended");
        }
        response.headers_mut().insert("porthole-request-id", entry.into());
    }
    if response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == "application/x-ndjson") {
        response = response.map(|body| Body::from_stream(body.into_data_stream().take_until(revoked)));
    }
    // The connection is busy for as long as the body lives. `map_err` holds the guard, and keeps the body's length.
    Ok(response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _ = &busy;
            error
        }))
    }))
}

/// For a change, also returns the id of its entry in the audit.
fn let_in(
    service: &Arc<Service>,
    connection: Connection,
    secret: Secret,
    route: MatchedPath,
    request: &Request,
) -> impl Future<Output = Result<(Caller, Option<i64>)>> + use<> {
    let (service, method, headers) = (Arc::clone(service), request.method().clone(), request.headers());
    let named = headers.get(TENANT_HEADER).cloned();
    let path = String::from_iter(request.uri().path().chars().take(MAX_RECORDED_PATH));
    let shared = Arc::clone(&service);
    let check = move |tx: &Tx<'_>, _: &mut News| {
        let key =
            tx.api_key(&secret)?.ok_or(Error::Unauthorized).inspect_err(|_| connection.note_bad_key())?;
        connection.count_against(&key.id)?;
        let named = named.map(|name| String::from_utf8_lossy(name.as_bytes()).parse::<Name>()).transpose()?;
        if named.is_some() && named != key.tenant {
            Right::Survey.require(&key, "naming another tenant")?;
            named.iter().try_for_each(|name| tx.require_tenant(name))?;
        }
        let (route, caller) = (route.as_str(), Caller { tenant: named.or(key.tenant.clone()), key });
        let right = Right::to_call(&method, route);
        right.require(&caller.key, "this")?;
        if route == "/v1/backup" && caller.tenant.is_some() {
            return Err(Error::Invalid("a backup is of all tenants together, so name none".into()));
        }
        // A backup changes nothing, but whoever has one has every secret.
        if only_reads(&method, route) && route != "/v1/backup" {
            return Ok((caller, None));
        } else if is_relief(&method, route) {
            service.space.make_room();
        } else if !service.space.has_room() {
            return Err(Error::DiskFull);
        }
        let tenant = match right {
            Right::Operate => None,
            Right::Administer => caller.key.tenant.clone(),
            _ => Some(caller.tenant.clone().unwrap_or_else(Name::default_tenant)),
        };
        let entry = tx.begin_audit(&caller.key, tenant.as_ref(), method.as_str(), &path)?;
        Ok((caller, Some(entry)))
    };
    async move { shared.commit_as(Durability::WithTheNext, check).await.map(|(admitted, _)| admitted) }
}

/// Or a caller could hold a body back, and act with a key long after that was revoked.
fn guarded(body: Body, time_limit: Duration, revoked: impl Future + Send + Unpin + 'static) -> Body {
    Body::from_stream(stream::try_unfold(
        (body.into_data_stream(), revoked),
        move |(mut chunks, mut revoked)| async move {
            let chunk = tokio::select! {
                biased;
                _ = &mut revoked => anyhow::bail!("the key has been revoked"),
                chunk = timeout(time_limit, chunks.next()) => chunk?.transpose()?,
            };
            Ok(chunk.map(|chunk| (chunk, (chunks, revoked))))
        },
    ))
}

fn bearer(headers: &HeaderMap) -> Option<Secret> {
    let (scheme, key) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| Secret::new(key.trim().into()))
}

/// The names of what an answer is about.
async fn with_subjects(response: Response) -> Result<(Response, Vec<Name>)> {
    let (head, body) = response.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.map_err(anyhow::Error::new)?;
    let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
    let things = answer["sandboxes"].as_array().map_or(std::slice::from_ref(&answer), Vec::as_slice);
    let names = things.iter().filter_map(|thing| thing.get("name").unwrap_or(thing).as_str()?.parse().ok());
    Ok((Response::from_parts(head, body.into()), names.collect()))
}

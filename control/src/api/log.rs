//! Routes for the log of what sandboxes tried, and for their traffic.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use futures_util::StreamExt;
use http::header::CONTENT_TYPE;
use jiff::Timestamp;
use porthole_api::json_stream::line;
use porthole_api::model::{LogEntry, LogQuery, Remedy, Usage};
use porthole_config::log::Entry;
use porthole_config::{Host, HostPattern, Period, ScopedName, policy};

use super::Shared;
use super::extract::{Number, Parameters, Tenant};
use crate::error::{Error, Result};
use crate::log::{Filter, catch_up};
use crate::service::Service;

/// Search or follow the log, oldest first, an entry a line.
#[utoipa::path(get, path = "/v1/log", tag = "log", params(LogQuery),
    responses((status = 200, body = LogEntry, content_type = "application/x-ndjson"), Error))]
pub(super) async fn read_log(
    State(service): Shared,
    Tenant(tenant): Tenant,
    Parameters(query): Parameters<LogQuery>,
) -> Result<impl IntoResponse> {
    let LogQuery { sandbox, host, secret, verdict, since, after, last, follow } = query;
    let (host, since) =
        (host.as_deref().map(canonical).transpose()?, since.as_deref().map(moment).transpose()?);
    catch_up(&service).await;
    let scope = match sandbox {
        Some(name) => of_sandbox(&service, ScopedName { tenant, name }).await?,
        None => Filter { tenant: Some(tenant), ..Filter::default() },
    };
    let filter = Arc::new(Filter { host, secret, verdict, since, ..scope });

    let bounds = service.log.read({
        let filter = Arc::clone(&filter);
        move |log| Ok((last.map_or(Ok(0), |last| log.before_last(&filter, last))?, log.latest_id()?))
    });
    let (start, end) = bounds.await?;
    let released = if follow { service.released.clone() } else { Default::default() }.cancelled_owned();
    let pages = futures_util::stream::try_unfold(start.max(after.unwrap_or(0)), move |after| {
        let (service, filter) = (Arc::clone(&service), Arc::clone(&filter));
        async move {
            let (mut after, mut batches) = (after, service.collection.stored.subscribe());
            while follow || after < end {
                let filter = Arc::clone(&filter);
                let (page, next) = service.log.read(move |log| log.page(&filter, after)).await?;
                if !page.is_empty() {
                    return Ok::<_, Error>(Some((page.iter().map(line).collect::<Vec<_>>().concat(), next)));
                } else if !follow || batches.changed().await.is_err() {
                    break;
                }
                after = next;
            }
            Ok(None)
        }
    });
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(pages.take_until(released))))
}

/// Offer the rule that would allow what an entry was denied.
#[utoipa::path(get, path = "/v1/log/{number}/rule", tag = "log", params(("number" = i64, Path, description = "The entry's id")),
    responses((status = 200, body = Remedy), Error))]
pub(super) async fn get_remedy(
    State(service): Shared,
    Tenant(tenant): Tenant,
    Number(id): Number<i64>,
) -> Result<Json<Remedy>> {
    let filter = Filter { id: Some(id), tenant: Some(tenant), ..Filter::default() };
    let (mut found, _) = service.log.read(move |log| log.page(&filter, 0)).await?;
    let Entry { policy, event, .. } =
        found.pop().ok_or(Error::NotFound(format!("the log has no entry {id}")))?.entry;
    let rule = match policy {
        Some(_) => policy::suggest_rule(&event),
        None => Err("the sandbox had no policy: give it one with `porthole sandbox set --policy`".into()),
    };
    Ok(Json(Remedy { policy, reason: rule.clone().err(), rule: rule.ok() }))
}

/// List the bytes that each sandbox has exchanged with the outside. Deleted ones stay for 90 days.
#[utoipa::path(get, path = "/v1/usage", tag = "log", responses((status = 200, body = Vec<Usage>), Error))]
pub(super) async fn list_usage(State(service): Shared, Tenant(tenant): Tenant) -> Result<Json<Vec<Usage>>> {
    catch_up(&service).await;
    service.log.read(move |log| log.usage(&tenant)).await.map(Json)
}

/// The entries of the sandbox that has this name, or else of all that have had it.
pub(super) async fn of_sandbox(service: &Arc<Service>, name: ScopedName) -> Result<Filter> {
    let filter =
        Filter { tenant: Some(name.tenant.clone()), sandbox: Some(name.name.clone()), ..Filter::default() };
    match service.transact(move |tx| tx.sandbox(&name)).await {
        Ok(row) => Ok(Filter { sandbox_id: Some(row.id), ..filter }),
        Err(missing) => {
            service
                .log
                .read(|log| if log.before_last(&filter, 0)? > 0 { Ok(filter) } else { Err(missing) })
                .await
        }
    }
}

fn canonical(host: &str) -> Result<String> {
    Ok(host
        .parse::<Host>()
        .map(|host| host.to_string())
        .or_else(|_| host.parse::<HostPattern>().map(|host| host.to_string()))?)
}

fn moment(text: &str) -> Result<Timestamp> {
    let ago = || Timestamp::now().checked_sub(text.parse::<Period>().ok()?.duration()?).ok();
    let day = || format!("{text}T00:00:00Z").parse().ok();
    text.parse().ok().or_else(ago).or_else(day).ok_or_else(|| {
        Error::Invalid(format!(
            "{text:?} is not a time: write one such as 15m, 2026-01-31 or 2026-01-31T12:00:00Z"
        ))
    })
}

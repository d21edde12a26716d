//! The route for the events of sandboxes' lives.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use porthole_api::json_stream::line;
use porthole_api::model::{Event, EventQuery};

use super::Shared;
use super::extract::{Parameters, Tenant};
use crate::error::{Error, Result};

/// Read or follow events, oldest first, one a line.
#[utoipa::path(get, path = "/v1/events", tag = "sandboxes", params(EventQuery),
    responses((status = 200, body = Event, content_type = "application/x-ndjson"), Error))]
pub(super) async fn read_events(
    State(service): Shared,
    Tenant(tenant): Tenant,
    Parameters(EventQuery { sandbox, after, follow }): Parameters<EventQuery>,
) -> Result<impl IntoResponse> {
    service.catch_up_with_only_host().await;
    let (writes, released) = (service.writes.subscribe(), service.released.clone().cancelled_owned());
    let page = move |after| {
        let (service, tenant, sandbox) = (Arc::clone(&service), tenant.clone(), sandbox.clone());
        async move {
            let (events, next) =
                service.transact(move |tx| tx.events(&tenant, sandbox.as_ref(), after)).await?;
            Ok::<_, Error>((events.iter().map(line).collect::<Vec<_>>().concat(), next))
        }
    };
    // Read before the answer begins, which could then no longer be a refusal.
    let (first, next) = page(after).await?;
    let rest = stream::try_unfold((next, writes), move |(mut after, mut writes)| {
        let page = page.clone();
        async move {
            loop {
                match page(Some(after)).await? {
                    (lines, next) if !lines.is_empty() => {
                        return Ok::<_, Error>(Some((lines, (next, writes))));
                    }
                    (_, next) if follow && writes.changed().await.is_ok() => after = next,
                    _ => return Ok(None),
                }
            }
        }
    });
    Ok((
        [(CONTENT_TYPE, "application/x-ndjson")],
        Body::from_stream(stream::iter([Ok(first)]).chain(rest.take_until(released))),
    ))
}

//! Reads and follows the lifecycle events of sandboxes.

use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};
use porthole_api::model::{Event, EventQuery};
use porthole_config::Name;

use crate::error::{Error, Result};
use crate::write_queue::WriteQueue;

/// Returns pages of events, oldest first.
pub(crate) async fn read(
    queue: Arc<WriteQueue>,
    tenant: Name,
    EventQuery { sandbox, after, follow }: EventQuery,
) -> Result<impl Stream<Item = Result<Vec<Event>>>> {
    queue.watchers().await_statuses_unless_cluster().await;
    let (writes, closed) = (queue.writes.subscribe(), queue.closed.clone().cancelled_owned());
    let page = move |after| {
        let (queue, tenant, sandbox) = (Arc::clone(&queue), tenant.clone(), sandbox.clone());
        async move {
            let (events, next) = queue.read(move |tx| tx.events(&tenant, sandbox.as_ref(), after)).await?;
            let events = Vec::from_iter(events.into_iter().map(|(id, change)| Event { id, change }));
            Ok::<_, Error>((events, next))
        }
    };
    // Read the first page before the response begins, while an error can still become a status code.
    let (first, next) = page(after).await?;
    let rest = stream::try_unfold((next, writes), move |(mut after, mut writes)| {
        let page = page.clone();
        async move {
            loop {
                match page(Some(after)).await? {
                    (events, next) if !events.is_empty() => {
                        return Ok::<_, Error>(Some((events, (next, writes))));
                    }
                    (_, next) if follow && writes.changed().await.is_ok() => after = next,
                    _ => return Ok(None),
                }
            }
        }
    });
    Ok(stream::iter([Ok(first)]).chain(rest.take_until(closed)))
}

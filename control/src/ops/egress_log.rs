//! Searches and follows the egress log, and reports traffic.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use jiff::Timestamp;
use porthole_api::model::{LogEntry, LogQuery, Usage};
use porthole_config::log::ModelUsage;
use porthole_config::{Host, HostPattern, Name, Period, ScopedName};
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::log::{Filter, UsageRow};
use crate::log_collector::LogCollector;

/// How often to look for entries that a standby has stored.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(500);

/// Returns pages of entries, oldest first.
pub(crate) async fn read(
    collector: Arc<LogCollector>,
    tenant: Name,
    query: LogQuery,
) -> Result<impl Stream<Item = Result<Vec<LogEntry>>>> {
    let LogQuery {
        sandbox,
        sandbox_id,
        sandbox_contains,
        host,
        host_contains,
        secret,
        verdict,
        since,
        until,
        after,
        before,
        last,
        follow,
    } = query;
    let host = host.as_deref().map(canonical_host).transpose()?;
    let [since, until] = [since, until].map(|time| time.as_deref().map(parse_time).transpose());
    let (since, until) = (since?, until?);
    collector.catch_up().await;
    let scope = match sandbox {
        Some(name) if sandbox_id.is_none() => sandbox_filter(&collector, ScopedName { tenant, name }).await?,
        sandbox => Filter { tenant: Some(tenant), sandbox, sandbox_id, ..Filter::default() },
    };
    let filter = Arc::new(Filter {
        sandbox_contains,
        host,
        host_contains,
        secret,
        verdict,
        since,
        until,
        before,
        ..scope
    });

    let bounds = collector.log.read({
        let filter = Arc::clone(&filter);
        move |log| Ok((last.map_or(Ok(0), |last| log.before_last(&filter, last))?, log.latest_id()?))
    });
    let (start, end) = bounds.await?;
    let closed = if follow { collector.queue.closed.clone() } else { Default::default() }.cancelled_owned();
    let pages = futures_util::stream::try_unfold(start.max(after.unwrap_or(0)), move |after| {
        let (collector, filter) = (Arc::clone(&collector), Arc::clone(&filter));
        async move {
            let (mut after, mut batches) = (after, collector.stored.subscribe());
            while follow || after < end {
                let filter = Arc::clone(&filter);
                let (page, next) = collector.log.read(move |log| log.page(&filter, after)).await?;
                if !page.is_empty() {
                    let page = page.into_iter().map(|(id, entry)| LogEntry { id, entry }).collect();
                    return Ok::<_, Error>(Some((page, next)));
                } else if !follow {
                    break;
                }
                let _ = timeout(FOLLOW_INTERVAL, batches.changed()).await;
                after = next;
            }
            Ok(None)
        }
    });
    Ok(pages.take_until(closed))
}

pub(crate) async fn usage(collector: &LogCollector, tenant: Name) -> Result<Vec<Usage>> {
    collector.catch_up().await;
    let scope = tenant.clone();
    let mut current_labels = collector.queue.read(move |tx| tx.labels_in(&scope)).await?;
    let rows = collector.log.read(move |log| log.usage(&tenant)).await?;
    let to_api = |UsageRow { id, name, traffic, models, labels, deleted_at }| {
        let labels = if deleted_at.is_some() { labels } else { current_labels.remove(&name) };
        let tokens = models.iter().map(ModelUsage::tokens).fold(0, u64::saturating_add);
        Usage { id, name, traffic, tokens, models, labels: labels.unwrap_or_default(), deleted_at }
    };
    Ok(rows.into_iter().map(to_api).collect())
}

/// Selects the entries of the sandbox that has this name, or else of all deleted sandboxes that had the name.
pub(crate) async fn sandbox_filter(collector: &LogCollector, name: ScopedName) -> Result<Filter> {
    let filter =
        Filter { tenant: Some(name.tenant.clone()), sandbox: Some(name.name.clone()), ..Filter::default() };
    match collector.queue.read(move |tx| tx.sandbox(&name)).await {
        Ok(row) => Ok(Filter { sandbox_id: Some(row.id), ..filter }),
        Err(missing) => {
            let logged = collector.log.read(|log| Ok((log.before_last(&filter, 0)? > 0).then_some(filter)));
            logged.await?.ok_or(missing)
        }
    }
}

fn canonical_host(host: &str) -> Result<String> {
    let as_pattern = |_| host.parse::<HostPattern>().map(|pattern| pattern.to_string());
    Ok(host.parse::<Host>().map(|host| host.to_string()).or_else(as_pattern)?)
}

fn parse_time(text: &str) -> Result<Timestamp> {
    let ago = || Timestamp::now().checked_sub(text.parse::<Period>().ok()?.duration()?).ok();
    let day = || format!("{text}T00:00:00Z").parse().ok();
    text.parse().ok().or_else(ago).or_else(day).ok_or_else(|| {
        Error::Invalid(format!(
            "{text:?} is not a time: write one such as 15m, 2026-01-31 or 2026-01-31T12:00:00Z"
        ))
    })
}

//! Searches and follows the egress log, and reports traffic.

use std::sync::Arc;

use futures_util::{Stream, StreamExt};
use jiff::Timestamp;
use porthole_api::model::{LogEntry, LogQuery, SuggestedRule, Usage};
use porthole_config::log::Entry;
use porthole_config::{Host, HostPattern, Name, Period, ScopedName, policy};

use crate::error::{Error, Result};
use crate::log::{Filter, Log, UsageRow};
use crate::log_collector::LogCollector;

/// Returns pages of entries, oldest first.
pub(crate) async fn read(
    collector: Arc<LogCollector>,
    tenant: Name,
    query: LogQuery,
) -> Result<impl Stream<Item = Result<Vec<LogEntry>>>> {
    let LogQuery { sandbox, host, secret, verdict, since, after, last, follow } = query;
    let (host, since) =
        (host.as_deref().map(canonical_host).transpose()?, since.as_deref().map(parse_time).transpose()?);
    collector.catch_up().await;
    let scope = match sandbox {
        Some(name) => sandbox_filter(&collector, ScopedName { tenant, name }).await?,
        None => Filter { tenant: Some(tenant), ..Filter::default() },
    };
    let filter = Arc::new(Filter { host, secret, verdict, since, ..scope });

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
                } else if !follow || batches.changed().await.is_err() {
                    break;
                }
                after = next;
            }
            Ok(None)
        }
    });
    Ok(pages.take_until(closed))
}

pub(crate) async fn suggest_rule(log: &Arc<Log>, tenant: Name, id: i64) -> Result<SuggestedRule> {
    let filter = Filter { id: Some(id), tenant: Some(tenant), ..Filter::default() };
    let (mut found, _) = log.read(move |log| log.page(&filter, 0)).await?;
    let Entry { policy, event, .. } =
        found.pop().ok_or(Error::NotFound(format!("the log has no entry {id}")))?.1;
    let rule = match policy {
        Some(_) => policy::suggest_rule(&event),
        None => Err("the sandbox had no policy: give it one with `porthole sandbox set --policy`".into()),
    };
    Ok(SuggestedRule { policy, reason: rule.clone().err(), rule: rule.ok() })
}

pub(crate) async fn usage(collector: &LogCollector, tenant: Name) -> Result<Vec<Usage>> {
    collector.catch_up().await;
    let rows = collector.log.read(move |log| log.usage(&tenant)).await?;
    let to_api = |UsageRow { id, name, traffic, deleted_at }| Usage { id, name, traffic, deleted_at };
    Ok(rows.into_iter().map(to_api).collect())
}

/// Selects the entries of the sandbox that has this name, or else of all deleted sandboxes that had the name.
pub(crate) async fn sandbox_filter(collector: &LogCollector, name: ScopedName) -> Result<Filter> {
    let filter =
        Filter { tenant: Some(name.tenant.clone()), sandbox: Some(name.name.clone()), ..Filter::default() };
    match collector.queue.transact(move |tx| tx.sandbox(&name)).await {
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

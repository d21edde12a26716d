//! `porthole log` and `events`: the egress log and lifecycle events.

use anyhow::Result;
use clap::Args;
use futures_util::TryStreamExt;
use porthole_api::model::{Change, Event, EventQuery, LogEntry, LogQuery};
use porthole_config::Name;
use porthole_config::log::Entry;
use porthole_config::policy::Outcome;

use super::context::Context;
use crate::flag_values::parse_enum;
use crate::output::escaped;

#[derive(Args)]
pub(super) struct Log {
    /// Show only this sandbox's entries
    name: Option<Name>,
    /// Keep running, and print new entries as they arrive
    #[arg(long, short)]
    follow: bool,
    /// Show only this destination: a host name, a pattern such as *.example.com, or an address
    #[arg(long, value_name = "H")]
    host: Option<String>,
    /// Show only requests into which a plugin put this secret
    #[arg(long, value_name = "S")]
    secret: Option<Name>,
    /// Show only this verdict: allowed, audited, asked or denied
    #[arg(long, value_name = "V", value_parser = parse_enum::<Outcome>)]
    verdict: Option<Outcome>,
    /// Show only entries since this time: a duration such as 15m, a date, or an RFC 3339 time
    #[arg(long, value_name = "T")]
    since: Option<String>,
    /// Show only entries before this time
    #[arg(long, value_name = "T")]
    until: Option<String>,
    /// Start with the last N entries
    #[arg(long, value_name = "N")]
    last: Option<u32>,
    /// Start after the entry with this id
    #[arg(long, value_name = "ID")]
    after: Option<i64>,
}

impl Log {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let Self { name, follow, host, secret, verdict, since, until, last, after } = self;
        let mut query = LogQuery {
            sandbox: name,
            host,
            secret,
            verdict,
            since,
            until,
            after,
            last,
            follow,
            ..LogQuery::default()
        };
        loop {
            let entries = context.client()?.read_lines("/v1/log", &query).await?;
            let entries =
                entries.inspect_ok(|entry: &LogEntry| (query.after, query.last) = (Some(entry.id), None));
            // A reload ends the stream, so `--follow` reconnects and resumes after the last entry.
            if !context.output.follow(entries, |entry| escaped(&format_entry(&entry.entry))).await? || !follow
            {
                return Ok(());
            }
        }
    }
}

#[derive(Args)]
pub(super) struct Events {
    /// Show only this sandbox's events
    name: Option<Name>,
    /// Keep running, and print new events as they arrive
    #[arg(long, short)]
    follow: bool,
    /// Start after the event with this id
    #[arg(long, value_name = "ID")]
    after: Option<i64>,
}

impl Events {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let mut query = EventQuery { sandbox: self.name, after: self.after, follow: self.follow };
        let line = |Event { id, change: Change { time, sandbox, event, cause, failure, .. } }: &Event| {
            let failure = failure.as_deref().unwrap_or_default();
            escaped(format!("{id}  {time:.3}  {sandbox}  {event}  by {cause}  {failure}").trim_end())
        };
        loop {
            let events = context.client()?.read_lines("/v1/events", &query).await?;
            let events = events.inspect_ok(|event: &Event| query.after = Some(event.id));
            if !context.output.follow(events, line).await? || !self.follow {
                return Ok(());
            }
        }
    }
}

fn format_entry(Entry { time, sandbox, event, count, .. }: &Entry) -> String {
    let parts = [
        Some(format!("{time:.3}  {sandbox}  {:7}  {}", event.verdict.to_string(), event.describe())),
        event.status.map(|status| status.to_string()),
        event.plugin.as_ref().map(|plugin| format!("by the plugin {plugin}")),
        event.approval.as_ref().map(|id| format!("approval {id}")),
        (*count > 1).then(|| format!("{count} times")),
        Some(event.reason.clone().unwrap_or_else(|| event.rule.clone())),
    ];
    let secrets = event.secrets.iter().map(|secret| format!("with the secret {secret}"));
    parts.into_iter().flatten().chain(secrets).collect::<Vec<_>>().join("  ")
}

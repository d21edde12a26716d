//! What a run tells the user, on standard error: the guest's ports as they open, and at the end what it reached and what
//! was refused.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use futures_util::TryStreamExt;
use http::Method;
use porthole_api::client::Client;
use porthole_api::model::{Link, ListedPort, LogEntry, LogQuery, NewToken};
use porthole_config::policy::{Cause, Outcome, Protocol};
use porthole_config::sandbox::{RefusalReason, RefusedChange};
use porthole_config::{Name, Port};
use serde::Serialize;

use crate::output::{Output, escaped, joined};

const PORT_POLL: Duration = Duration::from_millis(500);
/// A guest could otherwise fill the screen.
const MAX_ANNOUNCED_PORTS: usize = 32;
const MAX_LISTED: usize = 50;

#[derive(Default, Serialize)]
struct Summary {
    /// The number of attempts for each destination.
    reached: BTreeMap<String, u64>,
    refused: BTreeMap<String, u64>,
    refused_changes: Vec<RefusedChange>,
    /// The advice, or the limit that was reached, for each kind of refusal.
    #[serde(skip)]
    explanations: BTreeSet<String>,
}

/// Works in a terminal's raw mode too.
pub(super) fn notice(text: impl Display) {
    let end = if io::stderr().is_terminal() { "\r\n" } else { "\n" };
    let _ = io::stderr().write_all(format!("porthole: {text}{end}").as_bytes());
}

pub(super) async fn announce_ports(client: &Client, name: &Name) -> ! {
    let mut announced = BTreeSet::new();
    loop {
        tokio::time::sleep(PORT_POLL).await;
        let ports: Vec<ListedPort> =
            client.call(Method::GET, &format!("/v1/sandboxes/{name}/ports")).await.unwrap_or_default();
        for port in ports.into_iter().filter(|port| port.listening).map(|port| port.preview.port) {
            if !announced.contains(&port)
                && announced.len() < MAX_ANNOUNCED_PORTS
                && announce(client, name, port).await.is_ok()
            {
                announced.insert(port);
            }
        }
    }
}

async fn announce(client: &Client, name: &Name, port: Port) -> Result<()> {
    let new = NewToken { ports: vec![port], ttl: None, visitor: None };
    let Link { link, http_link, .. } =
        client.send(Method::POST, &format!("/v1/sandboxes/{name}/tokens"), &new).await?;
    notice(format!("port {port} is open: {}", http_link.unwrap_or(link)));
    Ok(())
}

pub(super) async fn summarise(client: &Client, name: &Name, output: Output) -> Result<()> {
    let refused_changes = client.call(Method::GET, &format!("/v1/sandboxes/{name}/refused-changes")).await?;
    let (mut summary, query) = (
        Summary { refused_changes, ..Summary::default() },
        LogQuery { sandbox: Some(name.clone()), ..LogQuery::default() },
    );
    let mut entries = pin!(client.read_lines::<LogEntry, _>("/v1/log", &query).await?);
    while let Some(LogEntry { entry, .. }) = entries.try_next().await? {
        let (event, host) = (&entry.event, entry.event.host.as_deref().unwrap_or("many hosts"));
        summary.explanations.extend(match event.cause.filter(|_| event.verdict == Outcome::Denied) {
            Some(Cause::Limit) => event.reason.as_ref().map(|limit| format!("a limit was reached: {limit}")),
            None | Some(Cause::Rejected | Cause::Unanswered) => None,
            Some(_) => Some(
                "to allow more, pass --policy with a preset, such as github, or with a policy file".into(),
            ),
        });
        let destination = match event
            .port
            .filter(|port| event.protocol != Protocol::Dns && ![80, 443].contains(&port.get()))
        {
            Some(port) => format!("{host}:{port}"),
            None => host.into(),
        };
        match event.verdict {
            Outcome::Denied => *summary.refused.entry(destination).or_default() += entry.count,
            // A later entry has the result.
            Outcome::Asked => {}
            // A lookup alone reaches nothing.
            _ if event.protocol == Protocol::Dns => {}
            Outcome::Allowed | Outcome::Audited => {
                *summary.reached.entry(destination).or_default() += entry.count
            }
        }
    }
    if output.json {
        eprintln!("{}", serde_json::to_string(&summary)?);
    } else {
        summary.print();
    }
    Ok(())
}

impl Summary {
    fn print(&self) {
        let counted = |counts: &BTreeMap<String, u64>| {
            Vec::from_iter(counts.iter().map(|(host, count)| format!("{host} ({count})")))
        };
        let paths = |reason| {
            Vec::from_iter(
                self.refused_changes
                    .iter()
                    .filter(|change| change.reason == reason)
                    .map(|change| change.path.clone()),
            )
        };
        if self.reached.is_empty() {
            notice("reached: nothing");
        }
        for (heading, items) in [
            ("reached", counted(&self.reached)),
            ("refused", counted(&self.refused)),
            ("protected, and left unchanged", paths(RefusalReason::Protected)),
            ("not made setuid or setgid", paths(RefusalReason::SetId)),
        ] {
            let more = items.len().checked_sub(MAX_LISTED + 1).map(|more| format!("and {} more", more + 1));
            if !items.is_empty() {
                notice(format!(
                    "{heading}: {}",
                    joined(items.iter().take(MAX_LISTED).map(|item| escaped(item)).chain(more), ", ")
                ));
            }
        }
        self.explanations.iter().take(MAX_LISTED).for_each(|text| notice(escaped(text)));
    }
}

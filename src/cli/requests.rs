//! `porthole requests`: the recent requests to a sandbox's previews.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use futures_util::stream;
use porthole_config::Name;
use porthole_config::preview::RecentRequest;

use super::context::Context;
use crate::output::{cells, escaped, or_dash};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Args)]
pub(super) struct Requests {
    /// The sandbox
    name: Name,
    /// Keep printing new requests
    #[arg(long, short)]
    follow: bool,
}

impl Requests {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let (path, mut printed) = (format!("/v1/sandboxes/{}/requests", self.name), HashSet::new());
        loop {
            let requests: Vec<RecentRequest> = context.get(&path).await?;
            if !self.follow {
                return context.output.show_table(
                    &requests,
                    ["TIME", "PORT", "STATUS", "TOOK", "VISITOR", "REQUEST", "NOTE"],
                    row,
                );
            }
            let new = stream::iter(requests.iter().filter(|request| !printed.contains(*request)).map(Ok));
            if !context.output.follow(new, |request| row(request).join("  ").trim_end().into()).await? {
                return Ok(());
            }
            // An edge that fails to answer once must not make its requests new again.
            if !requests.is_empty() {
                printed = HashSet::from_iter(requests);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

fn row(request: &RecentRequest) -> [String; 7] {
    let RecentRequest { time, port, method, path, status, duration_ms, woke, visitor, error, reason } =
        request;
    let refusal = error.iter().zip(reason).map(|(error, reason)| format!("{error}: {reason}"));
    let note = Vec::from_iter(woke.then(|| "woke the sandbox".into()).into_iter().chain(refusal)).join("; ");
    let (time, took, line) = (format!("{time:.0}"), format!("{duration_ms} ms"), format!("{method} {path}"));
    cells([&time, port, status, &took, &or_dash(visitor.as_ref()), &line, &note]).map(|cell| escaped(&cell))
}

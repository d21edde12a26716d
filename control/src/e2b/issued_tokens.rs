//! Every access token that has been issued. A signed URL does not name its sandbox, so its signature is tried against
//! them all.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use porthole_wire::host::Refusal;
use tokio::sync::{Mutex, Semaphore, SetOnce};
use tokio::time::{Instant, sleep};

use super::access_tokens;
use crate::error::Result;
use crate::store::{E2bSandbox, Tx};
use crate::write_queue::WriteQueue;

/// Each reading drops the tokens of deleted sandboxes.
const READ_INTERVAL: Duration = Duration::from_secs(600);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const SANDBOXES_PER_QUERY: u32 = 500;
const MAX_WAITING_SEARCHES: usize = 256;

pub(super) struct IssuedTokens {
    /// When each token was last known to be valid. Locked during a search, so that strangers' signatures can occupy one
    /// core at most.
    tokens: Mutex<HashMap<String, Instant>>,
    searches: Semaphore,
    first_reading: SetOnce<()>,
}

impl IssuedTokens {
    pub(super) fn new() -> Self {
        Self {
            tokens: Mutex::default(),
            searches: Semaphore::new(MAX_WAITING_SEARCHES),
            first_reading: SetOnce::new(),
        }
    }

    /// Call after the tokens' records have been stored.
    pub(super) async fn add(&self, tokens: impl IntoIterator<Item = String>) {
        self.tokens.lock().await.extend(tokens.into_iter().map(|token| (token, Instant::now())));
    }

    /// The result must still be verified.
    pub(super) async fn find(&self, matches: impl Fn(&str) -> bool) -> Result<Option<String>> {
        let _waiting = self.searches.try_acquire().map_err(|_| Refusal::Overloaded)?;
        self.first_reading.wait().await;
        let tokens = self.tokens.lock().await;
        Ok(tokio::task::block_in_place(|| tokens.keys().find(|token| matches(token)).cloned()))
    }

    pub(super) async fn keep_current(&self, queue: &Arc<WriteQueue>) {
        loop {
            let read = self
                .read(queue)
                .await
                .inspect_err(|error| tracing::warn!(%error, "cannot read access tokens"));
            sleep(if read.is_ok() { READ_INTERVAL } else { RETRY_INTERVAL }).await;
        }
    }

    async fn read(&self, queue: &Arc<WriteQueue>) -> Result<()> {
        let began = Instant::now();
        for tenant in queue.transact(|tx| tx.tenants()).await? {
            let mut next = Some(Default::default());
            while let Some(after) = next {
                let tenant = tenant.clone();
                let read_page = move |tx: &Tx<'_>| {
                    let page = tx.e2b_sandboxes(&tenant, &after, true, SANDBOXES_PER_QUERY)?;
                    Ok((access_tokens::issued(tx, &page)?, page.last().map(E2bSandbox::cursor)))
                };
                let tokens;
                (tokens, next) = queue.transact(read_page).await?;
                self.add(tokens).await;
            }
        }
        self.tokens.lock().await.retain(|_, seen| *seen >= began);
        let _ = self.first_reading.set(());
        Ok(())
    }
}

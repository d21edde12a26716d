//! Every access token that has been issued. A signed URL does not name its sandbox, so its signature is tried against
//! them all.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore, SetOnce};
use tokio::time::{Instant, sleep};

use super::access_tokens::{self, AccessToken};
use crate::error::{Error, Result};
use crate::store::{E2bSandbox, KeyDigest, Tx};
use crate::write_queue::WriteQueue;

/// Each reading drops the tokens of deleted sandboxes.
const READ_INTERVAL: Duration = Duration::from_secs(600);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const SANDBOXES_PER_QUERY: u32 = 500;
const MAX_WAITING_SEARCHES: usize = 256;

pub(super) struct IssuedTokens {
    /// Each token's key, and when the token was last known to be valid.
    tokens: papaya::HashMap<String, (KeyDigest, Instant)>,
    waiting_searches: Semaphore,
    /// Held during a search, so that strangers' signatures can occupy one core at most.
    search: Mutex<()>,
    first_reading: SetOnce<()>,
}

impl IssuedTokens {
    pub(super) fn new() -> Self {
        let waiting_searches = Semaphore::new(MAX_WAITING_SEARCHES);
        Self {
            tokens: papaya::HashMap::new(),
            waiting_searches,
            search: Mutex::default(),
            first_reading: SetOnce::new(),
        }
    }

    /// Call after the token's record has been stored.
    pub(super) fn add(&self, AccessToken { text, key }: AccessToken) {
        self.tokens.pin().insert(text, (key, Instant::now()));
    }

    /// The token must still be verified.
    pub(super) fn key_of(&self, token: &str) -> Option<KeyDigest> {
        self.tokens.pin().get(token).map(|(key, _)| key.clone())
    }

    /// The result must still be verified.
    pub(super) async fn find(&self, matches: impl Fn(&str) -> bool) -> Result<Option<String>> {
        let _waiting = self.waiting_searches.try_acquire().map_err(|_| Error::Overloaded)?;
        self.first_reading.wait().await;
        let _search = self.search.lock().await;
        Ok(tokio::task::block_in_place(|| self.tokens.pin().keys().find(|token| matches(token)).cloned()))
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
        for tenant in queue.read(|tx| tx.tenants()).await? {
            let mut next = Some(Default::default());
            while let Some(after) = next {
                let tenant = tenant.clone();
                let read_page = move |tx: &Tx<'_>| {
                    let page = tx.e2b_sandboxes(&tenant, &after, true, SANDBOXES_PER_QUERY)?;
                    Ok((access_tokens::issued(tx, &page)?, page.last().map(E2bSandbox::cursor)))
                };
                let tokens: Vec<_>;
                (tokens, next) = queue.read(read_page).await?;
                tokens.into_iter().for_each(|token| self.add(token));
            }
        }
        self.tokens.pin().retain(|_, (_, seen)| *seen >= began);
        let _ = self.first_reading.set(());
        Ok(())
    }
}

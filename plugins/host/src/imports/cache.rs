//! The cache, and its lock.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedMutexGuard;

use super::Call;
use super::porthole::plugin::cache::Host;

impl Call {
    async fn hold(&mut self, turn: OwnedMutexGuard<()>) {
        self.locks = self.exchange.grant.services.lock_secrets().await;
        self.locks.push(Box::new(turn));
    }
}

impl Host for Call {
    fn get(&mut self, key: String) -> Option<Vec<u8>> {
        let grant = &self.exchange.grant;
        grant.memory.get(&key, grant.services.now())
    }

    fn set(&mut self, key: String, value: Vec<u8>, seconds: u32) -> Result<(), String> {
        let grant = &self.exchange.grant;
        grant.memory.set(key, value, grant.services.now(), Duration::from_secs(seconds.into()))
    }

    async fn lock(&mut self) {
        if self.locks.is_empty() {
            let turn = Arc::clone(&self.exchange.grant.memory.turn).lock_owned().await;
            self.hold(turn).await;
        }
    }

    async fn try_lock(&mut self) -> bool {
        if let Ok(turn) = Arc::clone(&self.exchange.grant.memory.turn).try_lock_owned() {
            self.hold(turn).await;
        }
        !self.locks.is_empty()
    }
}

//! The `cache` interface of the plugin world.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedMutexGuard;

use super::Call;
use super::porthole::plugin::cache::Host;

impl Call {
    /// Having taken the cache's lock, also locks the writable secrets. Both locks are held until the call ends.
    async fn hold_locks(&mut self, guard: OwnedMutexGuard<()>) {
        self.locks = self.state.grant.services.lock_secrets().await;
        self.locks.push(Box::new(guard));
    }
}

impl Host for Call {
    fn get(&mut self, key: String) -> Option<Vec<u8>> {
        let grant = &self.state.grant;
        grant.memory.get(&key, grant.services.now())
    }

    fn set(&mut self, key: String, value: Vec<u8>, seconds: u32) -> Result<(), String> {
        let grant = &self.state.grant;
        grant.memory.set(key, value, grant.services.now(), Duration::from_secs(seconds.into()))
    }

    async fn lock(&mut self) {
        if self.locks.is_empty() {
            let guard = Arc::clone(&self.state.grant.memory.cache_lock).lock_owned().await;
            self.hold_locks(guard).await;
        }
    }

    async fn try_lock(&mut self) -> bool {
        if let Ok(guard) = Arc::clone(&self.state.grant.memory.cache_lock).try_lock_owned() {
            self.hold_locks(guard).await;
        }
        !self.locks.is_empty()
    }
}

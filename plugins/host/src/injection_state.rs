//! The state that all requests of one injection share: the plugin's cache and its lock, recent tokens, and a
//! concurrency limit.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use porthole_config::Secret;
use smart_default::SmartDefault;
use tokio::sync::Semaphore;

const MAX_ENTRIES: usize = 64;
const MAX_BYTES: usize = 64 * 1024;
const MAX_RECENT_TOKENS: usize = 4;
/// The limit on one injection's concurrent calls, so that calls which wait for one slow server cannot take all of the
/// runtime's instances.
const MAX_CONCURRENT_CALLS: usize = 32;

#[derive(SmartDefault)]
pub struct InjectionState {
    #[default(Arc::new(Semaphore::new(MAX_CONCURRENT_CALLS)))]
    pub(crate) calls: Arc<Semaphore>,
    /// The settings, as JSON.
    pub(crate) config: OnceLock<Arc<str>>,
    pub(crate) secret_names: OnceLock<Arc<[String]>>,
    /// Each value is stored with its expiry time.
    cache: Mutex<HashMap<String, (Vec<u8>, SystemTime)>>,
    pub(crate) cache_lock: Arc<tokio::sync::Mutex<()>>,
    /// The tokens that the plugin derived most recently. They are scrubbed from later responses too, since an API may
    /// echo a token from an earlier request.
    pub(crate) secrets_to_scrub: Mutex<VecDeque<Secret>>,
}

impl InjectionState {
    pub(crate) fn get(&self, key: &str, now: SystemTime) -> Option<Vec<u8>> {
        self.cache.lock().get(key).filter(|(_, expiry)| now < *expiry).map(|(value, _)| value.clone())
    }

    pub(crate) fn set(
        &self,
        key: String,
        value: Vec<u8>,
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<(), String> {
        let mut cache = self.cache.lock();
        cache.retain(|own, (_, expiry)| *own != key && now < *expiry);
        let size: usize = cache.iter().map(|(key, (value, _))| key.len() + value.len()).sum();
        if cache.len() >= MAX_ENTRIES || size + key.len() + value.len() > MAX_BYTES {
            return Err(format!("the cache holds {MAX_ENTRIES} entries, of {MAX_BYTES} bytes together"));
        }
        cache.insert(key, (value, now + lifetime));
        Ok(())
    }

    pub(crate) fn conceal(&self, value: Secret) {
        let mut secrets_to_scrub = self.secrets_to_scrub.lock();
        secrets_to_scrub.retain(|known| known.expose() != value.expose());
        secrets_to_scrub.truncate(MAX_RECENT_TOKENS - 1);
        secrets_to_scrub.push_front(value);
    }
}

//! What the calls of one injection share.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use porthole_config::Secret;
use tokio::sync::Semaphore;

use crate::lock;

const MAX_ENTRIES: usize = 64;
const MAX_BYTES: usize = 64 * 1024;
const CONCEALED_KEPT: usize = 4;
/// Those that wait for one slow host must not take all of the runtime's instances.
const CALLS_AT_ONCE: usize = 32;

pub struct Memory {
    pub(crate) calls: Arc<Semaphore>,
    /// Each with the time at which it ends.
    cache: Mutex<HashMap<String, (Vec<u8>, SystemTime)>>,
    pub(crate) turn: Arc<tokio::sync::Mutex<()>>,
    /// The latest derived tokens. An API may show one in its answer to a later request.
    concealed: Mutex<VecDeque<Secret>>,
}

impl Default for Memory {
    fn default() -> Self {
        let calls = Arc::new(Semaphore::new(CALLS_AT_ONCE));
        Self { calls, cache: Mutex::default(), turn: Arc::default(), concealed: Mutex::default() }
    }
}

impl Memory {
    pub(crate) fn get(&self, key: &str, now: SystemTime) -> Option<Vec<u8>> {
        lock(&self.cache).get(key).filter(|(_, end)| now < *end).map(|(value, _)| value.clone())
    }

    pub(crate) fn set(
        &self,
        key: String,
        value: Vec<u8>,
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<(), String> {
        let mut cache = lock(&self.cache);
        cache.retain(|own, (_, end)| *own != key && now < *end);
        let size: usize = cache.iter().map(|(key, (value, _))| key.len() + value.len()).sum();
        if cache.len() >= MAX_ENTRIES || size + key.len() + value.len() > MAX_BYTES {
            return Err(format!("the cache holds {MAX_ENTRIES} entries, of {MAX_BYTES} bytes together"));
        }
        cache.insert(key, (value, now + lifetime));
        Ok(())
    }

    pub(crate) fn conceal(&self, value: Secret) {
        let mut concealed = lock(&self.concealed);
        concealed.retain(|known| known.expose() != value.expose());
        concealed.truncate(CONCEALED_KEPT - 1);
        concealed.push_front(value);
    }

    pub(crate) fn concealed(&self) -> Vec<Secret> {
        lock(&self.concealed).iter().cloned().collect()
    }
}

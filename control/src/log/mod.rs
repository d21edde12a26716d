//! The log of what sandboxes tried, and their traffic. It has connections of its own, and in SQLite a file,
//! so that a flood of entries never holds up the store.

mod home;
mod read;
mod write;

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use porthole_config::Size;
use porthole_wire::watch::GatewayChange;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use self::home::Home;
pub(crate) use self::home::open_postgres;
pub(crate) use self::read::{Filter, Reader};
pub(crate) use self::write::Writer;
use crate::error::{Error, Result};
use crate::service::Service;
use crate::store::Address;

/// Each has a connection, which is kept. Further ones wait.
const MAX_READERS: usize = 16;
const COLLECTION_PAUSE: Duration = Duration::from_millis(250);
/// How long a reader waits for what the gateway still holds.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);
/// Under steady traffic there is always another batch.
const BATCHES_AT_ONCE: usize = 8;

pub(crate) struct Log {
    home: Home,
    /// Waited for without a thread, since the store needs those too.
    writer: Arc<tokio::sync::Mutex<Writer>>,
    idle_readers: Mutex<Vec<Reader>>,
    turns_to_read: Arc<Semaphore>,
    /// Each source, with the last of its batches that has been stored.
    pub(crate) stored: watch::Sender<Vec<(u32, u32)>>,
    collecting: tokio::sync::Mutex<()>,
}

impl Log {
    /// In SQLite, unless there is an address. Blocks.
    pub(crate) fn open(
        folder: &Path,
        address: Option<&Address>,
        max_size: Size,
    ) -> anyhow::Result<Arc<Self>> {
        let (home, database) = Home::open(folder, address)?;
        let writer = Writer::new(database, max_size)?;
        let stored = watch::Sender::new(writer.progress()?);
        Ok(Arc::new(Self {
            home,
            writer: Arc::new(writer.into()),
            idle_readers: Mutex::default(),
            turns_to_read: Arc::new(Semaphore::new(MAX_READERS)),
            stored,
            collecting: Default::default(),
        }))
    }

    pub(crate) async fn write<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Writer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut writer = Arc::clone(&self.writer).lock_owned().await;
        tokio::task::spawn_blocking(move || work(&mut writer)).await.map_err(anyhow::Error::new)?
    }

    /// On a connection of its own, so that a long search holds up nothing.
    pub(crate) async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Reader) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (log, turn) = (Arc::clone(self), Arc::clone(&self.turns_to_read).acquire_owned().await);
        let work = move || {
            let (_turn, idle) = (turn, || log.idle_readers.lock().unwrap_or_else(PoisonError::into_inner));
            let kept = idle().pop();
            let reader = kept.map_or_else(|| log.home.connect_to_read().map(Reader::new), Ok)?;
            let result = reader.run(work);
            if !matches!(result, Err(Error::StoreUnavailable(_))) {
                idle().push(reader);
            }
            result
        };
        tokio::task::spawn_blocking(work).await.map_err(anyhow::Error::new)?
    }
}

pub(crate) async fn keep_collecting(service: Arc<Service>) {
    loop {
        sleep(COLLECTION_PAUSE).await;
        collect(&service).await;
        while service.log.write(Writer::trim).await.unwrap_or(false) {}
    }
}

/// Returns when the log has all that happened before the call, unless the gateway is away or flooded.
pub(crate) async fn catch_up(service: &Service) {
    let _ = timeout(CATCH_UP_TIMEOUT, collect(service)).await;
}

async fn collect(service: &Service) {
    // Meanwhile the gateway keeps its entries, and sums them up.
    if !service.space.has_room() {
        return;
    }
    let _alone = service.log.collecting.lock().await;
    for _ in 0..BATCHES_AT_ONCE {
        let stored = service.log.stored.borrow().clone();
        // The gateway's batch comes before its acknowledgement, and is stored by then.
        let is_answered = service.gateway.status().ready
            && service
                .gateway
                .publish(vec![GatewayChange::Collect { stored: stored.clone() }])
                .confirmed()
                .await;
        if !is_answered || *service.log.stored.borrow() == stored {
            return;
        }
    }
}

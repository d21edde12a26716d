//! The log of what sandboxes tried, and their traffic. It has connections of its own, and in SQLite a file,
//! so that a flood of entries never holds up the store.

mod collection;
mod home;
mod provenance;
mod read;
mod write;

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use porthole_config::Size;
use tokio::sync::Semaphore;
use tokio::time::sleep;

pub(crate) use self::collection::{Collection, catch_up, catch_up_with, keep_collecting, store};
use self::home::Home;
pub(crate) use self::home::open_postgres;
pub(crate) use self::read::{Filter, Reader};
pub(crate) use self::write::Writer;
use crate::error::{Error, Result};
use crate::service::Service;
use crate::store::Address;

/// Each has a connection, which is kept. Further ones wait.
const MAX_READERS: usize = 16;
const TRIMMING_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Log {
    home: Home,
    /// Waited for without a thread, since the store needs those too.
    writer: Arc<tokio::sync::Mutex<Writer>>,
    idle_readers: Mutex<Vec<Reader>>,
    turns_to_read: Arc<Semaphore>,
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
        Ok(Arc::new(Self {
            home,
            writer: Arc::new(writer.into()),
            idle_readers: Mutex::default(),
            turns_to_read: Arc::new(Semaphore::new(MAX_READERS)),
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

pub(crate) async fn keep_trimming(service: Arc<Service>) {
    loop {
        sleep(TRIMMING_PAUSE).await;
        while service.log.write(Writer::trim).await.unwrap_or(false) {}
    }
}

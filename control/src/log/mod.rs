//! The log of what sandboxes tried, and their traffic. It has a database of its own, so that a flood
//! of entries never holds up the store.

mod read;
mod write;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Context;
use porthole_config::Size;
use porthole_wire::watch::GatewayChange;
use rusqlite::{Connection, OpenFlags};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

pub(crate) use self::read::{Filter, Reader};
pub(crate) use self::write::Writer;
use crate::error::Result;
use crate::service::Service;

const MIGRATIONS: [&str; 1] = [include_str!("001-start.sql")];
const COLLECTION_PAUSE: Duration = Duration::from_millis(250);
/// How long a reader waits for what the gateway still holds.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);
/// Under steady traffic there is always another batch.
const BATCHES_AT_ONCE: usize = 8;

pub(crate) struct Log {
    database: PathBuf,
    writer: Mutex<Writer>,
    /// Each source, with the last of its batches that has been stored.
    pub(crate) stored: watch::Sender<Vec<(u32, u32)>>,
    collecting: tokio::sync::Mutex<()>,
}

impl Log {
    pub(crate) fn open(folder: &Path, max_size: Size) -> anyhow::Result<Arc<Self>> {
        let database = folder.join("log.db");
        let open = || anyhow::Ok(Writer::new(crate::store::connect(&database, &MIGRATIONS)?, max_size)?);
        let writer = open().with_context(|| format!("cannot open {}", database.display()))?;
        let stored = watch::Sender::new(writer.progress()?);
        Ok(Arc::new(Self { database, writer: Mutex::new(writer), stored, collecting: Default::default() }))
    }

    pub(crate) async fn write<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Writer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let log = Arc::clone(self);
        tokio::task::spawn_blocking(move || work(&mut log.lock())).await.map_err(anyhow::Error::new)?
    }

    /// On a connection of its own, so that a long search holds up nothing.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Reader) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let database = self.database.clone();
        let work = move || {
            work(&Reader::new(Connection::open_with_flags(database, OpenFlags::SQLITE_OPEN_READ_ONLY)?)?)
        };
        tokio::task::spawn_blocking(work).await.map_err(anyhow::Error::new)?
    }

    fn lock(&self) -> MutexGuard<'_, Writer> {
        self.writer.lock().unwrap_or_else(PoisonError::into_inner)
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

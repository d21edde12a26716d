//! The egress log: what sandboxes tried to reach, and how many bytes they exchanged. The log has its own connections,
//! and in SQLite its own file, so that a flood of entries never blocks the store.

mod backend;
mod read;
mod write;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use porthole_config::Size;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use self::backend::Backend;
pub(crate) use self::backend::open_postgres;
pub(crate) use self::read::{Filter, Reader, UsageRow};
pub(crate) use self::write::Writer;
use crate::error::{Error, Result};
use crate::store::PostgresConfig;

/// The size of the readers' connection pool. Further readers wait.
const MAX_READERS: usize = 16;
const TRIM_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct Log {
    backend: Backend,
    /// An async mutex, so that waiting writers do not use up the blocking threads that the store needs too.
    writer: Arc<tokio::sync::Mutex<Writer>>,
    idle_readers: Mutex<Vec<Reader>>,
    read_permits: Arc<Semaphore>,
}

impl Log {
    /// Opens the log in PostgreSQL if `postgres` is set, and otherwise in SQLite. Blocks.
    pub(crate) fn open(
        folder: &Path,
        postgres: Option<&PostgresConfig>,
        max_size: Size,
    ) -> anyhow::Result<Arc<Self>> {
        let (backend, database) = Backend::open(folder, postgres)?;
        let writer = Arc::new(Writer::new(database, max_size)?.into());
        let read_permits = Arc::new(Semaphore::new(MAX_READERS));
        Ok(Arc::new(Self { backend, writer, idle_readers: Mutex::default(), read_permits }))
    }

    pub(crate) async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Writer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut writer = Arc::clone(&self.writer).lock_owned().await;
        spawn_blocking(move || work(&mut writer)).await.map_err(anyhow::Error::new)?
    }

    pub(crate) async fn keep_trimming(self: Arc<Self>) {
        loop {
            sleep(TRIM_INTERVAL).await;
            while let Ok(true) = self.write(Writer::trim).await {}
        }
    }

    /// Reads on a pooled connection, so that a long search blocks neither the writer nor other readers.
    pub(crate) async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Reader) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (log, permit) = (Arc::clone(self), Arc::clone(&self.read_permits).acquire_owned().await);
        let work = move || {
            let _permit = permit;
            let idle = log.idle_readers.lock().pop();
            let reader = idle.map_or_else(|| log.backend.connect_to_read().map(Reader), Ok)?;
            let result = reader.run(work);
            if !matches!(result, Err(Error::Unavailable(_))) {
                log.idle_readers.lock().push(reader);
            }
            result
        };
        spawn_blocking(work).await.map_err(anyhow::Error::new)?
    }
}

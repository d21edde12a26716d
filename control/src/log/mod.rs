//! The egress log: what sandboxes tried to reach, and how many bytes they exchanged. The log has its own connections,
//! and in SQLite its own file, so that a flood of entries never blocks the store.

mod backend;
mod read;
mod write;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use porthole_config::Size;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use self::backend::Backend;
pub(crate) use self::backend::open_postgres;
pub(crate) use self::read::{Filter, Reader, UsageRow};
pub(crate) use self::write::Writer;
use crate::any_value::AnyValue;
use crate::mutex::lock;
use crate::store::{Error, PostgresConfig, Result};

/// The size of the readers' connection pool. Further readers wait.
const MAX_READERS: usize = 16;
const TRIM_INTERVAL: Duration = Duration::from_millis(250);

type WriteWork = Box<dyn FnOnce(&mut Writer) -> Result<AnyValue> + Send>;
type ReadWork = Box<dyn FnOnce(&Reader) -> Result<AnyValue> + Send>;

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
        let writer = Writer::new(database, max_size)?;
        Ok(Arc::new(Self {
            backend,
            writer: Arc::new(writer.into()),
            idle_readers: Mutex::default(),
            read_permits: Arc::new(Semaphore::new(MAX_READERS)),
        }))
    }

    pub(crate) async fn write(
        &self,
        work: impl FnOnce(&mut Writer) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.write_any(Box::new(|writer| work(writer).map(AnyValue::new))).await.map(drop)
    }

    /// Reads on a pooled connection, so that a long search blocks neither the writer nor other readers.
    pub(crate) async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Reader) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.read_any(Box::new(|reader| work(reader).map(AnyValue::new))).await.map(AnyValue::take)
    }

    pub(crate) async fn keep_trimming(self: Arc<Self>) {
        loop {
            sleep(TRIM_INTERVAL).await;
            let trim = |writer: &mut Writer| writer.trim().map(AnyValue::new);
            while self.write_any(Box::new(trim)).await.is_ok_and(AnyValue::take) {}
        }
    }

    async fn write_any(&self, work: WriteWork) -> Result<AnyValue> {
        let mut writer = Arc::clone(&self.writer).lock_owned().await;
        spawn_blocking(move || work(&mut writer)).await.map_err(anyhow::Error::new)?
    }

    async fn read_any(self: &Arc<Self>, work: ReadWork) -> Result<AnyValue> {
        let (log, permit) = (Arc::clone(self), Arc::clone(&self.read_permits).acquire_owned().await);
        let work = move || {
            let _permit = permit;
            let idle = lock(&log.idle_readers).pop();
            let reader = idle.map_or_else(|| log.backend.connect_to_read().map(Reader::new), Ok)?;
            let result = reader.run(work);
            if !matches!(result, Err(Error::Unavailable(_))) {
                lock(&log.idle_readers).push(reader);
            }
            result
        };
        spawn_blocking(work).await.map_err(anyhow::Error::new)?
    }
}

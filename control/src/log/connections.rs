//! The log's writer and its pool of readers.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use porthole_config::Size;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::backend::{self, Backend};
use super::read::Reader;
use super::write::Writer;
use crate::error::Result;
use crate::store::PostgresConfig;
use crate::store::sql::Pool;

const TRIM_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct Log {
    /// An async mutex, so that waiting writers do not use up the blocking threads that the store needs too.
    writer: Arc<tokio::sync::Mutex<Writer>>,
    readers: Arc<Pool<Reader>>,
}

impl Log {
    /// Opens the log in PostgreSQL if `postgres` is set, and otherwise in SQLite. Blocks.
    pub(crate) fn open(
        folder: &Path,
        postgres: Option<&PostgresConfig>,
        max_size: Size,
    ) -> anyhow::Result<Arc<Self>> {
        let (backend, database) = Backend::open(folder, postgres)?;
        Ok(Self::new(backend, Writer::new(database, max_size)?))
    }

    /// Opens a log that the leader has created and migrated. Blocks.
    pub(crate) fn open_as_standby(postgres: &PostgresConfig, max_size: Size) -> Result<Arc<Self>> {
        let writer = Writer::new(backend::connect_to_write(postgres)?, max_size)?;
        Ok(Self::new(Backend::Postgres(postgres.clone().into()), writer))
    }

    fn new(backend: Backend, writer: Writer) -> Arc<Self> {
        let readers = Pool::new(move || backend.connect_to_read().map(Reader));
        Arc::new(Self { writer: Arc::new(writer.into()), readers })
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
        &self,
        work: impl FnOnce(&Reader) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.readers.run(|reader| reader.run(work)).await
    }
}

//! The egress log: what sandboxes tried to reach, and how many bytes they exchanged. The log has its own connections,
//! and in SQLite its own file, so that a flood of entries never blocks the store.

mod backend;
mod read;
mod write;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use porthole_config::Size;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use self::backend::Backend;
pub(crate) use self::backend::open_postgres;
pub(crate) use self::read::{Filter, Reader, UsageRow};
pub(crate) use self::write::Writer;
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
        let writer = Arc::new(Writer::new(database, max_size)?.into());
        Ok(Arc::new(Self { writer, readers: Pool::new(move || backend.connect_to_read().map(Reader)) }))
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

//! A pool of blocking connections that only read.

use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use rusqlite::{Connection, OpenFlags};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::database::Database;
use crate::error::{Error, Result};

/// Further readers wait.
const MAX_CONNECTIONS: usize = 16;

/// `C` is a connection, with whatever its user keeps beside it.
pub(crate) struct Pool<C> {
    connect: Box<dyn Fn() -> Result<C> + Send + Sync>,
    idle: Mutex<Vec<C>>,
    permits: Arc<Semaphore>,
    /// Each read holds this shared.
    suspension: RwLock<()>,
}

impl<C: Send + 'static> Pool<C> {
    pub(crate) fn new(connect: impl Fn() -> Result<C> + Send + Sync + 'static) -> Arc<Self> {
        let (connect, permits) = (Box::new(connect), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        Arc::new(Self { connect, idle: Mutex::default(), permits, suspension: RwLock::default() })
    }

    /// Runs `work` on a blocking thread, even if the caller is cancelled meanwhile.
    pub(crate) async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut C) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = Arc::clone(&self.permits).acquire_owned().await.map_err(|_| Error::Draining)?;
        let pool = Arc::clone(self);
        let work = move || {
            let _held = (permit, pool.suspension.read());
            let idle = pool.idle.lock().pop();
            let mut connection = idle.map_or_else(&pool.connect, Ok)?;
            let result = work(&mut connection);
            match result {
                // The other connections lead to the same server.
                Err(Error::Unavailable(_)) => pool.idle.lock().clear(),
                _ => pool.idle.lock().push(connection),
            }
            result
        };
        spawn_blocking(work).await.map_err(anyhow::Error::new)?
    }

    /// Waits for the reads in progress, and closes every connection. No read begins until the result is dropped.
    pub(crate) fn suspend(&self) -> RwLockWriteGuard<'_, ()> {
        let suspension = self.suspension.write();
        self.idle.lock().clear();
        suspension
    }

    /// All later reads fail.
    pub(crate) fn close(&self) {
        self.permits.close();
        self.idle.lock().clear();
    }
}

pub(crate) fn open_sqlite_to_read(file: &Path) -> Result<Database> {
    let connection = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    // Control has no folder for temporary files.
    connection.execute_batch("PRAGMA temp_store = MEMORY")?;
    connection.set_prepared_statement_cache_capacity(64);
    Ok(Database::Sqlite(connection))
}

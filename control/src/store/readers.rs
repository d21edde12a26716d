//! The store's readers, which do not wait for the writer. A read sees every commit that has returned.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;

use super::cache::{ReadCache, SharedCache};
use super::files::{DATABASE, MASTER_KEY};
use super::master_key::MasterKey;
use super::plugin_compiler::PluginCompiler;
use super::sql::{ConnectionKind, Database, Durability, Pool, PostgresConfig, open_sqlite_to_read};
use super::transaction::{Tx, WriterState};
use crate::error::Result;

pub(crate) struct Readers {
    pub(crate) pool: Arc<Pool<Reader>>,
    shared: Arc<SharedCache>,
    compiler: Arc<PluginCompiler>,
}

pub(crate) struct Reader {
    database: Database,
    cache: RefCell<ReadCache>,
    /// The [`SharedCache::generation`] that `cache` belongs to.
    generation: u64,
}

impl Readers {
    pub(super) fn new(
        folder: &Path,
        postgres: Option<PostgresConfig>,
        shared: Arc<SharedCache>,
        compiler: Arc<PluginCompiler>,
    ) -> Self {
        let file = folder.join(DATABASE);
        let pool = Pool::new(move || {
            let database = match &postgres {
                Some(postgres) => Database::postgres(postgres, ConnectionKind::Snapshot)?,
                None => open_sqlite_to_read(&file)?,
            };
            Ok(Reader { database, cache: RefCell::default(), generation: 0 })
        });
        Self { pool, shared, compiler }
    }

    /// These readers are not told of the leader's commits, so do not use them for policies or secrets.
    pub(crate) fn open_as_standby(folder: &Path, postgres: PostgresConfig) -> anyhow::Result<Self> {
        let shared = SharedCache::new(MasterKey::load(&folder.join(MASTER_KEY))?);
        Ok(Self::new(folder, Some(postgres), shared, Arc::new(PluginCompiler::new(folder))))
    }

    /// Runs `work` on one consistent state of the store. A write fails.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (shared, compiler) = (Arc::clone(&self.shared), Arc::clone(&self.compiler));
        let read = self.pool.run(move |Reader { database, cache, generation }| {
            // Before the transaction begins, so that an old row is never cached under a new generation.
            let current = shared.generation();
            if std::mem::replace(generation, current) != current {
                cache.take();
            }
            database.begin(Durability::Deferred)?;
            let (state, key) = (&WriterState::default(), shared.master_key());
            work(&Tx { database, state, key, cache, shared: &shared, compiler: &compiler })
        });
        read.await
    }
}

//! The store's only writer: opens the database and the master key, and begins transactions.

use std::cell::RefCell;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};

use super::cache::{ReadCache, SharedCache};
use super::files::{DATABASE, IN_POSTGRES, MASTER_KEY, MOVED_DATABASE, NEXT_MASTER_KEY};
use super::master_key::MasterKey;
use super::plugin_compiler::PluginCompiler;
use super::readers::Readers;
use super::schema::{MIGRATIONS, MIGRATIONS_TABLE};
use super::sql::{ConnectionKind, Database, Durability, PostgresConfig, SchemaTooNew, open_sqlite_file};
use super::tables::authorities::Purpose;
use super::transaction::{Tx, WriterState};
use super::unfinished_restore;
use crate::error::{Error, Result};

const MAX_WAL_BYTES: u64 = 64 << 20;

pub(crate) struct Store {
    pub(super) database: Database,
    state: WriterState,
    pub(crate) shared: Arc<SharedCache>,
    pub(super) key_path: PathBuf,
    cache: RefCell<ReadCache>,
    pub(crate) compiler: Arc<PluginCompiler>,
}

impl Store {
    /// Opens the store in PostgreSQL if `postgres` is set, and otherwise in SQLite.
    pub(crate) fn open(folder: &Path, postgres: Option<&PostgresConfig>) -> anyhow::Result<Self> {
        unfinished_restore::finish(folder).context("cannot finish a restore")?;
        let database =
            postgres.map_or_else(|| open_sqlite(folder), |postgres| open_postgres(folder, postgres))?;
        // A new master key could not decrypt an existing store, so only a blank store gets a new key.
        let key_path = folder.join(MASTER_KEY);
        if !key_path.exists() && is_blank(&database)? {
            MasterKey::create(&key_path)?;
        }
        let shared = SharedCache::new(MasterKey::load(&key_path)?);
        let compiler = Arc::new(PluginCompiler::new(folder));
        let (state, cache) = Default::default();
        let mut store = Self { database, state, shared, key_path, cache, compiler };
        store.finish_rotation()?;
        Ok(store)
    }

    /// Runs `work` in a transaction, and commits durably if `work` succeeds.
    pub(crate) fn transact<T>(&mut self, work: impl FnOnce(&Tx<'_>) -> Result<T>) -> Result<T> {
        let tx = self.begin(Durability::Immediate)?;
        let result = work(&tx)?;
        tx.commit().map(|()| result)
    }

    /// Runs `work` in a transaction, and always rolls back.
    pub(crate) fn dry_run<T>(&mut self, work: impl FnOnce(&Tx<'_>) -> Result<T>) -> Result<T> {
        work(&self.begin(Durability::Immediate)?)
    }

    /// A counter that grows with each written row.
    pub(crate) fn writes(&self) -> u64 {
        self.state.writes.get()
    }

    /// Whether the connection was reopened since the last call. A commit may then have succeeded without being
    /// published.
    pub(crate) fn has_reconnected(&mut self) -> bool {
        self.state.has_reconnected.take()
    }

    /// Whether SQLite's write-ahead log has grown large, which happens if some reader is active at every checkpoint.
    pub(crate) fn needs_checkpoint(&self) -> bool {
        let log = self.key_path.with_file_name(format!("{DATABASE}-wal"));
        matches!(self.database, Database::Sqlite(_))
            && fs::metadata(log).is_ok_and(|log| log.len() > MAX_WAL_BYTES)
    }

    /// Empties the write-ahead log as far as readers allow. The next commit then shrinks its file.
    pub(crate) fn checkpoint(&self) -> Result<()> {
        self.database
            .run(&format!("PRAGMA journal_size_limit = {}; PRAGMA wal_checkpoint", MAX_WAL_BYTES / 2))
    }

    /// `postgres` must be what the store was opened with.
    pub(crate) fn readers(&self, postgres: Option<PostgresConfig>) -> Readers {
        let folder = self.key_path.with_file_name("");
        Readers::new(&folder, postgres, Arc::clone(&self.shared), Arc::clone(&self.compiler))
    }

    /// Opens the store again after its file has been replaced. Its readers stay valid.
    pub(super) fn reopen(&mut self) -> anyhow::Result<()> {
        let reopened = Self::open(&self.key_path.with_file_name(""), None)?;
        *self.shared.master_key.lock() = reopened.shared.master_key();
        self.shared.invalidate();
        *self = Self { shared: Arc::clone(&self.shared), ..reopened };
        Ok(())
    }

    /// Begins a transaction, which is rolled back unless the caller commits it.
    pub(crate) fn begin(&mut self, durability: Durability) -> Result<Tx<'_>> {
        let Self { database, state, shared, cache, compiler, .. } = self;
        let begun = database.begin(durability);
        let has_reconnected = matches!(database, Database::Postgres(client) if client.has_reconnected());
        state.has_reconnected.update(|earlier| earlier || has_reconnected);
        if has_reconnected {
            shared.invalidate();
        }
        if has_reconnected || cache.get_mut().has_uncommitted_changes {
            cache.take();
        }
        if !state.has_committed.take() || has_reconnected {
            state.creation_cache.take();
        }
        begun.map(|()| Tx { database, state, key: shared.master_key(), cache, shared, compiler })
    }

    /// Ends an interrupted rotation of the master key: keeps the key that decrypts the store, and deletes the other.
    pub(crate) fn finish_rotation(&mut self) -> Result<()> {
        let path = self.key_path.with_file_name(NEXT_MASTER_KEY);
        if !path.exists() {
            return Ok(());
        }
        let decrypts = |store: &mut Self| store.dry_run(|tx| tx.authority(Purpose::Previews));
        match decrypts(self) {
            Ok(_) => return Ok(fs::remove_file(&path).context("cannot remove an unused master key")?),
            Err(error @ Error::Unavailable(_)) => return Err(error),
            Err(_) => {}
        }
        let next = Arc::new(MasterKey::load(&path)?);
        let former = std::mem::replace(&mut *self.shared.master_key.lock(), next);
        if let Err(error) = decrypts(self) {
            *self.shared.master_key.lock() = former;
            return Err(error);
        }
        let replace = || {
            fs::rename(&path, &self.key_path).and_then(|()| File::open(path.with_file_name(""))?.sync_all())
        };
        replace().context("cannot replace the master key")?;
        // Values that the old key encrypted must not stay in the write-ahead log.
        match &self.database {
            Database::Sqlite(_) => self.database.run("PRAGMA wal_checkpoint(TRUNCATE)"),
            Database::Postgres(_) => Ok(()),
        }
    }
}

fn open_sqlite(folder: &Path) -> anyhow::Result<Database> {
    let file = folder.join(DATABASE);
    ensure!(
        file.exists() || ![MOVED_DATABASE, IN_POSTGRES].iter().any(|marker| folder.join(marker).exists()),
        "this store is in PostgreSQL; set [store] url"
    );
    let connection = open_sqlite_file(&file, &MIGRATIONS).map_err(|error| {
        let advice =
            if error.is::<SchemaTooNew>() { "" } else { " (`porthole restore` replaces a damaged store)" };
        error.context(format!("cannot open {}{advice}", file.display()))
    })?;
    unfinished_restore::drop_master_key(&connection)?;
    Ok(Database::Sqlite(connection))
}

fn open_postgres(folder: &Path, postgres: &PostgresConfig) -> anyhow::Result<Database> {
    ensure!(
        !folder.join(DATABASE).exists(),
        "this state folder has a store in SQLite; `porthole move-store` takes that to [store] url"
    );
    let database = Database::postgres(postgres, ConnectionKind::Leader)?;
    database.migrate(MIGRATIONS_TABLE, &MIGRATIONS).context("cannot open the store at [store] url")?;
    porthole_runtime::write_atomically(&folder.join(IN_POSTGRES), &[])?;
    Ok(database)
}

/// Whether no control has ever started with this database.
pub(super) fn is_blank(database: &Database) -> Result<bool> {
    Ok(database.rows("SELECT 1 FROM authorities", (), |_| Ok(()))?.is_empty())
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use porthole_config::lifecycle::{State, Status};
    use porthole_config::{ScopedName, Secret};

    use super::*;
    use crate::store::SandboxRow;

    fn name(tenant: &str) -> ScopedName {
        ScopedName { tenant: tenant.parse().unwrap(), name: "key".parse().unwrap() }
    }

    #[test]
    fn a_migration_runs_once_and_whole_or_not_at_all() {
        let folder = tempfile::tempdir().unwrap();
        let database = folder.path().join("db");
        let [first, second] = ["CREATE TABLE t (a); INSERT INTO t VALUES (1)", "INSERT INTO t VALUES (2)"];
        open_sqlite_file(&database, &[first]).unwrap();
        open_sqlite_file(&database, &[first, "INSERT INTO t VALUES (40); nonsense"]).unwrap_err();
        open_sqlite_file(&database, &[first, second]).unwrap();
        let sum: u32 = open_sqlite_file(&database, &[first, second])
            .unwrap()
            .query_row("SELECT sum(a) FROM t", (), |row| row.get(0))
            .unwrap();
        assert_eq!(sum, 3);
        assert!(open_sqlite_file(&database, &[first]).unwrap_err().to_string().contains("a newer Porthole"));
    }

    #[test]
    fn cleanups_from_schema_1_are_assigned_to_the_first_machine() {
        let (folder, id) = (tempfile::tempdir().unwrap(), crate::random::id());
        let old = open_sqlite_file(&folder.path().join(DATABASE), &MIGRATIONS[..1]).unwrap();
        old.execute("INSERT INTO departing_sandboxes VALUES (?)", [id.as_str()]).unwrap();
        let mut store = Store::open(folder.path(), None).unwrap();
        let left = store.transact(|tx| tx.pending_cleanups(&porthole_config::Name::first_machine()));
        assert_eq!(left.unwrap(), [(id, None)]);
    }

    #[test]
    fn a_lost_master_key_is_not_replaced() {
        let folder = tempfile::tempdir().unwrap();
        Store::open(folder.path(), None).unwrap().transact(|tx| tx.authority(Purpose::Previews)).unwrap();
        std::fs::remove_file(folder.path().join("master-key")).unwrap();
        assert!(
            Store::open(folder.path(), None).err().unwrap().to_string().contains("restore it from a backup")
        );
    }

    #[test]
    fn tenants_scope_names_and_a_failed_transaction_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let mut store = Store::open(folder.path(), None).unwrap();
        let fill = |tx: &Tx<'_>| {
            tx.write("INSERT INTO tenants VALUES ('other')", ())?;
            ["default", "other"].iter().try_for_each(|tenant| {
                tx.put_secret(&name(tenant), &Secret::new(tenant.to_string()), None).map(drop)
            })
        };
        store.transact(fill).unwrap();
        store.transact(|tx| tx.delete_secret(&name("default"))).unwrap();
        store.transact(|tx| tx.delete_secret(&name("other")).and(Err::<(), _>(Error::DiskFull))).unwrap_err();

        let left =
            store.transact(|tx| Ok((tx.secret(&name("default"))?, tx.secret(&name("other"))?))).unwrap();
        assert!(left.0.is_none());
        assert_eq!(left.1.unwrap().value.expose(), "other");
    }

    fn sandbox_name() -> ScopedName {
        ScopedName { tenant: "default".parse().unwrap(), name: "one".parse().unwrap() }
    }

    /// A store with a sandbox that is being created, and a secret. Both are cached.
    fn store_with_pending_sandbox(folder: &tempfile::TempDir) -> (Store, SandboxRow) {
        let (mut store, row) =
            (Store::open(folder.path(), None).unwrap(), SandboxRow::new(sandbox_name(), String::new()));
        let begin = |tx: &Tx<'_>| {
            tx.put_secret(&sandbox_name(), &Secret::new("old".into()), None)?;
            tx.insert_sandbox(&row).and_then(|()| tx.secret(&sandbox_name()))
        };
        store.transact(begin).unwrap();
        (store, row)
    }

    fn start(tx: &Tx<'_>, row: &SandboxRow) -> Result<()> {
        tx.set_status(
            &mut row.clone(),
            Status { state: State::Running, ..Status::default() },
            Timestamp::now(),
        )
    }

    #[test]
    fn a_cached_sandbox_equals_its_row_after_any_change() {
        let changes: [fn(&Tx<'_>, &SandboxRow) -> Result<()>; 5] = [
            |_, _| Ok(()),
            start,
            |tx, row| start(tx, row).and(Err(Error::DiskFull)),
            |tx, row| tx.update_sandbox(&SandboxRow { is_quarantined: true, ..row.clone() }),
            |tx, row| tx.delete_sandbox(row, Default::default()),
        ];
        for change in changes {
            let folder = tempfile::tempdir().unwrap();
            let (mut store, row) = store_with_pending_sandbox(&folder);
            let _ = store.transact(|tx| change(tx, &row));
            let (by_id, by_name) = store
                .transact(|tx| Ok((tx.sandbox_with_id(&row.id)?, tx.find_sandbox(&sandbox_name())?)))
                .unwrap();
            assert_eq!(format!("{by_id:?}"), format!("{by_name:?}"));
        }
    }

    #[test]
    fn a_cached_secret_has_its_last_committed_value() {
        let folder = tempfile::tempdir().unwrap();
        let (mut store, row) = store_with_pending_sandbox(&folder);
        let value = |tx: &Tx<'_>| Ok(tx.secret(&sandbox_name())?.unwrap().value.expose().to_owned());
        let set = |tx: &Tx<'_>, text: &str| tx.put_secret(&sandbox_name(), &Secret::new(text.into()), None);
        assert_eq!(store.transact(|tx| set(tx, "new").and_then(|()| value(tx))).unwrap(), "new");

        let other = SandboxRow::new(row.name.sibling(&"two".parse().unwrap()), String::new());
        store.dry_run(|tx| set(tx, "undone").and(tx.insert_sandbox(&other)).and(value(tx))).unwrap();
        assert_eq!(store.transact(value).unwrap(), "new");
    }
}

//! The store: SQLite or PostgreSQL, reached only through transactions.

mod access;
mod audit;
pub(crate) mod backup;
mod certificates;
pub(crate) mod columns;
mod database;
mod events;
mod keys;
mod linked;
mod machines;
mod many;
mod nursery;
mod parameters;
mod plugins;
mod policies;
mod postgres;
mod rekey;
mod sandboxes;
mod secrets;
mod session;
mod shelf;
mod snapshots;
mod ssh;
mod tokens;
pub(crate) mod transfer;
mod whereabouts;

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

pub(crate) use self::access::{FIRST_KEY, key_fingerprint, new_api_key, new_key};
use self::database::TooNew;
pub(crate) use self::database::{Database, Row, connect};
pub(crate) use self::keys::Purpose;
use self::linked::Linked;
pub(crate) use self::machines::{Invitation, MachineRow};
use self::nursery::Nursery;
use self::parameters::Parameters;
pub(crate) use self::plugins::Need;
pub(crate) use self::postgres::Address;
use self::postgres::Server;
pub(crate) use self::sandboxes::{SandboxRow, Search};
pub(crate) use self::snapshots::SnapshotRow;
pub(crate) use self::whereabouts::Journey;
use crate::compiler::Compiler;
use crate::error::Result;
use crate::seal::MasterKey;

/// The schema's version is the number of these that have run. A released one is never edited. Each is
/// written for both databases, with only the types INTEGER, TEXT and BLOB.
const MIGRATIONS: [&str; 2] =
    [include_str!("migrations/001-start.sql"), include_str!("migrations/002-cluster.sql")];

/// The table in which PostgreSQL lists those that have run.
const LEDGER: &str = "migrations";
const DATABASE: &str = "porthole.db";
/// What that is called once it has been copied into PostgreSQL.
pub(crate) const MOVED: &str = "moved-to-postgres.db";
/// An empty file, so that settings which lack the URL do not start a new store here.
const IN_POSTGRES: &str = "store-is-in-postgres";
pub(crate) const MASTER_KEY: &str = "master-key";
pub(crate) const NEXT_MASTER_KEY: &str = "master-key-next";
const SWEEP_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Store {
    database: Database,
    notes: Notes,
    key: MasterKey,
    key_path: PathBuf,
    linked: RefCell<Linked>,
    pub(crate) compiler: Arc<Compiler>,
}

/// What the one writer knows without asking the database.
#[derive(Default)]
struct Notes {
    writes: Cell<u64>,
    last_audit_id: Cell<Option<i64>>,
    swept_at: Cell<Option<Instant>>,
    is_in_doubt: Cell<bool>,
    nursery: RefCell<Nursery>,
    /// Whether the last transaction did.
    has_committed: Cell<bool>,
}

/// When a commit is safe from a loss of power. From a crash it always is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Durability {
    Now,
    WithTheNext,
}

/// One transaction.
pub(crate) struct Tx<'a> {
    database: &'a Database,
    notes: &'a Notes,
    key: &'a MasterKey,
    linked: &'a RefCell<Linked>,
    pub(crate) compiler: &'a Compiler,
}

impl Store {
    /// In SQLite, unless there is an address.
    pub(crate) fn open(folder: &Path, address: Option<&Address>) -> anyhow::Result<Self> {
        backup::settle(folder).context("cannot finish a restore")?;
        let database =
            address.map_or_else(|| open_sqlite(folder), |address| open_postgres(folder, address))?;
        // A new key would not open an old store, so a missing one is then an error.
        let key_path = folder.join(MASTER_KEY);
        if !key_path.exists() && is_blank(&database)? {
            MasterKey::create(&key_path)?;
        }
        let (key, compiler) = (MasterKey::load(&key_path)?, Arc::new(Compiler::new(folder.join("compiled"))));
        let mut store =
            Self { database, notes: Notes::default(), key, key_path, linked: RefCell::default(), compiler };
        store.finish_rotation()?;
        Ok(store)
    }

    /// Keeps all of `work`, durably, or none of it.
    pub(crate) fn transact<T>(&mut self, work: impl FnOnce(&Tx<'_>) -> Result<T>) -> Result<T> {
        self.transact_as(Durability::Now, work)
    }

    pub(crate) fn transact_as<T>(
        &mut self,
        durability: Durability,
        work: impl FnOnce(&Tx<'_>) -> Result<T>,
    ) -> Result<T> {
        let tx = self.begin(durability)?;
        let result = work(&tx)?;
        tx.database.commit()?;
        tx.linked.borrow_mut().is_tentative = false;
        tx.notes.has_committed.set(true);
        Ok(result)
    }

    /// Keeps none of `work`.
    pub(crate) fn rehearse<T>(&mut self, work: impl FnOnce(&Tx<'_>) -> Result<T>) -> Result<T> {
        work(&self.begin(Durability::Now)?)
    }

    /// Grows with each row that is written.
    pub(crate) fn writes(&self) -> u64 {
        self.notes.writes.get()
    }

    /// Whether, since this was last asked, the store may have come to differ from what the roles have been told.
    pub(crate) fn is_in_doubt(&mut self) -> bool {
        self.notes.is_in_doubt.take()
    }

    fn begin(&mut self, durability: Durability) -> Result<Tx<'_>> {
        let Self { database, notes, key, linked, compiler, .. } = self;
        let begun = database.begin(durability);
        let has_reconnected = matches!(database, Database::Postgres(server) if server.has_reconnected());
        notes.is_in_doubt.update(|is_in_doubt| is_in_doubt || has_reconnected);
        if has_reconnected || linked.get_mut().is_tentative {
            linked.take();
        }
        if !notes.has_committed.take() || has_reconnected {
            notes.nursery.take();
        }
        begun.map(|()| Tx { database, notes, key, linked, compiler })
    }
}

fn open_sqlite(folder: &Path) -> anyhow::Result<Database> {
    let file = folder.join(DATABASE);
    ensure!(
        file.exists() || ![MOVED, IN_POSTGRES].iter().any(|mark| folder.join(mark).exists()),
        "this store is in PostgreSQL; set [store] url"
    );
    let connection = connect(&file, &MIGRATIONS).map_err(|error| {
        let advice = if error.is::<TooNew>() { "" } else { " (`porthole restore` replaces a damaged store)" };
        error.context(format!("cannot open {}{advice}", file.display()))
    })?;
    backup::drop_key(&connection)?;
    Ok(Database::Sqlite(connection))
}

fn open_postgres(folder: &Path, address: &Address) -> anyhow::Result<Database> {
    ensure!(
        !folder.join(DATABASE).exists(),
        "this state folder has a store in SQLite; `porthole move-store` takes that to [store] url"
    );
    let database = Database::Postgres(Server::take(address)?.into());
    database.migrate(LEDGER, &MIGRATIONS).context("cannot open the store at [store] url")?;
    porthole_runtime::write_atomically(&folder.join(IN_POSTGRES), &[])?;
    Ok(database)
}

/// Whether no control has ever started on it.
fn is_blank(database: &Database) -> Result<bool> {
    let mut is_blank = true;
    database.each("SELECT 1 FROM authorities", &[], |_| {
        is_blank = false;
        Ok(())
    })?;
    Ok(is_blank)
}

impl Tx<'_> {
    /// Keeps all of `work` or none of it, and the transaction goes on. After the outer error it cannot, as in SQLite
    /// after any.
    pub(crate) fn attempt<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<Result<T>> {
        let Database::Postgres(server) = self.database else { return work().map(Ok) };
        let outcome = server.attempt(work)?;
        if outcome.is_err() {
            self.notes.nursery.take();
        }
        if outcome.is_err() && self.linked.borrow().is_tentative {
            self.linked.take();
            self.unlink(&[]);
        }
        Ok(outcome)
    }

    /// Returns whether any row changed.
    fn write(&self, sql: &str, parameters: impl Parameters) -> Result<bool> {
        self.notes.nursery.borrow_mut().forget_what_may_change(sql);
        let rows = self.database.write(sql, &parameters.values()?)?;
        self.notes.writes.update(|writes| writes + rows);
        Ok(rows > 0)
    }

    /// A write that saves a round trip by not being waited for. If it fails, a later statement or the commit does,
    /// and with it all who share that commit. So it is not for what a caller's input can make fail. The
    /// caller keeps the nursery true.
    fn send(&self, sql: &str, parameters: impl Parameters) -> Result<()> {
        self.notes.writes.update(|writes| writes + 1);
        self.database.send(sql, parameters)
    }

    fn rows<T>(
        &self,
        sql: &str,
        parameters: impl Parameters,
        read: impl FnMut(&Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.database.rows(sql, parameters, read)
    }

    fn row<T>(
        &self,
        sql: &str,
        parameters: impl Parameters,
        read: impl FnMut(&Row<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.rows(sql, parameters, read)?.pop())
    }

    /// Deletes what is too old. Seldom, since in PostgreSQL each sweep passes over all that those before it
    /// deleted, until the next vacuum.
    fn sweep(&self) -> Result<()> {
        if self.notes.swept_at.get().is_some_and(|time| time.elapsed() < SWEEP_PAUSE) {
            return Ok(());
        }
        self.notes.swept_at.set(Some(Instant::now()));
        self.forget_old_audit().and_then(|()| self.forget_old_events())
    }

    /// One more than the highest `id` of a table.
    fn next_id(&self, table: &str) -> Result<i64> {
        let last = self
            .row(&format!("SELECT id FROM {table} ORDER BY id DESC LIMIT 1"), (), |row| Ok(row.get("id")?))?;
        Ok(last.unwrap_or(0) + 1)
    }
}

impl Drop for Tx<'_> {
    fn drop(&mut self) {
        self.database.roll_back();
    }
}

#[cfg(test)]
mod tests {
    use porthole_config::{ScopedName, Secret};

    use super::*;
    use crate::error::Error;

    fn name(tenant: &str) -> ScopedName {
        ScopedName { tenant: tenant.parse().unwrap(), name: "key".parse().unwrap() }
    }

    #[test]
    fn a_migration_runs_once_and_whole_or_not_at_all() {
        let folder = tempfile::tempdir().unwrap();
        let database = folder.path().join("db");
        let [first, second] = ["CREATE TABLE t (a); INSERT INTO t VALUES (1)", "INSERT INTO t VALUES (2)"];
        connect(&database, &[first]).unwrap();
        connect(&database, &[first, "INSERT INTO t VALUES (40); nonsense"]).unwrap_err();
        connect(&database, &[first, second]).unwrap();
        let sum: u32 = connect(&database, &[first, second])
            .unwrap()
            .query_row("SELECT sum(a) FROM t", (), |row| row.get(0))
            .unwrap();
        assert_eq!(sum, 3);
        assert!(connect(&database, &[first]).unwrap_err().to_string().contains("a newer Porthole"));
    }

    #[test]
    fn what_one_machine_had_yet_to_clear_away_stays_the_first_machines() {
        let (folder, id) = (tempfile::tempdir().unwrap(), crate::random::id());
        let old = connect(&folder.path().join(DATABASE), &MIGRATIONS[..1]).unwrap();
        old.execute("INSERT INTO departing_sandboxes VALUES (?)", [id.as_str()]).unwrap();
        let mut store = Store::open(folder.path(), None).unwrap();
        let left = store.transact(|tx| tx.departures_from(&porthole_config::Name::first_machine()));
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

        let left = store.transact(|tx| tx.all_secrets()).unwrap();
        assert_eq!(
            left.iter().map(|secret| (&secret.name, secret.value.expose())).collect::<Vec<_>>(),
            [(&name("other"), "other")]
        );
    }
}

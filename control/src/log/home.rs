//! Where the log is kept, and how one in SQLite gets to PostgreSQL.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rusqlite::{Connection, OpenFlags};

use super::write::take_in;
use crate::error::Result;
use crate::store::{Address, Database};

const SQLITE_MIGRATIONS: [&str; 2] = [include_str!("001-start.sql"), include_str!("002-totals.sql")];
const POSTGRES_MIGRATIONS: [&str; 1] = [include_str!("postgres-001-start.sql")];

const FILE: &str = "log.db";
/// What that is called once it has been copied into PostgreSQL.
const MOVED: &str = "log-moved-to-postgres.db";

/// A control that stalls in the middle of a batch must not hold up its successor for long.
const WRITER_GREETING: &str =
    "SET application_name = 'porthole-log'; SET idle_in_transaction_session_timeout = '10s'";
/// The best index depends on what is searched for.
const READER_GREETING: &str =
    "SET application_name = 'porthole-log'; SET plan_cache_mode = force_custom_plan;
                               SET default_transaction_read_only = on";

pub(super) enum Home {
    Sqlite(PathBuf),
    Postgres(Box<Address>),
}

impl Home {
    /// Also returns the connection to write on.
    pub(super) fn open(folder: &Path, address: Option<&Address>) -> anyhow::Result<(Self, Database)> {
        let Some(address) = address else {
            return Ok((Self::Sqlite(folder.join(FILE)), open_sqlite(&folder.join(FILE))?));
        };
        Ok((Self::Postgres(address.clone().into()), open_postgres(folder, address)?))
    }

    pub(super) fn connect_to_read(&self) -> Result<Database> {
        match self {
            Self::Sqlite(file) => {
                let connection = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
                // Control has no folder for temporary files.
                connection.execute_batch("PRAGMA temp_store = MEMORY")?;
                Ok(Database::Sqlite(connection))
            }
            Self::Postgres(address) => Database::aside(address, READER_GREETING),
        }
    }
}

/// If the folder has a log in SQLite, that is taken in first.
pub(crate) fn open_postgres(folder: &Path, address: &Address) -> anyhow::Result<Database> {
    let database = Database::aside(address, WRITER_GREETING)?;
    database.migrate("log_migrations", &POSTGRES_MIGRATIONS).context("cannot open the log at [store] url")?;
    let file = folder.join(FILE);
    if file.exists() {
        let old = open_sqlite(&file)?;
        take_in(&old, &database).with_context(|| format!("cannot move {} to PostgreSQL", file.display()))?;
        old.run("PRAGMA wal_checkpoint(TRUNCATE)")?;
        drop(old);
        fs::rename(file, folder.join(MOVED))?;
        File::open(folder)?.sync_all()?;
    }
    Ok(database)
}

fn open_sqlite(file: &Path) -> anyhow::Result<Database> {
    let open = || {
        let connection = crate::store::connect(file, &SQLITE_MIGRATIONS)?;
        connection.execute_batch("PRAGMA secure_delete = OFF; PRAGMA journal_size_limit = 8000000;")?;
        anyhow::Ok(Database::Sqlite(connection))
    };
    open().with_context(|| format!("cannot open {}", file.display()))
}

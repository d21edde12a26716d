//! Opens the egress log in SQLite or PostgreSQL, and imports an SQLite log into PostgreSQL.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::write::import;
use crate::error::Result;
use crate::store::PostgresConfig;
use crate::store::sql::{ConnectionKind, Database, open_sqlite_file, open_sqlite_to_read};

const SQLITE_MIGRATIONS: [&str; 4] = [
    include_str!("001-start.sql"),
    include_str!("002-totals.sql"),
    include_str!("003-tokens.sql"),
    include_str!("004-export.sql"),
];
const POSTGRES_MIGRATIONS: [&str; 3] =
    [include_str!("postgres-001-start.sql"), include_str!("003-tokens.sql"), include_str!("004-export.sql")];

const FILE: &str = "log.db";
/// The name of the SQLite file after it has been imported into PostgreSQL.
const MOVED_FILE: &str = "log-moved-to-postgres.db";

/// The timeout keeps a control that stalls in the middle of a batch from blocking the others.
const WRITER_SETUP: &str =
    "SET application_name = 'porthole-log'; SET idle_in_transaction_session_timeout = '10s'";
/// Each search gets its own plan, because the best index depends on the values searched for.
const READER_SETUP: &str = "SET application_name = 'porthole-log'; SET plan_cache_mode = force_custom_plan;
                               SET default_transaction_read_only = on";

pub(super) enum Backend {
    Sqlite(PathBuf),
    Postgres(Box<PostgresConfig>),
}

impl Backend {
    /// Opens the log's database. Returns the backend, and the connection for writing to the log.
    pub(super) fn open(folder: &Path, postgres: Option<&PostgresConfig>) -> anyhow::Result<(Self, Database)> {
        let Some(postgres) = postgres else {
            return Ok((Self::Sqlite(folder.join(FILE)), open_sqlite(&folder.join(FILE))?));
        };
        Ok((Self::Postgres(postgres.clone().into()), open_postgres(folder, postgres)?))
    }

    pub(super) fn connect_to_read(&self) -> Result<Database> {
        match self {
            Self::Sqlite(file) => open_sqlite_to_read(file),
            Self::Postgres(postgres) => {
                Database::postgres(postgres, ConnectionKind::Auxiliary { setup: READER_SETUP })
            }
        }
    }
}

pub(super) fn connect_to_write(postgres: &PostgresConfig) -> Result<Database> {
    Database::postgres(postgres, ConnectionKind::Auxiliary { setup: WRITER_SETUP })
}

/// First imports the folder's SQLite log, if there is one.
pub(crate) fn open_postgres(folder: &Path, postgres: &PostgresConfig) -> anyhow::Result<Database> {
    let database = connect_to_write(postgres)?;
    database.migrate("log_migrations", &POSTGRES_MIGRATIONS).context("cannot open the log at [store] url")?;
    let file = folder.join(FILE);
    if file.exists() {
        let old = open_sqlite(&file)?;
        import(&old, &database).with_context(|| format!("cannot move {} to PostgreSQL", file.display()))?;
        old.run("PRAGMA wal_checkpoint(TRUNCATE)")?;
        drop(old);
        fs::rename(file, folder.join(MOVED_FILE))?;
        File::open(folder)?.sync_all()?;
    }
    Ok(database)
}

fn open_sqlite(file: &Path) -> anyhow::Result<Database> {
    let open = || {
        let connection = open_sqlite_file(file, &SQLITE_MIGRATIONS)?;
        connection.execute_batch("PRAGMA secure_delete = OFF; PRAGMA journal_size_limit = 8000000;")?;
        anyhow::Ok(Database::Sqlite(connection))
    };
    open().with_context(|| format!("cannot open {}", file.display()))
}

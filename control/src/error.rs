//! Why an operation or a query was refused or failed.

use porthole_config::Name;
use porthole_config::document::Diagnostic;
use porthole_wire::host::Refusal;
use tokio_postgres::error::SqlState;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("send the API key as `Authorization: Bearer <key>`")]
    Unauthorized,
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    /// The change would break a constraint, such as a unique name.
    #[error("{0}")]
    Conflict(String),
    /// The requested rows are older than the store retains.
    #[error("{0}")]
    Gone(String),
    #[error(transparent)]
    Host(#[from] Refusal),
    #[error("{0}")]
    PullFailed(String),
    #[error("the sandbox stays on `{0}`: {1}")]
    MigrationFailed(Name, Refusal),
    #[error("{0}")]
    TooLarge(String),
    #[error("this key has {0} calls open, which is the limit; end some, or use another key")]
    TooManyCalls(usize),
    #[error("this is refused for the tenant `{0}`: {1}")]
    QuotaExceeded(Name, String),
    #[error("{0}")]
    DomainUnproven(String),
    #[error("the tenant's keys can make {0} calls a second; wait, and try again")]
    RateExceeded(u32),
    #[error("too many calls are waiting, and nothing was changed; try again")]
    TooManyWaiting,
    #[error("too many unknown tokens or names are waiting to be looked up; try again")]
    Overloaded,
    #[error("the disk is full, and nothing was changed; make room, as by deleting sandboxes or snapshots")]
    DiskFull,
    #[error("PostgreSQL is unavailable: {0}")]
    Unavailable(String),
    #[error("no control is the leader; PostgreSQL may be down")]
    NoLeader,
    #[error("control is being replaced, and nothing was changed; try again")]
    Draining,
    #[error("{0:#}")]
    Internal(#[from] anyhow::Error),
}

impl Error {
    pub(crate) fn taken(kind: &str, name: &Name) -> Self {
        Self::Conflict(format!("there is already a {kind} named `{name}`"))
    }

    pub(crate) fn missing(kind: &str, name: &Name) -> Self {
        Self::NotFound(format!("there is no {kind} named `{name}`"))
    }

    pub(crate) fn body_too_large(limit: usize) -> Self {
        Self::TooLarge(format!("a request's body can have at most {limit} bytes"))
    }

    pub(crate) fn connection_lost() -> Self {
        Self::Unavailable("the connection was lost".into())
    }
}

impl From<porthole_config::Invalid> for Error {
    fn from(invalid: porthole_config::Invalid) -> Self {
        Self::Invalid(invalid.0)
    }
}

impl From<porthole_plugin_host::Error> for Error {
    fn from(error: porthole_plugin_host::Error) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<Diagnostic> for Error {
    fn from(diagnostic: Diagnostic) -> Self {
        Self::Invalid(diagnostic.to_string())
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(rusqlite::ErrorCode::DiskFull) => Self::DiskFull,
            _ => Self::Internal(anyhow::Error::new(error).context("the store failed")),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::StorageFull => Self::DiskFull,
            _ => Self::Internal(error.into()),
        }
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        let is_lost = error.is_closed()
            || std::error::Error::source(&error).is_some_and(|cause| cause.is::<std::io::Error>());
        match error.code() {
            Some(&SqlState::DISK_FULL) => Self::DiskFull,
            Some(&SqlState::CHARACTER_NOT_IN_REPERTOIRE) => {
                Self::Invalid("text cannot hold a NUL character".into())
            }
            // A server that is shutting down reports an error of class 57.
            code if is_lost || code.is_some_and(|code| code.code().starts_with("57")) => {
                Self::connection_lost()
            }
            _ => Self::Internal(anyhow::Error::new(error).context("the store failed")),
        }
    }
}

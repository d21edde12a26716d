//! Why an operation was refused or failed.

use porthole_config::Name;
use porthole_config::document::Diagnostic;
use porthole_wire::host::Refusal;

use crate::store;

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
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Gone(String),
    #[error(transparent)]
    Host(#[from] Refusal),
    #[error("the sandbox stays on `{0}`: {1}")]
    MigrationFailed(Name, Refusal),
    #[error("a request's body can have at most {0} bytes")]
    TooLarge(usize),
    #[error("this key has {0} calls open, which is the limit; end some, or use another key")]
    TooManyCalls(usize),
    #[error("{}", store::Error::DiskFull)]
    DiskFull,
    #[error("PostgreSQL is unavailable: {0}")]
    StoreUnavailable(String),
    #[error("no control is the leader; PostgreSQL may be down")]
    NoLeader,
    #[error("control is being replaced, and nothing was changed; try again")]
    Draining,
    #[error("{0:#}")]
    Internal(#[from] anyhow::Error),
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

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        store::Error::from(error).into()
    }
}

impl From<store::Error> for Error {
    fn from(error: store::Error) -> Self {
        match error {
            store::Error::Invalid(message) => Self::Invalid(message),
            store::Error::NotFound(message) => Self::NotFound(message),
            store::Error::Conflict(message) => Self::Conflict(message),
            store::Error::Expired(message) => Self::Gone(message),
            store::Error::DiskFull => Self::DiskFull,
            store::Error::Unavailable(reason) => Self::StoreUnavailable(reason),
            store::Error::Internal(error) => Self::Internal(error),
        }
    }
}

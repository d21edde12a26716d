//! Why an operation was refused or failed.

use porthole_config::Name;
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
    Internal(#[source] anyhow::Error),
}

/// Whatever can fail a query fails an operation in the same way.
impl<E> From<E> for Error
where
    store::Error: From<E>,
{
    fn from(error: E) -> Self {
        match store::Error::from(error) {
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

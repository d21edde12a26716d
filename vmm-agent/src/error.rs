//! The host's error type: a message for people, and an [`ErrorKind`] for code to match on.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use porthole_wire::host::Refusal;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Error {
    pub(crate) kind: ErrorKind,
    /// Includes every cause, outermost first.
    message: String,
}

#[derive(Debug, PartialEq)]
pub(crate) enum ErrorKind {
    /// The caller gets exactly this refusal, without any context that is added later.
    Refused(Refusal),
    DiskFull,
    TimedOut,
    /// A VMM's REST API responded with an error status.
    VmmRejected,
    /// The VMM started but rejected the VM's saved state, so a retry cannot succeed.
    Unloadable,
    Other,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// Prefixes the message, and keeps the kind.
    pub(crate) fn context(self, context: impl Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    pub(crate) fn unloadable(self) -> Self {
        Self { kind: ErrorKind::Unloadable, ..self.context("cannot load the saved VM") }
    }

    fn with_causes(kind: ErrorKind, error: impl Into<anyhow::Error>) -> Self {
        Self { kind, message: format!("{:#}", error.into()) }
    }
}

impl From<Error> for Refusal {
    fn from(Error { kind, message }: Error) -> Self {
        match kind {
            ErrorKind::Refused(refusal) => refusal,
            ErrorKind::DiskFull => Self::DiskFull(message),
            ErrorKind::TimedOut | ErrorKind::VmmRejected | ErrorKind::Unloadable | ErrorKind::Other => {
                Self::Failed(message)
            }
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self { message: refusal.to_string(), kind: ErrorKind::Refused(refusal) }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let is_full = error.kind() == io::ErrorKind::StorageFull;
        Self::with_causes(if is_full { ErrorKind::DiskFull } else { ErrorKind::Other }, error)
    }
}

macro_rules! convert_to_kind {
    ($kind:ident: $($source:ty),+) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::with_causes(ErrorKind::$kind, error)
            }
        }
    )+};
}

convert_to_kind!(TimedOut: tokio::time::error::Elapsed);
convert_to_kind!(Other: anyhow::Error, age::DecryptError, age::EncryptError, http::Error, hyper::Error, porthole_netd::Error);
convert_to_kind!(Other: rustix::io::Errno, serde_json::Error, std::num::ParseIntError, tokio::task::JoinError);

/// Like `anyhow::Context`, but keeps the [`ErrorKind`].
pub(crate) trait Context<T>: Sized {
    fn with_context<C: Display>(self, context: impl FnOnce() -> C) -> Result<T>;

    fn context(self, context: impl Display) -> Result<T> {
        self.with_context(|| context)
    }
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn with_context<C: Display>(self, context: impl FnOnce() -> C) -> Result<T> {
        self.map_err(|error| error.into().context(context()))
    }
}

impl<T> Context<T> for Option<T> {
    fn with_context<C: Display>(self, context: impl FnOnce() -> C) -> Result<T> {
        self.ok_or_else(|| Error::new(ErrorKind::Other, context()))
    }
}

/// Fails with [`ErrorKind::TimedOut`] if `work` takes longer than `limit`.
pub(crate) async fn with_timeout<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, work).await?
}

/// Returns an error of kind [`ErrorKind::Other`], with a formatted message.
macro_rules! bail {
    ($($format:tt)+) => {
        return Err($crate::error::Error::new($crate::error::ErrorKind::Other, format!($($format)+)))
    };
}

macro_rules! ensure {
    ($condition:expr, $($format:tt)+) => {
        if !$condition {
            $crate::error::bail!($($format)+)
        }
    };
}

pub(crate) use {bail, ensure};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn context_does_not_change_which_refusal_an_error_yields() {
        let refusal = |error: Error| Refusal::from(error.context("outer"));
        let io = |kind| Error::from(io::Error::new(kind, "inner"));
        assert_eq!(
            refusal(Refusal::OutOfMemory("inner".into()).into()),
            Refusal::OutOfMemory("inner".into())
        );
        assert_eq!(refusal(io(io::ErrorKind::StorageFull)), Refusal::DiskFull("outer: inner".into()));
        assert_eq!(refusal(io(io::ErrorKind::NotFound)), Refusal::Failed("outer: inner".into()));
        assert_eq!(
            refusal(io(io::ErrorKind::BrokenPipe).unloadable()),
            Refusal::Failed("outer: cannot load the saved VM: inner".into())
        );
    }
}

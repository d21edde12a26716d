//! Why a rule cannot match a part of a request.

pub type Known<T> = Result<T, Gap>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gap {
    /// No rule needed the part when the request began, or the request is rebuilt from the log.
    NotRead,
    /// The reason goes into the log, so it can never quote the request.
    Unreadable(&'static str),
    /// The request is understood, and exceeds what a service's key is for.
    OutOfScope(&'static str),
}

impl Gap {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NotRead => "the policy changed after the request had been read",
            Self::Unreadable(reason) | Self::OutOfScope(reason) => reason,
        }
    }
}

pub(crate) fn require(holds: bool, reason: &'static str) -> Known<()> {
    if holds { Ok(()) } else { Err(Gap::Unreadable(reason)) }
}

pub(crate) fn in_scope(holds: bool, reason: &'static str) -> Known<()> {
    if holds { Ok(()) } else { Err(Gap::OutOfScope(reason)) }
}

//! Finds out which repositories a GraphQL operation or a search touches at GitHub.

mod graphql;

pub(super) mod search;

use std::collections::BTreeSet;

pub(super) use self::graphql::targets_of_operation;
use super::gap::{Known, require};

pub(crate) type Targets = BTreeSet<Target>;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Target {
    /// As `owner/name`, in lower case.
    Repository(String),
    /// Must be a repository, or a part of one.
    Reference(Reference),
    /// May also be a person or a team, as an assignee is.
    Participant(Reference),
}

/// An id whose repository only GitHub knows.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reference {
    /// A GraphQL node's id.
    Node(String),
    /// A repository's number, as in the `Link` header of a page of results.
    Number(u64),
}

/// What a [`Reference`] belongs to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Owner {
    Repository(String),
    /// The reference is a user, a bot or a team.
    Account,
    Unknown,
}

impl Target {
    pub(super) fn repository(owner: &str, name: &str) -> Known<Self> {
        let is_plain = |part: &str| {
            part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
                && !["", ".", ".."].contains(&part)
        };
        require(is_plain(owner) && is_plain(name), "it names no valid repository")?;
        Ok(Self::Repository(format!("{owner}/{name}").to_ascii_lowercase()))
    }
}

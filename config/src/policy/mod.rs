//! Egress policies: the file format, and the one evaluator behind DNS, nftables, the gateway, `explain` and
//! `check`.
//!
//! A policy file is parsed (`file`, `rule`, `inject_table`, `service`, `includes`) and compiled into indexes (`compiled`,
//! `table`). The `evaluator` then turns an `attempt` into a `verdict`, which is logged as a `log_event`.
//!
//! Outcomes and effects are matched exhaustively and rules are destructured field by field, so that a new
//! kind of verdict or rule does not compile until every place has handled it.

#![warn(clippy::wildcard_enum_match_arm)]

mod addressing;
mod attempt;
mod call;
mod compiled;
mod conditions;
mod decision;
mod evaluator;
mod file;
mod firewall;
mod github_scope;
mod glob;
mod host_index;
mod includes;
mod inject_table;
mod learn;
mod limits;
mod lint;
mod list;
mod log_event;
mod login;
mod other_protocols;
mod path;
mod placeholder;
mod reading;
mod request_index;
mod restriction;
mod rule;
mod rule_text;
mod service;
mod suggest;
mod table;
mod validate;
mod verdict;

pub use self::addressing::Addressing;
pub use self::attempt::{Approver, Attempt, Content, RequestLine, Transport};
pub use self::compiled::{Injection, Policy};
pub use self::evaluator::{Evaluator, MISSING_HOST_NAME};
pub use self::file::Mode;
pub use self::firewall::{Opening, Openings};
pub use self::includes::{PRESETS, Sources, preset};
pub use self::inject_table::{Budget, GuestCredentials, Service};
pub use self::learn::learn;
pub use self::limits::EffectiveLimits;
pub use self::log_event::{Event, Protocol};
pub use self::login::{GitCommand, Login, PostgresLogin, SshLogin};
pub use self::path::PathPattern;
pub use self::placeholder::PlaceholderShape;
pub use self::restriction::Restriction;
pub use self::rule_text::with_rules;
pub use self::suggest::Breadth;
pub use self::verdict::{Cause, Outcome, SourceLocation, Verdict};

#[cfg(any(test, fuzzing))]
pub mod invariants;
#[cfg(test)]
mod tests;

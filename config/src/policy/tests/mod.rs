//! Helpers for the policy tests.

mod injections;
mod inspection;
mod learning;
mod model;
mod parsing;
mod requests;
mod verdicts;

use std::sync::Arc;

use super::invariants::is_forwarded;
use super::*;
use crate::address::Peer;
use crate::document::{Diagnostic, Document};
use crate::{Host, Name, Port};

const EXAMPLE: &str = include_str!("../../../examples/agent.toml");

fn document(name: &str, rules: &str) -> Document {
    let text = if rules.contains("name = ") { rules.into() } else { format!("name = '{name}'\n{rules}") };
    Document { file: format!("{name}.toml"), text }
}

fn parse(rules: &str) -> Result<Policy, Diagnostic> {
    Policy::compile(&document("p", rules), |_| None)
}

fn under(ceiling: Option<&str>, rules: &str) -> Evaluator {
    let ceiling = ceiling.map(|rules| Arc::new(Policy::compile(&document("top", rules), |_| None).unwrap()));
    let policy = Some(Arc::new(parse(rules).unwrap()));
    Evaluator { policy, ceiling, previews: "preview.test".parse().ok(), ..Evaluator::default() }
}

fn evaluator(rules: &str) -> Evaluator {
    under(None, rules)
}

/// `[METHOD] URL [@ADDRESS]`. This machine is 203.0.113.1, and Porthole has its port 7070.
fn attempt(text: &str) -> Attempt {
    let (request, address) =
        text.split_once(" @").map_or((text, None), |(request, at)| (request, at.parse().ok()));
    let (method, url) = request.split_once(' ').unwrap_or(("GET", request));
    let attempt = Attempt::from_url(url, method).unwrap();
    let address = if let Host::Address(address) = attempt.host { Some(address) } else { address };
    let peer =
        address.map(|address| Peer::new(address, &[[203, 0, 113, 1].into()], attempt.port.get() == 7070));
    Attempt { peer, ..attempt }
}

fn summary(verdict: &Verdict) -> String {
    let cause = verdict.cause().map(|cause| format!("{cause:?}"));
    let parts =
        [Some(verdict.outcome.to_string()), cause, verdict.rule.as_ref().map(SourceLocation::to_string)];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_verdicts(evaluator: &Evaluator, table: &[(&str, &str)]) {
    for (tried, expected) in table {
        assert_eq!(summary(&evaluator.evaluate(&attempt(tried))), *expected, "{tried}");
    }
}

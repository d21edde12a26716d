//! Helpers for the policy tests.

mod asking;
mod conditions;
mod injections;
mod inspection;
mod learning;
mod model;
mod parsing;
mod requests;
mod services;
mod suggestions;
mod verdicts;

use std::sync::Arc;

use serde_json::json;

use super::invariants::is_forwarded;
use super::*;
use crate::address::Peer;
use crate::document::{Diagnostic, Document};
use crate::request::{Details, Gap, Head, Reads};
use crate::{Host, Name, Port};

const EXAMPLE: &str = include_str!("../../../examples/agent.toml");

fn document(name: &str, rules: &str) -> Document {
    let text = if rules.split("[[service]]").next().is_some_and(|top| top.contains("name = ")) {
        rules.into()
    } else {
        format!("name = '{name}'\n{rules}")
    };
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

/// `METHOD URL`, then a header on each line, a blank line, and the body. It is read as far as the rules need.
fn request(evaluator: &Evaluator, text: &str) -> Attempt {
    let reads = evaluator.reads(&read_request(&Reads::default(), text));
    read_request(&reads.unwrap_or_default(), text)
}

fn read_request(reads: &Reads, text: &str) -> Attempt {
    let (head, body) = text.split_once("\n\n").unwrap_or((text, ""));
    let mut lines = head.lines();
    let (method, url) = lines.next().unwrap().split_once(' ').unwrap();
    let fields = lines.filter_map(|line| line.split_once(": "));
    let mut headers = http::HeaderMap::from_iter(
        fields.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())),
    );
    headers.entry("content-type").or_insert("application/json".parse().unwrap());
    let uri = format!("http://{}", url.trim_start_matches("http://")).parse().unwrap();
    let body =
        if headers.contains_key("upgrade") { Err(Gap::Unreadable("upgrade")) } else { Ok(body.as_bytes()) };
    let details = Details::read(reads, Head { uri: &uri, headers: &headers }, body);
    Attempt {
        content: RequestLine::of(method, &uri, &headers).into(),
        details: Some(details.into()),
        ..attempt(url)
    }
}

#[track_caller]
fn assert_requests(evaluator: &Evaluator, table: &[(&str, &str)]) {
    for (text, expected) in table {
        assert_eq!(summary(&evaluator.evaluate(&request(evaluator, text))), *expected, "{text:.300}");
    }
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

//! Invariants of the evaluator for any policy and request, shared by the property tests and the fuzzer.

use std::sync::Arc;

use super::{Attempt, Content, Evaluator, Outcome, Policy, Verdict, path};
use crate::Host;
use crate::document::Document;

/// The first line of `text` is `METHOD URL`, and the rest is a policy.
pub fn check(text: &str) {
    let (request, rules) = text.split_once('\n').unwrap_or_default();
    let compile =
        |text: String| Policy::compile(&Document { file: "p.toml".into(), text }, |_| None).map(Arc::new);
    let policy = match compile(rules.into()) {
        Ok(policy) => policy,
        Err(diagnostic) => {
            return assert!(diagnostic.file != "p.toml" || diagnostic.line <= rules.split('\n').count());
        }
    };
    assert!(policy.warnings().iter().all(|warning| warning.line > 0));
    let (method, url) = request.split_once(' ').unwrap_or(("GET", request));
    let Ok(attempt) = Attempt::from_url(url, method) else { return };
    if let Content::Request(line) = &attempt.content {
        let patterns = policy.rules.iter().flat_map(|(.., rule)| rule.paths.iter());
        patterns.for_each(|pattern| path::invariants::check(pattern, &line.path));
    }

    let under = |policy: &Arc<Policy>| Evaluator { policy: Some(Arc::clone(policy)), ..Evaluator::default() };
    let evaluator = under(&policy);
    let is_allowed = evaluator.evaluate(&attempt).outcome == Outcome::Allowed;
    let capped = Evaluator { ceiling: Some(policy), ..evaluator.clone() };
    assert_eq!(
        is_forwarded(&capped.evaluate(&attempt)),
        is_allowed,
        "a ceiling is enforced, and adds nothing"
    );
    if !is_allowed {
        return;
    }

    assert!(is_forwarded(&evaluator.evaluate(&Attempt { content: Content::Unknown, ..attempt.clone() })));
    let (key, address) = match &attempt.host {
        Host::Name(name) => {
            assert!(is_forwarded(&evaluator.evaluate_lookup(name)), "what is allowed can be looked up");
            ("hosts", crate::link::SYNTHETIC_NETWORK.into())
        }
        Host::Address(address) => ("cidrs", *address),
    };
    if let std::net::IpAddr::V4(address) = address {
        let is_open = evaluator.openings().openings.iter().any(|opening| {
            opening.ports.contains(attempt.port)
                && opening.addresses.iter().any(|(first, last)| (*first..=*last).contains(&address))
        });
        assert!(is_open, "what is allowed passes the firewall");
    }
    if let Ok(stricter) = compile(format!("{rules}\n[[deny]]\n{key} = ['{}']", attempt.host)) {
        assert_ne!(under(&stricter).evaluate(&attempt).outcome, Outcome::Allowed, "deny beats allow");
    }
}

pub(super) fn is_forwarded(verdict: &Verdict) -> bool {
    match verdict.outcome {
        Outcome::Allowed | Outcome::Audited => true,
        Outcome::Asked | Outcome::Denied => false,
    }
}

//! Suggests the narrowest rule that would allow a logged attempt under today's policy.

use std::sync::Arc;

use super::learn::learn;
use super::rule_text::{RuleText, with_rules};
use super::{Attempt, Cause, Content, Evaluator, Event, Outcome, Policy, Protocol, Verdict};
use crate::{Host, Name, PortSet};

/// Which traffic a suggested rule is to allow.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Breadth {
    Request,
    /// Anything to the host and port.
    Host,
}

impl Evaluator {
    /// The text of an `[[allow]]` table. The error says why no rule is suggested.
    pub fn suggest_rule(&self, event: &Event, breadth: Breadth) -> Result<String, String> {
        let policy = self
            .policy
            .as_ref()
            .ok_or("the sandbox has no policy: give it one with `porthole sandbox set --policy`")?;
        let host: Host =
            event.host.as_deref().and_then(|host| host.parse().ok()).ok_or("it names no valid host")?;
        let is_by_rules = !matches!(
            event.cause,
            Some(
                Cause::Limit
                    | Cause::Pin
                    | Cause::Restriction
                    | Cause::Plugin
                    | Cause::Unsupported
                    | Cause::Unreadable
                    | Cause::AmbiguousRequest
            )
        );
        // A reason mentions `inspect = false` only if the host is inspected by default, rather than because a rule
        // requires it.
        let must_splice = event.reason.as_ref().is_some_and(|reason| reason.contains("`inspect = false`"));
        if event.verdict == Outcome::Allowed {
            return Err("it was allowed".into());
        } else if !is_by_rules || event.cause == Some(Cause::NotHttp) && !must_splice {
            return Err(format!("no added rule would help: {}", event.reason.as_deref().unwrap_or_default()));
        }

        let helps = |verdict: &Verdict| {
            verdict.outcome == Outcome::Allowed && !(must_splice && verdict.inspects_http())
        };
        let today = self.reevaluate(event).ok_or("it has no port")?;
        if helps(&today) {
            return Err(match self.reads_more_than_logged(event) {
                true => {
                    "a rule reads this request's query, headers or body, which are not logged; edit that rule"
                        .into()
                }
                false => "the policy allows it now".into(),
            });
        }
        let rule = self.narrowest_rule(host, event, breadth, must_splice)?;
        let mut sources = policy.sources().clone();
        sources.document.text = with_rules(&sources.document.text, &rule);
        let extended = Policy::from_sources(&sources)
            .map_err(|error| format!("the policy cannot take another rule: {error}"))?;
        let extended = Self { policy: Some(Arc::new(extended)), ..self.clone() };
        match extended.reevaluate(event) {
            Some(verdict) if helps(&verdict) => Ok(rule),
            verdict => {
                let reason = verdict.and_then(|verdict| verdict.reason());
                Err(format!(
                    "no added rule would help: {}",
                    reason.as_deref().unwrap_or("another rule or the ceiling inspects this host")
                ))
            }
        }
    }

    /// The verdict that a logged attempt would get. What the log lacks counts in the attempt's favour.
    pub fn reevaluate(&self, event: &Event) -> Option<Verdict> {
        match event.protocol {
            Protocol::Dns => Some(self.evaluate_lookup(&event.host.as_ref()?.parse().ok()?)),
            Protocol::Tcp
            | Protocol::Tls
            | Protocol::Http
            | Protocol::Https
            | Protocol::Postgres
            | Protocol::Ssh
            | Protocol::Udp
            | Protocol::Icmp
            | Protocol::Other => Some(self.evaluate(&event.attempt()?)),
        }
    }

    /// Whether the verdict on a logged request could depend on parts that the log lacks.
    pub fn reads_more_than_logged(&self, event: &Event) -> bool {
        let Some(mut attempt) = event.attempt() else { return false };
        let optimistic = self.evaluate(&attempt).outcome;
        attempt.details.iter_mut().for_each(|details| Arc::make_mut(details).is_hypothetical = false);
        self.evaluate(&attempt).outcome != optimistic
    }

    fn narrowest_rule(
        &self,
        host: Host,
        event: &Event,
        breadth: Breadth,
        must_splice: bool,
    ) -> Result<String, String> {
        let host = host.name().and_then(|name| name.host_of_service()).map_or(host, Host::Name);
        let Some(attempt) = event.attempt() else {
            // After a denied DNS query the guest never connects, so the port is unknown.
            let learned =
                learn(&Name::default_tenant(), &[Event { cause: Some(Cause::Host), ..event.clone() }]);
            return learned
                .find("[[allow]]")
                .map(|start| learned[start..].into())
                .ok_or("its name is not public".into());
        };
        let is_private = attempt.peer().map(|peer| !crate::address::is_public(peer.address));
        let says_private = self.policy.iter().zip(host.name()).any(|(policy, name)| {
            // Without an address, only a rule for exactly this name shows that the name is private.
            policy.tables.opening_name(name, is_private.is_none()).iter().any(|bucket| bucket.is_private)
        });
        if is_private == Some(true) && !says_private {
            return Err("its address is not public, so write the rule for it by hand".into());
        }
        let is_private = is_private.unwrap_or(says_private);
        let mut rule = RuleText {
            hosts: vec![host],
            transport: attempt.transport,
            ports: PortSet::from_iter([attempt.port.into()]),
            is_private,
            must_splice,
            ..RuleText::default()
        };
        let is_request = matches!(attempt.content, Content::Request(_)) && attempt.host.name().is_some();
        if is_request && breadth == Breadth::Request {
            let is_rpc = event.is_mcp
                || event.method.as_deref() == Some("POST")
                    && event.path.as_deref().is_some_and(is_usual_rpc_path);
            if is_rpc && event.mcp_tools.is_empty() && event.graphql.is_empty() {
                return Err("a rule for its path would allow every tool or operation there, so add one for a request that names some".into());
            }
            rule.confine_to(event)
                .ok_or("its path, tools or fields are unusual, so write the rule for it by hand")?;
        } else if self.filters_requests(&attempt) {
            return Err(
                "a rule for the whole port would lift the limits that other rules set on its requests".into(),
            );
        }
        Ok(rule.to_string())
    }

    fn filters_requests(&self, attempt: &Attempt) -> bool {
        self.policy.as_ref().is_some_and(|policy| {
            policy.tables.allow.matching(attempt).best(|rules| rules.filtered).is_some()
        })
    }
}

fn is_usual_rpc_path(path: &str) -> bool {
    ["/mcp", "/graphql"].iter().any(|ending| path.trim_end_matches('/').ends_with(ending))
}

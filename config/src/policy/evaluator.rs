//! Judges for one sandbox: its policy, in its mode, under the operator's ceiling.

use std::net::IpAddr;
use std::sync::Arc;

use super::limits::Limits;
use super::ruling::Ruling;
use super::verdict::Inspection;
use super::{Attempt, Cause, Content, EffectiveLimits, Injection, Mode, Outcome, Policy, Transport, Verdict};
use crate::{Host, HostName, Port, PortSet};

/// Why traffic is denied that goes to a name's real address, and is neither HTTP nor TLS with that name.
pub const MISSING_HOST_NAME: &str =
    "on ports 80 and 443 traffic must name its host, unless the host's rule has some other port too";

/// The default one denies everything.
#[derive(Debug, Clone, Default)]
pub struct Evaluator {
    pub policy: Option<Arc<Policy>>,
    /// Always enforced, whatever its own mode.
    pub ceiling: Option<Arc<Policy>>,
    pub is_quarantined: bool,
    /// The previews' domain. Its names are other sandboxes, and no wildcard matches them.
    pub previews: Option<HostName>,
    /// Whether Porthole has made the guest trust the gateway's root. Only then is TLS inspected by default.
    pub guest_has_roots: bool,
}

/// How DNS answers for a name that passes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Addressing {
    /// Only HTTP and TLS are expected, and they carry the name.
    Real,
    /// The address itself has to tell the gateway the name.
    Synthetic,
}

impl Evaluator {
    pub fn evaluate(&self, attempt: &Attempt) -> Verdict {
        let verdict = self.combine(|policy, mode| self.rule_on(policy, mode, attempt));
        if verdict.outcome != Outcome::Allowed || self.mode() == Mode::Audit {
            return verdict;
        }
        match self.injection_that_needs_http(attempt) {
            Some(injection) => Verdict {
                outcome: Outcome::Denied,
                rule: Some(injection.location.clone()),
                inspection: Inspection::Required,
                denial: Some(Cause::NotHttp),
                ..verdict
            },
            None => verdict,
        }
    }

    /// What to add so that TLS to a host is spliced. `None` unless it is ended only by default.
    pub fn how_to_splice(&self, attempt: &Attempt) -> Option<String> {
        if self.evaluate(attempt).inspection != Inspection::ByDefault || !self.injections(attempt).is_empty()
        {
            return None;
        }
        let layers = [("policy", &self.policy, self.mode()), ("ceiling", &self.ceiling, Mode::Enforce)];
        let inspecting = layers.into_iter().filter_map(|(kind, policy, mode)| {
            let policy = policy.as_ref()?;
            let (ruling, _) = self.rule_on(policy, mode, attempt);
            (ruling.inspection == Inspection::ByDefault).then(|| format!("the {kind} `{}`", policy.name))
        });
        Some(format!(
            "add `inspect = false` to an [[allow]] rule for \"{}\" in {}",
            attempt.host,
            Vec::from_iter(inspecting).join(" and in ")
        ))
    }

    /// A name that does not pass must not even be looked up, since a query can carry data out.
    /// Whoever may reach a host may also ask where its services are, at names such as `_mongodb._tcp.HOST`.
    pub fn evaluate_lookup(&self, name: &HostName) -> Verdict {
        let is_preview = self.is_preview(name);
        self.combine(|policy, _| {
            let rule = || match (policy.rule_on_name(name, is_preview), name.host_of_service()) {
                (Ruling { rule: None, .. }, Some(host)) => policy.rule_on_name(&host, is_preview),
                (ruling, _) => ruling,
            };
            (rule(), is_preview.then(rule).filter(|ruling| ruling.denial.is_some()))
        })
    }

    /// Whether traffic that carries `name` and was sent to `address` goes to the one or the other.
    pub fn attempt_for(
        &self,
        name: HostName,
        address: Option<IpAddr>,
        transport: Transport,
        port: Port,
    ) -> Attempt {
        let to = |host| Attempt::new(host, transport, port);
        let is_allowed = |attempt: &Attempt| self.evaluate(attempt).outcome == Outcome::Allowed;
        let by_name = to(Host::Name(name.clone()));
        let by_address = address.map(|address| Attempt { claimed: Some(name), ..to(Host::Address(address)) });
        by_address.filter(|by_address| !is_allowed(&by_name) && is_allowed(by_address)).unwrap_or(by_name)
    }

    pub fn addressing(&self, name: &HostName) -> Addressing {
        let is_preview = self.is_preview(name);
        let is_plain = |policy: &Arc<Policy>| {
            policy.ports_to(name, Transport::Tcp, is_preview).without(&PortSet::web()).is_empty()
                && policy.ports_to(name, Transport::Udp, is_preview).is_empty()
                && !policy.allowing(name, is_preview).iter().any(|shelf| shelf.is_private)
        };
        if self.policy.as_ref().is_none_or(is_plain) { Addressing::Real } else { Addressing::Synthetic }
    }

    pub fn injections(&self, attempt: &Attempt) -> Vec<&Injection> {
        match (&self.policy, &attempt.host, attempt.transport) {
            (Some(policy), Host::Name(name), Transport::Tcp) => policy.injections_for(name, attempt.port),
            _ => Vec::new(),
        }
    }

    /// The injections that add credentials to a host's requests, on any of its ports.
    pub fn credential_injections(&self, host: &HostName) -> Vec<&Injection> {
        let all = self.policy.iter().flat_map(|policy| policy.injections_to(host));
        all.filter(|injection| !injection.setup.secrets.is_empty()).collect()
    }

    pub fn limits(&self) -> EffectiveLimits {
        let limits =
            |policy: &Option<Arc<Policy>>| policy.as_ref().map_or(Limits::default(), |policy| policy.limits);
        limits(&self.policy).under(limits(&self.ceiling))
    }

    pub fn mode(&self) -> Mode {
        self.policy.as_ref().map_or(Mode::Enforce, |policy| policy.mode)
    }

    fn is_preview(&self, name: &HostName) -> bool {
        self.previews.as_ref().is_some_and(|domain| name.is_below(domain))
    }

    fn rule_on(&self, policy: &Policy, mode: Mode, attempt: &Attempt) -> (Ruling, Option<Ruling>) {
        let is_preview =
            attempt.host.name().or(attempt.claimed.as_ref()).is_some_and(|name| self.is_preview(name));
        policy.rule_on(attempt, is_preview, self.guest_has_roots && mode == Mode::Enforce)
    }

    /// Bytes that passed unread would go without the injection's key, and could carry a key of the guest's own.
    fn injection_that_needs_http(&self, attempt: &Attempt) -> Option<&Injection> {
        let is_web = match attempt.content {
            Content::Opaque => attempt.port.is_web(),
            Content::ServerFirst => false,
            Content::Unknown | Content::Request(_) => return None,
        };
        self.injections(attempt).into_iter().find(|injection| is_web || injection.lists(attempt.port))
    }

    fn combine(&self, rule: impl Fn(&Policy, Mode) -> (Ruling, Option<Ruling>)) -> Verdict {
        let Some(policy) = self.policy.as_ref().filter(|_| !self.is_quarantined) else {
            return Verdict {
                outcome: Outcome::Denied,
                policy: self.policy.as_ref().map(|policy| policy.name.clone()),
                rule: None,
                inspection: Inspection::Off,
                denial: Some(if self.is_quarantined { Cause::Quarantine } else { Cause::NoPolicy }),
                by_ceiling: false,
            };
        };
        let own = verdict(policy, policy.mode, rule(policy, policy.mode));
        let Some(ceiling) = self.ceiling.as_ref().filter(|_| own.passes()) else { return own };
        let above = verdict(ceiling, Mode::Enforce, rule(ceiling, Mode::Enforce));
        match above.passes() {
            true => Verdict { inspection: own.inspection.max(above.inspection), ..own },
            false => Verdict { by_ceiling: true, ..above },
        }
    }
}

fn verdict(policy: &Policy, mode: Mode, (by_rules, firm): (Ruling, Option<Ruling>)) -> Verdict {
    let (outcome, ruling) = match (by_rules.denial, firm) {
        (Some(Cause::Host), Some(firm)) if firm.denial == Some(Cause::Porthole) => (Outcome::Denied, firm),
        (Some(_), _) if mode == Mode::Enforce => (Outcome::Denied, by_rules),
        (_, Some(firm)) => (Outcome::Denied, firm),
        (Some(_), None) => (Outcome::Audited, by_rules),
        (None, None) => (Outcome::Allowed, by_rules),
    };
    Verdict {
        outcome,
        policy: Some(policy.name.clone()),
        rule: ruling.rule.map(|rule| policy.rules[rule.position()].0.clone()),
        inspection: ruling.inspection,
        denial: ruling.denial,
        by_ceiling: false,
    }
}

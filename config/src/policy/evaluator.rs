//! The policy evaluator for one sandbox. It combines the sandbox's policy, that policy's mode, quarantine and
//! the operator's ceiling into a verdict.

use std::net::IpAddr;
use std::sync::Arc;

use super::decision::{Decision, Decisions};
use super::limits::Limits;
use super::verdict::Inspection;
use super::{Attempt, Cause, Content, EffectiveLimits, Injection, Mode, Outcome, Policy, Transport, Verdict};
use crate::{Host, HostName, Port, PortSet};

/// The reason for denying traffic that goes to an allowed name's real address without naming the host in an
/// SNI or a `Host` header.
pub const MISSING_HOST_NAME: &str =
    "on ports 80 and 443 traffic must name its host, unless the host's rule has some other port too";

/// The default evaluator has no policy, and so denies everything.
#[derive(Debug, Clone, Default)]
pub struct Evaluator {
    pub policy: Option<Arc<Policy>>,
    /// Always enforced, whatever its own mode.
    pub ceiling: Option<Arc<Policy>>,
    pub is_quarantined: bool,
    /// The preview domain. Names under it lead to other sandboxes, so no wildcard matches them.
    pub previews: Option<HostName>,
    /// Whether Porthole has installed the gateway's root certificate in the guest. Only then is TLS inspected
    /// by default.
    pub guest_has_roots: bool,
}

/// Which kind of address the gateway's DNS server returns for an allowed name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Addressing {
    /// The name's real address. Only ports 80 and 443 are allowed, where the SNI or `Host` header names the
    /// host.
    Real,
    /// An address that the gateway reserves for this name, so that traffic of any protocol identifies the
    /// name.
    Synthetic,
}

impl Evaluator {
    pub fn evaluate(&self, attempt: &Attempt) -> Verdict {
        let verdict = self.combine(|policy, mode| self.decide(policy, mode, attempt));
        let injection = match (verdict.outcome, self.mode()) {
            (Outcome::Allowed, Mode::Enforce) => self.injection_that_needs_http(attempt),
            (Outcome::Allowed, Mode::Audit) | (Outcome::Audited | Outcome::Denied, _) => None,
        };
        match injection {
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

    /// Advice on the rule that would turn inspection off for this host. `None` unless the host is inspected
    /// only by default.
    pub fn how_to_splice(&self, attempt: &Attempt) -> Option<String> {
        if self.evaluate(attempt).inspection != Inspection::ByDefault || !self.injections(attempt).is_empty()
        {
            return None;
        }
        let layers = [("policy", &self.policy, self.mode()), ("ceiling", &self.ceiling, Mode::Enforce)];
        let inspecting = layers.into_iter().filter_map(|(kind, policy, mode)| {
            let policy = policy.as_ref()?;
            let decision = self.decide(policy, mode, attempt).by_rules;
            (decision.inspection == Inspection::ByDefault).then(|| format!("the {kind} `{}`", policy.name))
        });
        let (host, policies) = (&attempt.host, Vec::from_iter(inspecting).join(" and in "));
        Some(format!("add `inspect = false` to an [[allow]] rule for \"{host}\" in {policies}"))
    }

    /// The verdict on a DNS query. A denied name must not be resolved, since the query itself can exfiltrate
    /// data. A service name such as `_mongodb._tcp.HOST` that no rule matches gets the verdict of `HOST`.
    pub fn evaluate_lookup(&self, name: &HostName) -> Verdict {
        let is_preview = self.is_preview(name);
        self.combine(|policy, _| {
            let decide = || match (policy.tables.decide_lookup(name, is_preview), name.host_of_service()) {
                (Decision { rule: None, .. }, Some(host)) => policy.tables.decide_lookup(&host, is_preview),
                (decision, _) => decision,
            };
            let hard_denial = is_preview.then(decide).filter(|decision| decision.denial.is_some());
            Decisions { by_rules: decide(), hard_denial }
        })
    }

    /// Picks the destination of traffic that names `name` and was sent to `address`. The name wins, unless
    /// the rules allow only the address.
    pub fn attempt_for(
        &self,
        name: HostName,
        address: Option<IpAddr>,
        transport: Transport,
        port: Port,
    ) -> Attempt {
        let to = |host| Attempt::new(host, transport, port);
        let is_allowed = |attempt: &Attempt| match self.evaluate(attempt).outcome {
            Outcome::Allowed => true,
            Outcome::Audited | Outcome::Denied => false,
        };
        let by_name = to(Host::Name(name.clone()));
        let by_address = address.map(|address| Attempt { claimed: Some(name), ..to(Host::Address(address)) });
        by_address.filter(|by_address| !is_allowed(&by_name) && is_allowed(by_address)).unwrap_or(by_name)
    }

    pub fn addressing(&self, name: &HostName) -> Addressing {
        let is_preview = self.is_preview(name);
        let is_web_only = |policy: &Arc<Policy>| {
            let ports = |transport| policy.tables.allowed_ports(name, transport, is_preview);
            ports(Transport::Tcp).difference(&PortSet::web()).is_empty()
                && ports(Transport::Udp).is_empty()
                && !policy.tables.allowing(name, is_preview).iter().any(|bucket| bucket.is_private)
        };
        if self.policy.as_ref().is_none_or(is_web_only) { Addressing::Real } else { Addressing::Synthetic }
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

    fn decide(&self, policy: &Policy, mode: Mode, attempt: &Attempt) -> Decisions {
        let is_preview =
            attempt.host.name().or(attempt.claimed.as_ref()).is_some_and(|name| self.is_preview(name));
        policy.tables.decide(attempt, is_preview, self.guest_has_roots && mode == Mode::Enforce)
    }

    /// The injection, if any, that forbids splicing this attempt. Spliced bytes would lack the injection's
    /// key, and could carry the guest's own key.
    fn injection_that_needs_http(&self, attempt: &Attempt) -> Option<&Injection> {
        let is_web = match attempt.content {
            Content::Opaque => attempt.port.is_web(),
            Content::ServerFirst => false,
            Content::Unknown | Content::Request(_) => return None,
        };
        self.injections(attempt).into_iter().find(|injection| is_web || injection.lists(attempt.port))
    }

    /// Runs `decide` on the sandbox's policy and, unless that policy denies, on the ceiling.
    fn combine(&self, decide: impl Fn(&Policy, Mode) -> Decisions) -> Verdict {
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
        let own = verdict(policy, policy.mode, decide(policy, policy.mode));
        let ceiling = match own.outcome {
            Outcome::Allowed | Outcome::Audited => self.ceiling.as_ref(),
            Outcome::Denied => None,
        };
        let Some(ceiling) = ceiling else { return own };
        let of_ceiling = verdict(ceiling, Mode::Enforce, decide(ceiling, Mode::Enforce));
        match of_ceiling.outcome {
            Outcome::Allowed | Outcome::Audited => {
                Verdict { inspection: own.inspection.max(of_ceiling.inspection), ..own }
            }
            Outcome::Denied => Verdict { by_ceiling: true, ..of_ceiling },
        }
    }
}

/// Applies a mode to one policy's decisions.
fn verdict(policy: &Policy, mode: Mode, Decisions { by_rules, hard_denial }: Decisions) -> Verdict {
    let (outcome, decision) = match (by_rules.denial, hard_denial, mode) {
        // That the destination is Porthole itself says more than that no rule allows the host.
        (Some(Cause::Host), Some(hard), _) if hard.denial == Some(Cause::Porthole) => (Outcome::Denied, hard),
        (Some(_), _, Mode::Enforce) => (Outcome::Denied, by_rules),
        (_, Some(hard), _) => (Outcome::Denied, hard),
        (Some(_), None, Mode::Audit) => (Outcome::Audited, by_rules),
        (None, None, _) => (Outcome::Allowed, by_rules),
    };
    Verdict {
        outcome,
        policy: Some(policy.name.clone()),
        rule: decision.rule.map(|rule| policy.rules[rule.position()].0.clone()),
        inspection: decision.inspection,
        denial: decision.denial,
        by_ceiling: false,
    }
}

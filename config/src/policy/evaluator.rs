//! The policy evaluator for one sandbox. It combines the sandbox's policy, that policy's mode, quarantine, the
//! operator's ceiling and the sandbox's restriction into a verdict.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::Arc;

use super::compiled::identity;
use super::decision::{Decision, Decisions};
use super::limits::Limits;
use super::verdict::Inspection;
use super::{
    Approver, Attempt, Cause, Content, EffectiveLimits, Injection, Mode, Outcome, Policy, Restriction,
    Transport, Verdict,
};
use crate::address::{AddressScope, Peer};
use crate::{Host, HostName, Port};

/// The reason for denying traffic that goes to an allowed name's real address without naming the host in an
/// SNI or a `Host` header.
pub const MISSING_HOST_NAME: &str =
    "on ports 80 and 443 traffic must name its host, unless the host's rule has some other port too";

/// The default evaluator has no policy, and so denies everything.
#[derive(Debug, Clone, Default)]
pub struct Evaluator {
    pub policy: Option<Arc<Policy>>,
    /// Enforced even if it is in audit mode.
    pub ceiling: Option<Arc<Policy>>,
    /// Enforced even if the policy is in audit mode.
    pub restriction: Option<Arc<Restriction>>,
    pub is_quarantined: bool,
    /// The preview domain. Names under it lead to other sandboxes, so no wildcard matches them.
    pub previews: Option<HostName>,
    /// Whether Porthole has installed the gateway's root certificate in the guest. Only then is TLS inspected
    /// by default.
    pub guest_has_roots: bool,
}

impl Evaluator {
    pub fn evaluate(&self, attempt: &Attempt) -> Verdict {
        let verdict = self.combine(attempt.approved_by, |policy, mode| self.decide(policy, mode, attempt));
        let verdict = self.restrict(verdict, |restriction| restriction.admits(attempt));
        let injection = match (verdict.outcome, self.mode()) {
            (Outcome::Allowed | Outcome::Asked, Mode::Enforce | Mode::Ask) => {
                self.injection_that_needs_http(attempt)
            }
            (Outcome::Allowed | Outcome::Asked, Mode::Audit) | (Outcome::Audited | Outcome::Denied, _) => {
                None
            }
        };
        match injection {
            Some(injection) => Verdict {
                outcome: Outcome::Denied,
                rule: Some(injection.location.clone()),
                inspection: Inspection::Required,
                denial: Some(Cause::NotHttp),
                by_ceiling: false,
                ..verdict
            },
            None => verdict,
        }
    }

    /// Whether the verdict on a name that was not yet resolved is also the verdict at `peer`. If this is false, evaluate
    /// the attempt again.
    pub fn holds_at(&self, verdict: &Verdict, peer: Peer) -> bool {
        let layers = self.policy.iter().chain(&self.ceiling).map(|policy| &policy.tables);
        let mut overriding = layers.flat_map(|tables| [&tables.ask_overrides, &tables.deny]);
        peer.scope <= verdict.max_scope
            && self.restriction.as_ref().is_none_or(|restriction| restriction.admits_address(peer.address))
            && overriding.all(|table| table.networks.matching(peer.address).is_empty())
    }

    /// Advice on the rule that would turn inspection off for this host. `None` unless the host is inspected
    /// only by default.
    pub fn how_to_splice(&self, attempt: &Attempt) -> Option<String> {
        if self.evaluate(attempt).inspection != Inspection::ByDefault || !self.injections(attempt).is_empty()
        {
            return None;
        }
        let layers = [("policy", &self.policy, self.mode()), ("ceiling", &self.ceiling, self.ceiling_mode())];
        let inspecting = layers.into_iter().filter_map(|(kind, policy, mode)| {
            let policy = policy.as_ref()?;
            let decision = self.decide(policy, mode, attempt).by_rules;
            (decision.inspection == Inspection::ByDefault).then(|| format!("the {kind} `{}`", policy.name))
        });
        let (host, policies) = (&attempt.host, Vec::from_iter(inspecting).join(" and in "));
        let table = if attempt.approved_by.is_some() || self.evaluate(attempt).outcome == Outcome::Asked {
            "ask"
        } else {
            "allow"
        };
        Some(format!("add `inspect = false` to an [[{table}]] rule for \"{host}\" in {policies}"))
    }

    /// The verdict on a DNS query. A name that is denied or asked about must not be resolved, since the query itself can exfiltrate
    /// data. A service name such as `_mongodb._tcp.HOST` that no rule matches gets the verdict of `HOST`.
    pub fn evaluate_lookup(&self, name: &HostName) -> Verdict {
        let is_preview = self.is_preview(name);
        let verdict = self.combine(None, |policy, mode| {
            let decide =
                || match (policy.tables.decide_lookup(name, is_preview, mode), name.host_of_service()) {
                    (Decision { rule: None, .. }, Some(host)) => {
                        policy.tables.decide_lookup(&host, is_preview, mode)
                    }
                    (decision, _) => decision,
                };
            let hard_denial = is_preview
                .then(decide)
                .filter(|decision| decision.denial.is_some_and(|cause| cause != Cause::Ask));
            Decisions { by_rules: decide(), hard_denial, max_scope: AddressScope::Public }
        });
        self.restrict(verdict, |restriction| restriction.admits_lookup(name))
    }

    /// Picks the destination of traffic that names `name` and was sent to `address`. The name wins, unless
    /// the rules are more lenient to the address.
    pub fn attempt_for(
        &self,
        name: HostName,
        address: Option<IpAddr>,
        transport: Transport,
        port: Port,
    ) -> Attempt {
        let to = |host| Attempt::new(host, transport, port);
        let leniency = |attempt: &Attempt| match self.evaluate(attempt).outcome {
            Outcome::Allowed => 2,
            Outcome::Asked => 1,
            Outcome::Audited | Outcome::Denied => 0,
        };
        let by_name = to(Host::Name(name.clone()));
        let by_address = address.map(|address| Attempt { claimed: Some(name), ..to(Host::Address(address)) });
        by_address
            .filter(|by_address| {
                let of_name = leniency(&by_name);
                of_name < 2 && leniency(by_address) > of_name
            })
            .unwrap_or(by_name)
    }

    pub fn injections(&self, attempt: &Attempt) -> Vec<&Injection> {
        match (&self.policy, &attempt.host, attempt.transport) {
            (Some(policy), Host::Name(name), Transport::Tcp) => policy.injections_for(name, attempt.port),
            _ => Vec::new(),
        }
    }

    /// The injection, if any, with which the gateway signs in for the guest.
    pub fn login(&self, attempt: &Attempt) -> Option<&Injection> {
        self.policy
            .as_ref()
            .filter(|_| attempt.transport == Transport::Tcp)?
            .login_for(attempt.host.name()?, attempt.port)
    }

    /// A host's `git-guard` injections, on any of its ports.
    pub fn git_guards(&self, host: &HostName) -> Vec<&Injection> {
        let all = self.policy.iter().flat_map(|policy| policy.injections_to(host));
        all.filter(|injection| injection.is_git_guard()).collect()
    }

    /// The injections that add credentials to a host's requests, on any of its ports.
    pub fn credential_injections(&self, host: &HostName) -> Vec<&Injection> {
        let all = self.policy.iter().flat_map(|policy| policy.injections_to(host));
        all.filter(|injection| injection.login.is_none() && !injection.secrets.is_empty()).collect()
    }

    pub fn limits(&self) -> EffectiveLimits {
        let limits =
            |policy: &Option<Arc<Policy>>| policy.as_ref().map_or(Limits::default(), |policy| policy.limits);
        limits(&self.policy).under(limits(&self.ceiling))
    }

    pub fn mode(&self) -> Mode {
        self.policy.as_ref().map_or(Mode::Enforce, |policy| policy.mode)
    }

    pub(super) fn ceiling_mode(&self) -> Mode {
        self.ceiling
            .as_ref()
            .map(|ceiling| ceiling.mode)
            .filter(|mode| *mode != Mode::Audit)
            .unwrap_or_default()
    }

    pub(super) fn is_preview(&self, name: &HostName) -> bool {
        self.previews.as_ref().is_some_and(|domain| name.is_below(domain))
    }

    fn decide(&self, policy: &Policy, mode: Mode, attempt: &Attempt) -> Decisions {
        let is_preview =
            attempt.host.name().or(attempt.claimed.as_ref()).is_some_and(|name| self.is_preview(name));
        policy.tables.decide(attempt, is_preview, mode, self.guest_has_roots)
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

    fn restrict(&self, verdict: Verdict, admits: impl FnOnce(&Restriction) -> bool) -> Verdict {
        if verdict.outcome == Outcome::Denied || self.restriction.as_deref().is_none_or(admits) {
            return verdict;
        }
        Verdict {
            outcome: Outcome::Denied,
            rule: None,
            denial: Some(Cause::Restriction),
            detail: None,
            by_ceiling: false,
            is_singled_out: false,
            asking_rule: None,
            ..verdict
        }
    }

    /// Runs `decide` on the sandbox's policy and, unless that policy denies, on the ceiling.
    fn combine(&self, approved_by: Option<Approver>, decide: impl Fn(&Policy, Mode) -> Decisions) -> Verdict {
        let Some(policy) = self.policy.as_ref().filter(|_| !self.is_quarantined) else {
            return Verdict {
                outcome: Outcome::Denied,
                policy: self.policy.as_ref().map(|policy| policy.name.clone()),
                rule: None,
                inspection: Inspection::Off,
                denial: Some(if self.is_quarantined { Cause::Quarantine } else { Cause::NoPolicy }),
                detail: None,
                by_ceiling: false,
                is_singled_out: false,
                max_scope: AddressScope::Public,
                asking_rule: None,
            };
        };
        let own = verdict(policy, policy.mode, approved_by.is_some(), decide(policy, policy.mode));
        let ceiling = match own.outcome {
            Outcome::Allowed | Outcome::Audited | Outcome::Asked => self.ceiling.as_ref(),
            Outcome::Denied => None,
        };
        let Some(ceiling) = ceiling else { return own };
        let mode = self.ceiling_mode();
        let of_ceiling =
            verdict(ceiling, mode, approved_by == Some(Approver::Operator), decide(ceiling, mode));
        let (inspection, is_singled_out) =
            (own.inspection.max(of_ceiling.inspection), own.is_singled_out || of_ceiling.is_singled_out);
        let max_scope = own.max_scope.min(of_ceiling.max_scope);
        match of_ceiling.outcome {
            Outcome::Allowed | Outcome::Audited => Verdict { inspection, max_scope, ..own },
            Outcome::Asked => {
                Verdict { by_ceiling: true, inspection, is_singled_out, max_scope, ..of_ceiling }
            }
            Outcome::Denied => Verdict { by_ceiling: true, max_scope, ..of_ceiling },
        }
    }
}

/// Applies a mode, and a person's approval, to one policy's decisions.
fn verdict(
    policy: &Policy,
    mode: Mode,
    is_approved: bool,
    Decisions { by_rules, hard_denial, max_scope }: Decisions,
) -> Verdict {
    let (outcome, decision) = match (by_rules.denial, hard_denial, mode) {
        // That the destination is Porthole itself says more than that no rule allows the host.
        (Some(Cause::Host), Some(hard), _) if hard.denial == Some(Cause::Porthole) => (Outcome::Denied, hard),
        (Some(Cause::Ask), None, Mode::Enforce | Mode::Ask) if is_approved => {
            (Outcome::Allowed, Decision { denial: None, ..by_rules })
        }
        (Some(Cause::Ask), None, Mode::Enforce | Mode::Ask) => (Outcome::Asked, by_rules),
        (Some(cause), _, Mode::Enforce | Mode::Ask) if cause != Cause::Ask => (Outcome::Denied, by_rules),
        (_, Some(hard), _) => (Outcome::Denied, hard),
        (Some(_), None, Mode::Audit) => (Outcome::Audited, by_rules),
        (Some(_), None, Mode::Enforce | Mode::Ask) => (Outcome::Denied, by_rules),
        (None, None, _) => (Outcome::Allowed, by_rules),
    };
    Verdict {
        outcome,
        policy: Some(policy.name.clone()),
        rule: decision.rule.map(|rule| policy.rules[rule.position()].0.clone()),
        inspection: decision.inspection,
        denial: decision.denial,
        detail: decision.detail,
        by_ceiling: false,
        is_singled_out: outcome == Outcome::Asked && decision.rule.is_some_and(|rule| rule.is_filtered),
        max_scope,
        asking_rule: decision.rule.filter(|_| outcome == Outcome::Asked).map(|rule| {
            let (_, effect, rule) = &policy.rules[rule.position()];
            BuildHasherDefault::<DefaultHasher>::default().hash_one(identity(*effect, rule)) as u32
        }),
    }
}

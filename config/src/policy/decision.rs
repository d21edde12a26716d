//! Matches an attempt against one policy's rules, before audit mode and the ceiling apply. Deny beats ask, ask beats
//! allow, and traffic that no rule matches is denied or, in ask mode, asked about.

use std::sync::LazyLock;

use super::call::Call;
use super::table::{Bucket, MatchingRules, RuleMatch, RuleTables, Table, ports_of};
use super::verdict::Inspection;
use super::{Attempt, Cause, Content, Mode, RequestLine, Transport};
use crate::address::AddressScope;
use crate::request::{Details, Gap};
use crate::{Host, HostName, PortSet};

static NOT_READ: LazyLock<Details> = LazyLock::new(Details::not_read);

pub(super) struct Decision {
    /// `None` if the rules allow the traffic.
    pub(super) denial: Option<Cause>,
    /// Says more than the cause, for a rule that reads the request.
    pub(super) detail: Option<&'static str>,
    pub(super) rule: Option<RuleMatch>,
    pub(super) inspection: Inspection,
}

pub(super) struct Decisions {
    /// What the rules say. Audit mode waives a denial here.
    pub(super) by_rules: Decision,
    /// A denial that holds in audit mode and after an approval too: the destination is not public, or is Porthole
    /// itself.
    pub(super) hard_denial: Option<Decision>,
    /// The most sensitive address scope that brings no such denial.
    pub(super) max_scope: AddressScope,
}

/// What the rules say of a connection, or of one call in a request.
#[derive(Clone, Copy)]
struct Finding {
    denial: Option<Cause>,
    detail: Option<&'static str>,
    rule: Option<RuleMatch>,
    /// The most sensitive address scope that the traffic may reach, if it passes.
    max_scope: AddressScope,
}

/// Of a request's findings, the most severe one is reported.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Severity {
    Allowed,
    AskedForHost,
    AskedForRequest,
    Unmatched,
    Refused,
    DeniedByRule,
}

/// The rules for an attempt's destination and port.
struct Candidates<'a> {
    allow: MatchingRules<'a>,
    ask: MatchingRules<'a>,
    deny: MatchingRules<'a>,
    /// The best rule that could let some traffic pass.
    best: Option<RuleMatch>,
    asks_by_default: bool,
}

impl RuleTables {
    /// `is_preview` says that the destination is a name under the preview domain.
    pub(super) fn decide(
        &self,
        attempt: &Attempt,
        is_preview: bool,
        mode: Mode,
        guest_has_roots: bool,
    ) -> Decisions {
        let Attempt { transport, port, .. } = *attempt;
        let (allowing, asking) =
            (self.allow.opening(attempt, is_preview), self.ask.opening(attempt, is_preview));
        let allow = MatchingRules::of(&allowing, transport, port);
        let best = allow.best_of_all().max(MatchingRules::of(&asking, transport, port).best_of_all());
        let (ask, deny) = (self.ask_overrides.matching(attempt), self.deny.matching(attempt));
        let asks_by_default = mode == Mode::Ask && transport == Transport::Tcp;
        let candidates = Candidates { allow, ask, deny, best, asks_by_default };

        // Domain fronting: a shared server routes by a `Host` header that differs from the allowed SNI.
        let may_be_fronted = transport == Transport::Tcp && port.is_web();
        let inspecting_rule = candidates.inspecting_rule();
        let inspection = match inspecting_rule {
            Some(_) => Inspection::Required,
            None if guest_has_roots
                && mode != Mode::Audit
                && may_be_fronted
                && candidates.inspects_by_default() =>
            {
                Inspection::ByDefault
            }
            None => Inspection::Off,
        };

        let is_unknown_host = allowing.is_empty() && asking.is_empty();
        let unmatched = if is_unknown_host { Cause::Host } else { Cause::Port };
        let finding = match (candidates.deny.best(|rules| rules.unfiltered), &attempt.content) {
            (Some(rule), _) => candidates.denial(Cause::DenyRule, Some(rule)),
            (None, Content::Request(line)) if inspecting_rule.is_some() => {
                candidates.decide_request(line, attempt.details.as_deref().unwrap_or(&NOT_READ))
            }
            (None, Content::Opaque | Content::ServerFirst) if inspecting_rule.is_some() => {
                candidates.denial(Cause::NotHttp, inspecting_rule)
            }
            (None, content) => match candidates.decide_connection(inspecting_rule.is_some()) {
                // Bytes that the gateway does not recognise may still be TLS or HTTP to the server, and so evade
                // inspection.
                Finding { denial: None, rule, .. }
                    if *content == Content::Opaque && inspection == Inspection::ByDefault =>
                {
                    candidates.denial(Cause::NotHttp, rule)
                }
                finding => finding,
            },
        };
        let is_closed = best.is_none() && !asks_by_default && finding.denial != Some(Cause::DenyRule);
        let finding = if is_closed { candidates.denial(unmatched, None) } else { finding };

        let scope = attempt.peer().map_or(AddressScope::Public, |peer| peer.scope);
        let hard_denial = match is_preview && is_unknown_host {
            true => Some((Cause::Porthole, None)),
            false => scope_denial(scope, finding.max_scope)
                .map(|cause| (cause, finding.rule.filter(|_| finding.passes()).or(best))),
        };
        let Finding { denial, detail, rule, max_scope } = finding;
        Decisions {
            max_scope,
            by_rules: Decision { denial, detail, rule, inspection },
            hard_denial: hard_denial.map(|(cause, rule)| Decision {
                denial: Some(cause),
                detail: None,
                rule,
                inspection,
            }),
        }
    }

    /// Allows a DNS query if the rules allow any traffic to the name, on any port.
    pub(super) fn decide_lookup(&self, name: &HostName, is_preview: bool, mode: Mode) -> Decision {
        let denying = self.deny.hosts.matching(name);
        let on_first_port = |buckets: &[&Bucket], ports: &dyn Fn(Transport) -> PortSet| {
            [Transport::Tcp, Transport::Udp].into_iter().find_map(|transport| {
                let matching =
                    MatchingRules::of(buckets, transport, ports(transport).ranges().first()?.first());
                matching.best(|rules| rules.unfiltered).or(matching.best(|rules| rules.filtered))
            })
        };
        let closed = |transport| ports_of(denying.clone(), transport);
        let [allowing, asking] = [&self.allow, &self.ask].map(|table| table.opening_name(name, is_preview));
        let open = |buckets: &[&Bucket], held: &PortSet| {
            on_first_port(buckets, &|transport| {
                let ports = ports_of(buckets.to_vec(), transport).difference(&closed(transport));
                if transport == Transport::Tcp { ports.difference(held) } else { ports }
            })
        };
        // Ask beats allow, so an allow rule does not release the query if all its traffic would be held.
        let held = self
            .ask_overrides
            .hosts
            .matching(name)
            .into_iter()
            .fold(PortSet::default(), |all, bucket| all.union(&bucket.unfiltered_ports));
        let opening = [&allowing[..], &asking].concat();
        let denied = || {
            let tried = |transport| {
                if opening.is_empty() { PortSet::web() } else { ports_of(opening.clone(), transport) }
            };
            on_first_port(&denying, &|transport| tried(transport).intersection(&closed(transport)))
        };
        let is_closed = || closed(Transport::Tcp) == PortSet::all();
        let (denial, rule) =
            match (open(&allowing, &held), open(&[&asking[..], &allowing].concat(), &PortSet::default())) {
                (Some(rule), _) => (None, Some(rule)),
                (None, Some(rule)) => (Some(Cause::Ask), Some(rule)),
                (None, None) if mode == Mode::Ask && !is_preview && !is_closed() => (Some(Cause::Ask), None),
                (None, None) => match denied() {
                    Some(rule) => (Some(Cause::DenyRule), Some(rule)),
                    None => (Some(if is_preview { Cause::Porthole } else { Cause::Host }), None),
                },
            };
        Decision { denial, detail: None, rule, inspection: Inspection::Off }
    }

    /// The buckets of the rules that allow a name, or ask about it.
    pub(super) fn opening_name(&self, name: &HostName, is_preview: bool) -> Vec<&Bucket> {
        [&self.allow, &self.ask].into_iter().flat_map(|table| table.opening_name(name, is_preview)).collect()
    }

    /// The ports of a name on which at least some traffic could pass.
    pub(super) fn open_ports(&self, name: &HostName, transport: Transport, is_preview: bool) -> PortSet {
        ports_of(self.opening_name(name, is_preview), transport)
            .difference(&ports_of(self.deny.hosts.matching(name), transport))
    }
}

impl Table {
    /// The rules that can let an attempt pass.
    fn opening(&self, attempt: &Attempt, is_preview: bool) -> Vec<&Bucket> {
        match &attempt.host {
            Host::Name(name) => self.opening_name(name, is_preview),
            Host::Address(_) if is_preview => Vec::new(),
            Host::Address(address) => self.networks.matching(*address),
        }
    }

    /// Only an exact name matches a preview, never a wildcard.
    fn opening_name(&self, name: &HostName, is_preview: bool) -> Vec<&Bucket> {
        if is_preview { self.hosts.exactly(name).into_iter().collect() } else { self.hosts.matching(name) }
    }
}

impl Finding {
    /// Whether the traffic passes, at once or after an approval.
    fn passes(&self) -> bool {
        matches!(self.denial, None | Some(Cause::Ask))
    }

    fn severity(&self) -> Severity {
        match self.denial {
            None => Severity::Allowed,
            Some(Cause::Ask) if self.rule.is_none_or(|rule| !rule.is_filtered) => Severity::AskedForHost,
            Some(Cause::Ask) => Severity::AskedForRequest,
            Some(Cause::Request) => Severity::Unmatched,
            Some(Cause::DenyRule) => Severity::DeniedByRule,
            Some(_) => Severity::Refused,
        }
    }

    /// The finding for a request that has both calls.
    fn and(self, other: Self) -> Self {
        let rank = |finding: &Self| (finding.severity(), std::cmp::Reverse(finding.max_scope));
        let worse = if rank(&other) > rank(&self) { other } else { self };
        Self { max_scope: self.max_scope.min(other.max_scope), ..worse }
    }
}

impl Candidates<'_> {
    /// The rule, if any, for which the gateway must read each request.
    fn inspecting_rule(&self) -> Option<RuleMatch> {
        // An allow rule's filters matter only if no rule for all traffic reaches as far.
        let unfiltered = self.allow.best(|rules| rules.unfiltered);
        let widens_scope = |filtered: &RuleMatch| {
            unfiltered.is_none_or(|unfiltered| unfiltered.max_scope < filtered.max_scope)
        };
        (self.deny.best(|rules| rules.filtered))
            .or(self.ask.best(|rules| rules.filtered.max(rules.inspecting)))
            .or(self.allow.best(|rules| rules.inspecting))
            .or(self.allow.best(|rules| rules.filtered).filter(widens_scope))
    }

    fn inspects_by_default(&self) -> bool {
        match (self.ask.best(|rules| rules.unfiltered), self.allow.best(|rules| rules.unfiltered)) {
            (Some(_), _) => self.ask.best(|rules| rules.splicing).is_none(),
            (None, Some(_)) => self.allow.best(|rules| rules.splicing).is_none(),
            (None, None) => self.asks_by_default,
        }
    }

    /// For traffic whose requests are unknown, or that no rule tells apart.
    fn decide_connection(&self, is_inspected: bool) -> Finding {
        let allow =
            if is_inspected { self.allow.best_of_all() } else { self.allow.best(|rules| rules.unfiltered) };
        self.decide(
            allow,
            self.ask.best(|rules| rules.unfiltered).or(self.ask.best_of_all().filter(|_| allow.is_none())),
        )
    }

    /// A request passes only if every interpretation of its method and path does.
    fn decide_request(&self, line: &RequestLine, details: &Details) -> Finding {
        let decide = |method: &str, path: &[u8]| {
            Call::all(method, path, details).map(|call| self.decide_call(call)).reduce(Finding::and)
        };
        let ambiguous = || self.denial(Cause::AmbiguousRequest, None);
        if line.is_unambiguous() {
            return decide(&line.method, line.path.as_bytes()).unwrap_or_else(ambiguous);
        }
        let interpretations = line.interpretations().unwrap_or_default();
        let mut findings = interpretations.iter().filter_map(|(method, path)| decide(method, path));
        let Some(as_sent) = findings.next() else { return ambiguous() };
        findings.fold(as_sent, |so_far, other| match so_far.passes() {
            true if other.passes() => so_far.and(other),
            true => self.denial(Cause::AmbiguousRequest, other.rule),
            false => so_far,
        })
    }

    fn decide_call(&self, call: Call<'_>) -> Finding {
        let unreadable = |(rule, gap): (RuleMatch, Gap)| Finding {
            detail: Some(gap.reason()),
            ..self.denial(Cause::Unreadable, Some(rule))
        };
        let ask = match (self.deny.for_call(call), self.ask.for_call(call)) {
            (Ok(Some(rule)), _) => return self.denial(Cause::DenyRule, Some(rule)),
            (Err(gap), _) | (_, Err(gap)) => return unreadable(gap),
            // A rule that singles the call out wins, so that a grant for the whole host does not cover the call.
            (Ok(None), Ok(ask)) => ask.or(self.ask.best(|rules| rules.unfiltered)),
        };
        let unfiltered = self.allow.best(|rules| rules.unfiltered);
        match self.allow.for_call(call) {
            Ok(None) if ask.or(unfiltered).is_none() => {
                let nearest = self.allow.conditions(call.method, call.path).next();
                Finding {
                    detail: nearest.map(|rule| rule.describe_mismatch(call)),
                    ..self.decide(None, None)
                }
            }
            Ok(allow) => self.decide(allow.max(unfiltered), ask),
            Err(_) if ask.is_some() || unfiltered.is_some() => self.decide(unfiltered, ask),
            Err((_, Gap::OutOfScope(reason))) => Finding { detail: Some(reason), ..self.decide(None, None) },
            Err(gap) => unreadable(gap),
        }
    }

    fn decide(&self, allow: Option<RuleMatch>, ask: Option<RuleMatch>) -> Finding {
        let max_scope = max_scope_of(allow.max(ask)).min(max_scope_of(self.best));
        match (ask, allow) {
            (Some(_), _) => Finding { denial: Some(Cause::Ask), detail: None, rule: ask, max_scope },
            (None, Some(_)) => Finding { denial: None, detail: None, rule: allow, max_scope },
            (None, None) if self.asks_by_default => {
                Finding { denial: Some(Cause::Ask), detail: None, rule: None, max_scope }
            }
            (None, None) => self.denial(Cause::Request, None),
        }
    }

    fn denial(&self, cause: Cause, rule: Option<RuleMatch>) -> Finding {
        Finding { denial: Some(cause), detail: None, rule, max_scope: max_scope_of(self.best) }
    }
}

fn max_scope_of(rule: Option<RuleMatch>) -> AddressScope {
    rule.map_or(AddressScope::Public, |rule| rule.max_scope)
}

/// Why a rule that reaches up to `max_scope` does not allow an address in `scope`. `None` if the rule allows it.
fn scope_denial(scope: AddressScope, max_scope: AddressScope) -> Option<Cause> {
    use AddressScope::{Local, Porthole, Private, Public};
    match (scope, max_scope) {
        (Public, Public | Private | Local | Porthole)
        | (Private, Private | Local | Porthole)
        | (Local, Local | Porthole)
        | (Porthole, Porthole) => None,
        (Private, Public) | (Local | Porthole, Public | Private) => Some(Cause::NotPublic),
        (Porthole, Local) => Some(Cause::Porthole),
    }
}

//! Matches an attempt against one policy's rules, before the mode and the ceiling apply. Deny rules beat
//! allow rules, and traffic that no rule allows is denied.

use super::table::{Bucket, MatchingRules, RuleMatch, RuleTables, ports_of};
use super::verdict::Inspection;
use super::{Attempt, Cause, Content, RequestLine, Transport, path};
use crate::address::AddressScope;
use crate::{Host, HostName, PortSet};

pub(super) struct Decision {
    /// `None` if the rules allow the traffic.
    pub(super) denial: Option<Cause>,
    pub(super) rule: Option<RuleMatch>,
    pub(super) inspection: Inspection,
}

pub(super) struct Decisions {
    /// What the allow and deny rules say. Audit mode waives a denial here.
    pub(super) by_rules: Decision,
    /// A denial that holds in audit mode too: the destination is not public, or is Porthole itself.
    pub(super) hard_denial: Option<Decision>,
}

type Denial = (Cause, Option<RuleMatch>);

impl Decision {
    fn of(decision: Result<Option<RuleMatch>, Denial>, inspection: Inspection) -> Self {
        match decision {
            Ok(rule) => Self { denial: None, rule, inspection },
            Err((cause, rule)) => Self { denial: Some(cause), rule, inspection },
        }
    }
}

impl RuleTables {
    /// `is_preview` says that the destination is a name under the preview domain.
    pub(super) fn decide(&self, attempt: &Attempt, is_preview: bool, inspects_by_default: bool) -> Decisions {
        let Self { allow: allow_table, deny: deny_table } = self;
        let Attempt { host, transport, port, .. } = attempt;
        let peer = attempt.peer();
        let allowing = match host {
            Host::Name(name) => self.allowing(name, is_preview),
            Host::Address(_) if is_preview => Vec::new(),
            Host::Address(address) => allow_table.networks.matching(*address),
        };
        let names = host.name().into_iter().chain(&attempt.claimed);
        let mut denying: Vec<_> = names.flat_map(|name| deny_table.hosts.matching(name)).collect();
        denying.extend(peer.into_iter().flat_map(|peer| deny_table.networks.matching(peer.address)));
        let [allow, deny] =
            [&allowing, &denying].map(|buckets| MatchingRules::of(buckets, *transport, *port));

        let (unfiltered, filtered) =
            (allow.best(|rules| rules.unfiltered), allow.best(|rules| rules.filtered));
        // An allow rule's methods and paths matter only if no rule for all traffic reaches as far.
        let widens_scope = |filtered: &RuleMatch| {
            unfiltered.is_none_or(|unfiltered| unfiltered.max_scope < filtered.max_scope)
        };
        let inspecting_rule = deny
            .best(|rules| rules.filtered)
            .or(allow.best(|rules| rules.inspecting))
            .or(filtered.filter(widens_scope));
        let best = unfiltered.max(filtered);
        // Domain fronting: a shared server routes by a `Host` header that differs from the allowed SNI.
        let may_be_fronted = *transport == Transport::Tcp && port.is_web() && unfiltered.is_some();
        let inspection = if inspecting_rule.is_some() {
            Inspection::Required
        } else if inspects_by_default && may_be_fronted && allow.best(|rules| rules.splicing).is_none() {
            Inspection::ByDefault
        } else {
            Inspection::Off
        };

        let by_rules = match (deny.best(|rules| rules.unfiltered), &attempt.content) {
            (Some(rule), _) => Err((Cause::DenyRule, Some(rule))),
            (_, Content::Request(line))
                if best.is_none()
                    && let Err(denial @ (Cause::DenyRule, _)) = decide_request(line, &allow, &deny) =>
            {
                Err(denial)
            }
            _ if best.is_none() => Err((if allowing.is_empty() { Cause::Host } else { Cause::Port }, None)),
            // Bytes that the gateway does not recognise may still be TLS or HTTP to the server, and so evade
            // inspection.
            (_, Content::Opaque) if inspection == Inspection::ByDefault => Err((Cause::NotHttp, unfiltered)),
            _ if inspecting_rule.is_none() => Ok(unfiltered),
            (_, Content::Unknown) => Ok(best),
            (_, Content::Opaque | Content::ServerFirst) => Err((Cause::NotHttp, inspecting_rule)),
            (_, Content::Request(line)) => decide_request(line, &allow, &deny),
        };
        let scope = peer.map_or(AddressScope::Public, |peer| peer.scope);
        let check_scope = |rule: Option<RuleMatch>| {
            if is_preview && allowing.is_empty() {
                return Err((Cause::Porthole, None));
            }
            let max_scope = rule.map_or(AddressScope::Public, |rule| rule.max_scope);
            scope_denial(scope, max_scope).map_or(Ok(rule), |cause| Err((cause, rule)))
        };
        let decision = |result| Decision::of(result, inspection);
        let hard_denial = check_scope(by_rules.unwrap_or(best)).err().map(|denial| decision(Err(denial)));
        Decisions { by_rules: decision(by_rules), hard_denial }
    }

    /// Allows a DNS query if the rules allow any traffic to the name, on any port.
    pub(super) fn decide_lookup(&self, name: &HostName, is_preview: bool) -> Decision {
        let Self { allow: _, deny } = self;
        let (allowing, denying) = (self.allowing(name, is_preview), deny.hosts.matching(name));
        let on_first_port = |buckets: &[&Bucket], transport, ports: PortSet| {
            let matching = MatchingRules::of(buckets, transport, ports.ranges().first()?.first());
            matching.best(|rules| rules.unfiltered).or(matching.best(|rules| rules.filtered))
        };
        let on_tcp_or_udp = |find: &dyn Fn(Transport) -> Option<RuleMatch>| {
            find(Transport::Tcp).or_else(|| find(Transport::Udp))
        };
        let allowed = on_tcp_or_udp(&|transport| {
            on_first_port(&allowing, transport, self.allowed_ports(name, transport, is_preview))
        });
        let denied = || {
            on_tcp_or_udp(&|transport| {
                let tried =
                    if allowing.is_empty() { PortSet::web() } else { ports_of(allowing.clone(), transport) };
                on_first_port(&denying, transport, tried.intersection(&ports_of(denying.clone(), transport)))
            })
        };
        let decision = allowed.map(Some).ok_or_else(|| match denied() {
            Some(rule) => (Cause::DenyRule, Some(rule)),
            None if is_preview => (Cause::Porthole, None),
            None => (Cause::Host, None),
        });
        Decision::of(decision, Inspection::Off)
    }

    /// The ports of a name on which the rules allow at least some traffic.
    pub(super) fn allowed_ports(&self, name: &HostName, transport: Transport, is_preview: bool) -> PortSet {
        let Self { allow: _, deny } = self;
        ports_of(self.allowing(name, is_preview), transport)
            .difference(&ports_of(deny.hosts.matching(name), transport))
    }

    /// The allow rules that match a name. Only an exact name matches a preview, never a wildcard.
    pub(super) fn allowing(&self, name: &HostName, is_preview: bool) -> Vec<&Bucket> {
        let hosts = &self.allow.hosts;
        if is_preview { hosts.exactly(name).into_iter().collect() } else { hosts.matching(name) }
    }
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

/// Allows a request only if every interpretation of its method and path is allowed, and returns the matching
/// rule with the lowest scope.
fn decide_request(
    line: &RequestLine,
    allow: &MatchingRules<'_>,
    deny: &MatchingRules<'_>,
) -> Result<Option<RuleMatch>, Denial> {
    let evaluate = |method: &str, path: &[u8]| match deny.for_request(method, path) {
        Some(rule) => Err((Cause::DenyRule, Some(rule))),
        None => allow.for_request(method, path).ok_or((Cause::Request, None)),
    };
    let (methods, paths) =
        line.methods().zip(path::interpretations(&line.path)).ok_or((Cause::AmbiguousRequest, None))?;
    let mut decisions = paths.iter().flat_map(|path| methods.iter().map(|method| evaluate(method, path)));
    let as_sent = decisions.next().transpose()?;
    decisions.try_fold(as_sent, |weakest, decision| {
        let rule = decision.map_err(|(_, rule)| (Cause::AmbiguousRequest, rule))?;
        Ok(weakest.filter(|weakest| weakest.max_scope <= rule.max_scope).or(Some(rule)))
    })
}

//! What one policy's own rules say. Deny beats allow, and what no rule allows is denied.

use super::table::{Cells, Match, Shelf, ports_of};
use super::verdict::Inspection;
use super::{Attempt, Cause, Content, Policy, RequestLine, Transport, path};
use crate::address::AddressScope;
use crate::{Host, HostName, PortSet};

pub(super) struct Ruling {
    pub(super) denial: Option<Cause>,
    pub(super) rule: Option<Match>,
    pub(super) inspection: Inspection,
}

type Denial = (Cause, Option<Match>);

impl Ruling {
    fn of(decision: Result<Option<Match>, Denial>, inspection: Inspection) -> Self {
        match decision {
            Ok(rule) => Self { denial: None, rule, inspection },
            Err((cause, rule)) => Self { denial: Some(cause), rule, inspection },
        }
    }
}

impl Policy {
    /// Returns the ruling, and the refusal that would stand even if the rules were only audited.
    pub(super) fn rule_on(
        &self,
        attempt: &Attempt,
        is_preview: bool,
        inspects_by_default: bool,
    ) -> (Ruling, Option<Ruling>) {
        let Attempt { host, transport, port, .. } = attempt;
        let peer = attempt.peer();
        let allowing = match host {
            Host::Name(name) => self.allowing(name, is_preview),
            Host::Address(_) if is_preview => Vec::new(),
            Host::Address(address) => self.allow.networks.matching(*address),
        };
        let names = host.name().into_iter().chain(&attempt.claimed);
        let mut denying: Vec<_> = names.flat_map(|name| self.deny.hosts.matching(name)).collect();
        denying.extend(peer.into_iter().flat_map(|peer| self.deny.networks.matching(peer.address)));
        let [allow, deny] = [&allowing, &denying].map(|shelves| Cells::of(shelves, *transport, *port));

        let (whole, narrowed) = (allow.best(|cell| cell.whole), allow.best(|cell| cell.narrowed));
        let adds_something = |narrowed: &Match| whole.is_none_or(|whole| whole.reach < narrowed.reach);
        let reader = deny
            .best(|cell| cell.narrowed)
            .or(allow.best(|cell| cell.inspecting))
            .or(narrowed.filter(adds_something));
        let best = whole.max(narrowed);
        let may_be_fronted = *transport == Transport::Tcp && port.is_web() && whole.is_some();
        let inspection = if reader.is_some() {
            Inspection::Required
        } else if inspects_by_default && may_be_fronted && allow.best(|cell| cell.splicing).is_none() {
            Inspection::ByDefault
        } else {
            Inspection::Off
        };

        let by_rules = match (deny.best(|cell| cell.whole), &attempt.content) {
            (Some(rule), _) => Err((Cause::DenyRule, Some(rule))),
            (_, Content::Request(line))
                if best.is_none()
                    && let Err(denial @ (Cause::DenyRule, _)) = rule_on_request(line, &allow, &deny) =>
            {
                Err(denial)
            }
            _ if best.is_none() => Err((if allowing.is_empty() { Cause::Host } else { Cause::Port }, None)),
            // A server may take for TLS or HTTP what the gateway does not.
            (_, Content::Opaque) if inspection == Inspection::ByDefault => Err((Cause::NotHttp, whole)),
            _ if reader.is_none() => Ok(whole),
            (_, Content::Unknown) => Ok(best),
            (_, Content::Opaque | Content::ServerFirst) => Err((Cause::NotHttp, reader)),
            (_, Content::Request(line)) => rule_on_request(line, &allow, &deny),
        };
        let reaches = |rule: Option<Match>| match peer.map_or(AddressScope::Public, |peer| peer.scope) {
            _ if is_preview && allowing.is_empty() => Err((Cause::Porthole, None)),
            scope if scope <= rule.map_or(AddressScope::Public, |rule| rule.reach) => Ok(rule),
            AddressScope::Porthole if rule.is_some_and(|rule| rule.reach == AddressScope::Local) => {
                Err((Cause::Porthole, rule))
            }
            _ => Err((Cause::NotPublic, rule)),
        };
        let ruling = |decision| Ruling::of(decision, inspection);
        let firm = reaches(by_rules.unwrap_or(best)).err().map(|denial| ruling(Err(denial)));
        (ruling(by_rules), firm)
    }

    /// Whether anything is allowed to a name, on any port.
    pub(super) fn rule_on_name(&self, name: &HostName, is_preview: bool) -> Ruling {
        let (allowing, denying) = (self.allowing(name, is_preview), self.deny.hosts.matching(name));
        let on_first = |shelves: &[&Shelf], transport, ports: PortSet| {
            let cells = Cells::of(shelves, transport, ports.ranges().first()?.first());
            cells.best(|cell| cell.whole).or(cells.best(|cell| cell.narrowed))
        };
        let either =
            |find: &dyn Fn(Transport) -> Option<Match>| find(Transport::Tcp).or_else(|| find(Transport::Udp));
        let allowed =
            either(&|transport| on_first(&allowing, transport, self.ports_to(name, transport, is_preview)));
        let denied = || {
            either(&|transport| {
                let tried =
                    if allowing.is_empty() { PortSet::web() } else { ports_of(allowing.clone(), transport) };
                on_first(&denying, transport, tried.within(&ports_of(denying.clone(), transport)))
            })
        };
        let decision = allowed.map(Some).ok_or_else(|| match denied() {
            Some(rule) => (Cause::DenyRule, Some(rule)),
            None if is_preview => (Cause::Porthole, None),
            None => (Cause::Host, None),
        });
        Ruling::of(decision, Inspection::Off)
    }

    /// The ports of a name on which something is allowed.
    pub(super) fn ports_to(&self, name: &HostName, transport: Transport, is_preview: bool) -> PortSet {
        ports_of(self.allowing(name, is_preview), transport)
            .without(&ports_of(self.deny.hosts.matching(name), transport))
    }

    pub(super) fn allowing(&self, name: &HostName, is_preview: bool) -> Vec<&Shelf> {
        if is_preview {
            self.allow.hosts.exactly(name).into_iter().collect()
        } else {
            self.allow.hosts.matching(name)
        }
    }
}

/// A request must pass however a server reads it.
fn rule_on_request(line: &RequestLine, allow: &Cells<'_>, deny: &Cells<'_>) -> Result<Option<Match>, Denial> {
    let evaluate = |method: &str, path: &[u8]| match deny.for_request(method, path) {
        Some(rule) => Err((Cause::DenyRule, Some(rule))),
        None => allow.for_request(method, path).ok_or((Cause::Request, None)),
    };
    let (methods, paths) =
        line.methods().zip(path::readings(&line.path)).ok_or((Cause::AmbiguousRequest, None))?;
    let mut rulings = paths.iter().flat_map(|path| methods.iter().map(|method| evaluate(method, path)));
    let as_it_came = rulings.next().transpose()?;
    rulings.try_fold(as_it_came, |weakest, ruling| {
        let rule = ruling.map_err(|(_, rule)| (Cause::AmbiguousRequest, rule))?;
        Ok(weakest.filter(|weakest| weakest.reach <= rule.reach).or(Some(rule)))
    })
}

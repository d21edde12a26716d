//! Generates a policy from a sandbox's egress log.

use std::collections::{BTreeMap, BTreeSet};

use super::rule_text::RuleText;
use super::{Cause, Event, Outcome, Protocol, Transport};
use crate::address::is_public;
use crate::link::INTERNAL_NAME;
use crate::{Host, Name, PortSet};

/// The text of a policy that allows what `events` attempted. The guest controls the events, so a host that
/// was denied on purpose appears only in a comment, and no name becomes a wildcard.
pub fn learn(name: &Name, events: &[Event]) -> String {
    let mut attempted = BTreeMap::<(Host, Transport), (PortSet, bool, Vec<&Event>)>::new();
    let (mut looked_up, mut omitted) = (BTreeSet::new(), BTreeMap::new());
    for event in events.iter().filter(|event| event.plugin.is_none()) {
        let Some(host) = event.host.as_ref().and_then(|host| host.parse::<Host>().ok()) else { continue };
        let host = host.name().and_then(|name| name.host_of_service()).map_or(host, Host::Name);
        let is_private = match &host {
            Host::Address(address) => !is_public(*address),
            Host::Name(name) if name.is_localhost() || name.as_str() == INTERNAL_NAME => continue,
            Host::Name(_) => event.address.is_some_and(|address| !is_public(address)),
        };
        let needs_only_an_allow_rule = matches!(
            event.cause,
            None | Some(
                Cause::NoPolicy
                    | Cause::Host
                    | Cause::Port
                    | Cause::Request
                    | Cause::NotHttp
                    | Cause::Unanswered
            )
        );
        let is_denied = match event.verdict {
            Outcome::Allowed | Outcome::Audited => false,
            Outcome::Denied => true,
            // A later entry has the result.
            Outcome::Asked => continue,
        };
        match (event.attempt(), &event.reason) {
            _ if matches!(
                event.cause,
                Some(Cause::Limit | Cause::Unsupported | Cause::Quarantine | Cause::Restriction)
            ) => {}
            (_, Some(reason)) if !needs_only_an_allow_rule => _ = omitted.insert(host, &**reason),
            _ if is_private && is_denied => _ = omitted.insert(host, "its address is not public"),
            (Some(attempt), _) => {
                let (ports, was_private, events) = attempted.entry((host, attempt.transport)).or_default();
                events.push(event);
                ports.add(attempt.port.into());
                *was_private |= is_private;
            }
            // After a denied DNS query the guest never connects, so the port is unknown.
            (None, _) if event.protocol == Protocol::Dns => _ = looked_up.insert(host),
            (None, _) => {}
        }
    }
    for host in looked_up.into_iter().filter(|host| !omitted.contains_key(host)) {
        if !attempted.contains_key(&(host.clone(), Transport::Udp)) {
            attempted.entry((host, Transport::Tcp)).or_default();
        }
    }

    let (partly_omitted, fully_omitted): (Vec<_>, Vec<_>) =
        omitted.into_iter().partition(|(host, _)| attempted.contains_key(&(host.clone(), Transport::Tcp)));
    let rejected = events.iter().filter(|event| event.cause == Some(Cause::Rejected));
    let rejected = BTreeSet::from_iter(rejected.map(|event| &event.host));
    let (mut shared, mut confined) = (BTreeMap::<(bool, RuleText), Vec<Host>>::new(), Vec::new());
    for ((host, transport), (ports, is_private, events)) in attempted {
        let is_address = host.name().is_none();
        let rule_for = |ports: PortSet| {
            let is_default =
                !is_address && transport == Transport::Tcp && ports.difference(&PortSet::web()).is_empty();
            let ports = if is_default { PortSet::default() } else { ports };
            RuleText { is_private: is_private && !is_address, transport, ports, ..RuleText::default() }
        };
        // A rule for the whole host would allow every tool, or the request that a person has rejected.
        let with_calls = events.iter().filter(|event| {
            !is_address
                && (event.is_mcp
                    || !event.graphql.is_empty()
                    || event.method.is_some() && rejected.contains(&event.host))
        });
        let call_ports = PortSet::from_iter(with_calls.filter_map(|event| Some(event.port?.into())));
        if call_ports.is_empty() {
            shared.entry((is_address, rule_for(ports))).or_default().push(host);
            continue;
        }
        let (whole, other_ports) =
            (RuleText { hosts: vec![host], ..rule_for(PortSet::default()) }, ports.difference(&call_ports));
        let events = Vec::from_iter(
            events.into_iter().filter(|event| event.port.is_some_and(|port| call_ports.contains(port))),
        );
        confined.extend(rules_for_calls(&RuleText { ports: call_ports, ..whole.clone() }, &events));
        confined.extend((!other_ports.is_empty()).then_some(RuleText { ports: other_ports, ..whole }));
    }
    let mut text = format!("name = \"{name}\"\n");
    let rules = shared.into_iter().map(|((_, rule), hosts)| RuleText { hosts, ..rule });
    text.extend(rules.chain(confined).map(|rule| format!("\n{rule}")));
    for (heading, hosts) in [
        ("Tried too, and left out", fully_omitted),
        ("Allowed above, though some of it was denied", partly_omitted),
    ] {
        text.extend(hosts.first().map(|_| format!("\n# {heading}:\n")));
        for (host, reason) in hosts {
            text += &format!("#   {host}: {}\n", reason.replace(char::is_control, " "));
        }
    }
    text
}

/// The rules that allow only the requests, tools and operations in `events`.
fn rules_for_calls(whole: &RuleText, events: &[&Event]) -> Vec<RuleText> {
    let mcp_paths = BTreeSet::from_iter(events.iter().filter(|event| event.is_mcp).map(|event| &event.path));
    let graphql_paths =
        BTreeSet::from_iter(events.iter().filter(|event| !event.graphql.is_empty()).map(|event| &event.path));
    let mut rules = BTreeMap::new();
    for event in events {
        let tools = (!event.mcp_tools.is_empty())
            .then(|| ("tools", Event { graphql: Vec::new(), ..(*event).clone() }));
        let operations = event.graphql.iter().map(|operation| {
            let keyword = operation.split(' ').next().unwrap_or_default();
            (keyword, Event { mcp_tools: Vec::new(), graphql: vec![operation.clone()], ..(*event).clone() })
        });
        let is_plain = !mcp_paths.contains(&event.path) && !graphql_paths.contains(&event.path);
        for (kind, call) in
            tools.into_iter().chain(operations).chain(is_plain.then(|| ("", (*event).clone())))
        {
            let mut rule: RuleText = rules.get(&(&event.path, kind)).unwrap_or(whole).clone();
            if rule.confine_to(&call).is_some() {
                rules.insert((&event.path, kind), rule);
            }
        }
    }
    rules.into_values().collect()
}

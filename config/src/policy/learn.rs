//! Generates a policy, or a single rule, from a sandbox's egress log.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cause, Event, Outcome, Protocol, Transport};
use crate::address::is_public;
use crate::link::INTERNAL_NAME;
use crate::{Host, Name, PortRange, PortSet};

const LINE_WIDTH: usize = 100;

/// What hosts must have in common to share a rule.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RuleKey {
    is_address: bool,
    is_private: bool,
    transport: Transport,
    /// Empty for the default ports, 80 and 443.
    ports: PortSet,
}

/// The text of a policy that allows what `events` attempted. The guest controls the events, so a host that
/// was denied on purpose appears only in a comment, and no name becomes a wildcard.
pub fn learn(name: &Name, events: &[Event]) -> String {
    let mut attempted = BTreeMap::<(Host, Transport), (PortSet, bool)>::new();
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
            None | Some(Cause::NoPolicy | Cause::Host | Cause::Port | Cause::Request | Cause::NotHttp)
        );
        let is_denied = match event.verdict {
            Outcome::Allowed | Outcome::Audited => false,
            Outcome::Denied => true,
        };
        match (event.attempt(), &event.reason) {
            _ if matches!(event.cause, Some(Cause::Limit | Cause::Unsupported | Cause::Quarantine)) => {}
            (_, Some(reason)) if !needs_only_an_allow_rule => _ = omitted.insert(host, &**reason),
            _ if is_private && is_denied => _ = omitted.insert(host, "its address is not public"),
            (Some(attempt), _) => {
                let (ports, was_private) = attempted.entry((host, attempt.transport)).or_default();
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
    let mut rules = BTreeMap::<RuleKey, Vec<Host>>::new();
    for ((host, transport), (mut ports, is_private)) in attempted {
        let is_address = host.name().is_none();
        if !is_address && transport == Transport::Tcp && ports.difference(&PortSet::web()).is_empty() {
            ports = PortSet::default();
        }
        let key = RuleKey { is_address, is_private: is_private && !is_address, transport, ports };
        rules.entry(key).or_default().push(host);
    }
    let mut text = format!("name = \"{name}\"\n");
    text.extend(rules.iter().map(|(key, hosts)| format_rule(key, hosts)));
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

/// The text of a rule that would allow a denied event. The error says why no rule is suggested.
pub fn suggest_rule(event: &Event) -> Result<String, String> {
    match event.verdict {
        Outcome::Allowed => return Err("it was allowed".into()),
        Outcome::Audited | Outcome::Denied => {}
    }
    let learned = learn(&Name::default_tenant(), std::slice::from_ref(event));
    let Some(start) = learned.find("\n[[allow]]") else {
        let reason = event.reason.as_deref().filter(|_| event.cause != Some(Cause::Host));
        let reason = reason.unwrap_or("its address is not public");
        return Err(format!("no rule is offered for this: {reason}"));
    };
    let mut rule = learned[start + 1..].to_owned();
    // The policy restricts this host's methods and paths on purpose, so the rule allows only this request.
    if event.cause == Some(Cause::Request) {
        let is_plain =
            |text: &&str| text.chars().all(|char| char.is_ascii_alphanumeric() || "/-._~@:".contains(char));
        let line = event.method.as_deref().filter(is_plain).zip(event.path.as_deref().filter(is_plain));
        let (method, path) = line.ok_or("its path is unusual, so write the rule for it by hand")?;
        rule += &format!("methods = [\"{method}\"]\npaths = [\"{path}\"]\n");
    }
    // A reason mentions `inspect = false` only if the host is inspected by default, rather than because a
    // rule requires it.
    if event.reason.as_ref().is_some_and(|reason| reason.contains("`inspect = false`")) {
        rule += "inspect = false\n";
    }
    Ok(rule)
}

fn format_rule(key: &RuleKey, hosts: &[Host]) -> String {
    let hosts: Vec<_> = hosts.iter().map(|host| format!("\"{host}\"")).collect();
    let list = Some(hosts.join(", ")).filter(|list| list.len() < LINE_WIDTH);
    let list = list.unwrap_or_else(|| format!("\n    {},\n", hosts.join(",\n    ")));
    let mut text = format!("\n[[allow]]\n{} = [{list}]\n", if key.is_address { "cidrs" } else { "hosts" });
    if key.transport == Transport::Udp {
        text += "protocol = \"udp\"\n";
    }
    if !key.ports.is_empty() {
        let format_range =
            |range: &PortRange| if range.is_one_port() { range.to_string() } else { format!("\"{range}\"") };
        let ranges: Vec<_> = key.ports.ranges().iter().map(format_range).collect();
        text += &format!("ports = [{}]\n", ranges.join(", "));
    }
    if key.is_private {
        text += "private = true\n";
    }
    text
}

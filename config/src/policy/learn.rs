//! Writes a policy from what a sandbox has tried.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cause, Outcome, Transport};
use crate::address::is_public;
use crate::link::INTERNAL_NAME;
use crate::log::{Event, Protocol};
use crate::{Host, Name, PortRange, PortSet};

const LINE_WIDTH: usize = 100;

/// What hosts must have in common to share a rule.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    is_address: bool,
    is_private: bool,
    transport: Transport,
    /// Empty for the default.
    ports: PortSet,
}

/// The guest chose all of this, so what was refused on purpose is only listed, and no name becomes a wildcard.
pub fn learn(name: &Name, events: &[Event]) -> String {
    let mut tried = BTreeMap::<(Host, Transport), (PortSet, bool)>::new();
    let (mut looked_up, mut left_out) = (BTreeSet::new(), BTreeMap::new());
    for event in events {
        if event.plugin.is_some() {
            continue;
        }
        let Some(host) = event.host.as_ref().and_then(|host| host.parse::<Host>().ok()) else { continue };
        let host = host.name().and_then(|name| name.host_of_service()).map_or(host, Host::Name);
        let is_private = match &host {
            Host::Address(address) => !is_public(*address),
            Host::Name(name) if name.is_localhost() || name.as_str() == INTERNAL_NAME => continue,
            Host::Name(_) => event.address.is_some_and(|address| !is_public(address)),
        };
        let wants_only_a_rule = matches!(
            event.cause,
            None | Some(Cause::NoPolicy | Cause::Host | Cause::Port | Cause::Request | Cause::NotHttp)
        );
        match (event.attempt(), &event.reason) {
            _ if matches!(event.cause, Some(Cause::Limit | Cause::Unsupported | Cause::Quarantine)) => {}
            (_, Some(reason)) if !wants_only_a_rule => _ = left_out.insert(host, &**reason),
            _ if is_private && event.verdict == Outcome::Denied => {
                _ = left_out.insert(host, "its address is not public")
            }
            (Some(attempt), _) => {
                let (ports, was_private) = tried.entry((host, attempt.transport)).or_default();
                ports.add(attempt.port.into());
                *was_private |= is_private;
            }
            // Where a look-up was refused, that ended the matter, and the port was never seen.
            (None, _) if event.protocol == Protocol::Dns => _ = looked_up.insert(host),
            (None, _) => {}
        }
    }
    for host in looked_up.into_iter().filter(|host| !left_out.contains_key(host)) {
        if !tried.contains_key(&(host.clone(), Transport::Udp)) {
            tried.entry((host, Transport::Tcp)).or_default();
        }
    }

    let (in_part, wholly): (Vec<_>, Vec<_>) =
        left_out.into_iter().partition(|(host, _)| tried.contains_key(&(host.clone(), Transport::Tcp)));
    let mut rules = BTreeMap::<Kind, Vec<Host>>::new();
    for ((host, transport), (mut ports, is_private)) in tried {
        let is_address = host.name().is_none();
        if !is_address && transport == Transport::Tcp && ports.without(&PortSet::web()).is_empty() {
            ports = PortSet::default();
        }
        rules
            .entry(Kind { is_address, is_private: is_private && !is_address, transport, ports })
            .or_default()
            .push(host);
    }
    let mut text = format!("name = \"{name}\"\n");
    text.extend(rules.iter().map(|(kind, hosts)| rule(kind, hosts)));
    for (heading, hosts) in
        [("Tried too, and left out", wholly), ("Allowed above, though some of it was denied", in_part)]
    {
        text.extend(hosts.first().map(|_| format!("\n# {heading}:\n")));
        text.extend(
            hosts
                .iter()
                .map(|(host, reason)| format!("#   {host}: {}\n", reason.replace(char::is_control, " "))),
        );
    }
    text
}

/// The rule that would allow what was denied, or why there is none to offer.
pub fn suggest_rule(event: &Event) -> Result<String, String> {
    if event.verdict == Outcome::Allowed {
        return Err("it was allowed".into());
    }
    let learned = learn(&Name::default_tenant(), std::slice::from_ref(event));
    let Some(start) = learned.find("\n[[allow]]") else {
        let reason = event.reason.as_deref().filter(|_| event.cause != Some(Cause::Host));
        return Err(format!(
            "no rule is offered for this: {}",
            reason.unwrap_or("its address is not public")
        ));
    };
    let mut rule = learned[start + 1..].to_owned();
    // The host is narrowed on purpose, so no more than this request is added.
    if event.cause == Some(Cause::Request) {
        let is_plain =
            |text: &&str| text.chars().all(|char| char.is_ascii_alphanumeric() || "/-._~@:".contains(char));
        let line = event.method.as_deref().filter(is_plain).zip(event.path.as_deref().filter(is_plain));
        let (method, path) = line.ok_or("its path is unusual, so write the rule for it by hand")?;
        rule += &format!("methods = [\"{method}\"]\npaths = [\"{path}\"]\n");
    }
    // The reason offers this only where inspection is no more than the default.
    if event.reason.as_ref().is_some_and(|reason| reason.contains("`inspect = false`")) {
        rule += "inspect = false\n";
    }
    Ok(rule)
}

fn rule(kind: &Kind, hosts: &[Host]) -> String {
    let hosts: Vec<_> = hosts.iter().map(|host| format!("\"{host}\"")).collect();
    let list = Some(hosts.join(", ")).filter(|list| list.len() < LINE_WIDTH);
    let list = list.unwrap_or_else(|| format!("\n    {},\n", hosts.join(",\n    ")));
    let mut text = format!("\n[[allow]]\n{} = [{list}]\n", if kind.is_address { "cidrs" } else { "hosts" });
    if kind.transport == Transport::Udp {
        text += "protocol = \"udp\"\n";
    }
    if !kind.ports.is_empty() {
        let written =
            |range: &PortRange| if range.is_one_port() { range.to_string() } else { format!("\"{range}\"") };
        text += &format!(
            "ports = [{}]\n",
            kind.ports.ranges().iter().map(written).collect::<Vec<_>>().join(", ")
        );
    }
    if kind.is_private {
        text += "private = true\n";
    }
    text
}

//! Writes a policy from what a sandbox has tried.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use super::{Cause, Outcome, Transport};
use crate::address::is_public;
use crate::log::{Event, Protocol};
use crate::{Host, Name, Port};

const LINE_WIDTH: usize = 100;

/// What hosts must have in common to share a rule.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    is_address: bool,
    is_private: bool,
    transport: Transport,
    /// Empty for the default.
    ports: BTreeSet<Port>,
}

/// The guest chose all of this, so what was refused on purpose is only listed, and no name becomes a wildcard.
pub fn learn(name: &Name, events: &[Event]) -> String {
    let mut tried = BTreeMap::<(Host, Transport), (BTreeSet<Port>, bool)>::new();
    let (mut looked_up, mut left_out) = (BTreeSet::new(), BTreeMap::new());
    for event in events {
        let Some(host) = event.host.as_ref().and_then(|host| host.parse::<Host>().ok()) else { continue };
        let is_private = match &host {
            Host::Address(address) => !is_public(*address),
            Host::Name(name) if name.as_str().ends_with(".arpa") || name.as_str().starts_with('_') => {
                continue;
            }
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
                ports.insert(attempt.port);
                *was_private |= is_private;
            }
            // A refused look-up ends the matter, and so the port is never seen.
            (None, _) if event.protocol == Protocol::Dns && event.verdict == Outcome::Denied => {
                _ = looked_up.insert(host)
            }
            (None, _) => {}
        }
    }
    for host in looked_up.into_iter().filter(|host| !left_out.contains_key(host)) {
        if !tried.contains_key(&(host.clone(), Transport::Udp)) {
            tried.entry((host, Transport::Tcp)).or_default();
        }
    }

    let mut rules = BTreeMap::<Kind, Vec<Host>>::new();
    for ((host, transport), (mut ports, is_private)) in tried {
        let is_address = host.name().is_none();
        if !is_address && transport == Transport::Tcp && ports.iter().all(|port| port.is_web()) {
            ports.clear();
        }
        rules
            .entry(Kind { is_address, is_private: is_private && !is_address, transport, ports })
            .or_default()
            .push(host);
    }
    let mut text = format!("name = \"{name}\"\n");
    text.extend(rules.iter().map(|(kind, hosts)| rule(kind, hosts)));
    if !left_out.is_empty() {
        text += "\n# Tried too, and left out:\n";
        text.extend(
            left_out
                .iter()
                .map(|(host, reason)| format!("#   {host}: {}\n", reason.replace(char::is_control, " "))),
        );
    }
    text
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
        let _ = writeln!(text, "ports = {:?}", kind.ports.iter().map(|port| port.get()).collect::<Vec<_>>());
    }
    if kind.is_private {
        text += "private = true\n";
    }
    text
}

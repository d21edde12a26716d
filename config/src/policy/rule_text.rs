//! Writes `[[allow]]` tables for traffic that a guest has attempted.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::de::IgnoredAny;
use smart_default::SmartDefault;
use toml::Spanned;

use super::{Event, Transport};
use crate::request::OperationType;
use crate::{Host, PortRange, PortSet};

const LINE_WIDTH: usize = 100;

#[derive(Clone, SmartDefault, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RuleText {
    /// All names, or all addresses.
    pub(super) hosts: Vec<Host>,
    pub(super) is_private: bool,
    #[default(Transport::Tcp)]
    pub(super) transport: Transport,
    /// Empty for the default ports, 80 and 443.
    pub(super) ports: PortSet,
    pub(super) must_splice: bool,
    pub(super) paths: BTreeSet<String>,
    pub(super) methods: BTreeSet<String>,
    pub(super) mcp_tools: BTreeSet<String>,
    pub(super) graphql: Option<(OperationType, BTreeSet<String>)>,
}

impl RuleText {
    /// Adds the method, path and calls of a request. `None` if the guest's text could be a wildcard or break the TOML.
    pub(super) fn confine_to(&mut self, event: &Event) -> Option<()> {
        let plain = |text: &str| {
            let is_plain =
                text.chars().all(|char| char.is_ascii_alphanumeric() || "/-._~@:+=,%".contains(char));
            is_plain.then(|| text.to_owned())
        };
        let (method, path) = (plain(event.method.as_deref()?)?, plain(event.path.as_deref()?)?);
        self.mcp_tools.extend(event.mcp_tools.iter().map(|tool| plain(tool)).collect::<Option<Vec<_>>>()?);
        for operation in &event.graphql {
            let (operation_type, field) = OperationType::split(operation)?;
            let (listed, fields) = self.graphql.get_or_insert((operation_type, BTreeSet::new()));
            fields.insert(plain(field).filter(|_| *listed == operation_type)?);
        }
        // A rule for tools also allows the GET and DELETE of an MCP session.
        self.methods.extend(event.mcp_tools.is_empty().then_some(method));
        self.paths.insert(path);
        Some(())
    }
}

impl fmt::Display for RuleText {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hosts, is_private, transport, ports, must_splice, paths, methods, mcp_tools, graphql } =
            self;
        let key = if hosts.iter().all(|host| host.name().is_some()) { "hosts" } else { "cidrs" };
        writeln!(formatter, "[[allow]]\n{key} = {}", list(hosts))?;
        if *transport == Transport::Udp {
            writeln!(formatter, "protocol = \"udp\"")?;
        }
        if !ports.is_empty() {
            let format = |range: &PortRange| {
                if range.is_one_port() { range.to_string() } else { format!("\"{range}\"") }
            };
            writeln!(
                formatter,
                "ports = [{}]",
                Vec::from_iter(ports.ranges().iter().map(format)).join(", ")
            )?;
        }
        for (key, items) in [("methods", methods), ("paths", paths), ("mcp_tools", mcp_tools)] {
            if !items.is_empty() {
                writeln!(formatter, "{key} = {}", list(items))?;
            }
        }
        if let Some((operation_type, fields)) = graphql {
            writeln!(
                formatter,
                "graphql.operations = [\"{operation_type}\"]\ngraphql.fields = {}",
                list(fields)
            )?;
        }
        let flags = [(is_private, "private = true"), (must_splice, "inspect = false")];
        flags
            .into_iter()
            .filter(|(is_set, _)| **is_set)
            .try_for_each(|(_, line)| writeln!(formatter, "{line}"))
    }
}

fn list(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|item| format!("\"{item}\"")));
    let line = Some(items.join(", ")).filter(|line| line.len() < LINE_WIDTH);
    format!("[{}]", line.unwrap_or_else(|| format!("\n    {},\n", items.join(",\n    "))))
}

/// A policy's text with more rules, which are `[[...]]` tables.
pub fn with_rules(policy: &str, rules: &str) -> String {
    in_inline_list(policy, rules).unwrap_or_else(|| format!("{}\n\n{}\n", policy.trim_end(), rules.trim()))
}

/// TOML forbids `[[allow]]` after `allow = [...]`, so there the rules go into that list.
fn in_inline_list(policy: &str, rules: &str) -> Option<String> {
    let added: toml::Table = rules.parse().ok().filter(|added: &toml::Table| added.len() == 1)?;
    let (key, tables) = added.into_iter().next()?;
    let existing: BTreeMap<String, Spanned<IgnoredAny>> = toml::from_str(policy).ok()?;
    let start = existing.get(&key)?.span().start;
    let items = policy[start..].strip_prefix('[').filter(|items| !items.starts_with('['))?;
    let tables = String::from_iter(tables.as_array()?.iter().map(|table| format!("{table}, ")));
    Some(format!("{}[{tables}{items}", &policy[..start]))
}

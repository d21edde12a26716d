//! Errors that stop a policy from being checked or applied, although it compiles. A policy that is already
//! stored still loads with these errors, so that an upgrade does not disconnect its sandboxes.

use super::table::{MatchingRules, ports_of};
use super::{Injection, Policy, Transport, other_protocols};
use crate::document::Diagnostic;
use crate::{EnvName, HostPattern, PortSet};

/// Environment variables that programs read as settings, or that Porthole sets. A placeholder in such a
/// variable would break the guest.
const RESERVED_VARIABLES: [&str; 17] = [
    "DENO_CERT",
    "GIT_CONFIG_PARAMETERS",
    "HOME",
    "HOSTNAME",
    "JAVA_TOOL_OPTIONS",
    "LANG",
    "LOGNAME",
    "NODE_OPTIONS",
    "PATH",
    "PIP_CERT",
    "PWD",
    "PYTHONPATH",
    "SHELL",
    "TERM",
    "TMPDIR",
    "TZ",
    "USER",
];
const RESERVED_PREFIXES: [&str; 4] = ["LC_", "LD_AUDIT", "LD_LIBRARY_PATH", "LD_PRELOAD"];
const RESERVED_SUFFIXES: [&str; 9] = [
    "CACERTS_PATH",
    "CAINFO",
    "CA_BUNDLE",
    "CA_CERTS",
    "CA_CERTS_FILE",
    "SSL_CA_FILE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "SSL_ROOTS_FILE_PATH",
];

impl Policy {
    /// Reports injections that would break the guest, or could never add their key.
    pub fn errors(&self) -> impl Iterator<Item = Diagnostic> {
        self.injections().filter_map(|injection| {
            let reserved = injection.env.iter().find(|variable| is_reserved(variable)).map(|variable| {
                format!("`env` cannot be {variable}, which programs need for themselves: name the variable of the key")
            });
            // git-guard also checks the pushes of an SSH login.
            let needs_http = injection.login.is_none() && !injection.is_git_guard();
            let not_http = || injection.hosts.iter().filter(|_| needs_http).find_map(|host| self.port_without_http(injection, host));
            reserved.or_else(not_http).map(|message| injection.location.diagnostic(message))
        })
    }

    /// Reports a port of the injection that is registered for another protocol than HTTP. A port that the
    /// injection does not list singly is reported only if no other covered port could serve HTTP.
    fn port_without_http(&self, injection: &Injection, host: &HostPattern) -> Option<String> {
        let rules = [self.tables.allow.hosts.covering(host), self.tables.ask.hosts.covering(host)].concat();
        let is_declared_http = |port| {
            let matching = MatchingRules::of(&rules, Transport::Tcp, port);
            matching.best(|rules| rules.inspecting.max(rules.filtered)).is_some()
        };
        let known: Vec<_> = other_protocols::ports().filter(|(_, port)| !is_declared_http(*port)).collect();

        let covered = ports_of(rules.iter().copied(), Transport::Tcp).intersection(&injection.ports);
        let may_speak_http =
            covered.difference(&PortSet::from_iter(known.iter().map(|(_, port)| (*port).into())));
        let (protocol, port) = known.into_iter().find(|(_, port)| {
            injection.lists(*port) || (covered.contains(*port) && may_speak_http.is_empty())
        })?;
        let login = match protocol {
            "PostgreSQL" => "; write `protocol = \"postgres\"` in place of `plugin`",
            "SSH" => "; write `protocol = \"ssh\"` in place of `plugin`",
            _ => "",
        };
        Some(format!(
            "a plugin adds its key only to HTTP requests, and port {port} of \"{host}\" is for {protocol}{login}; \
             if it does serve HTTP, add `inspect = true` to the rule that allows it"
        ))
    }
}

fn is_reserved(variable: &EnvName) -> bool {
    let name = variable.as_str();
    RESERVED_VARIABLES.contains(&name)
        || RESERVED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || RESERVED_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
        || ["all_proxy", "http_proxy", "https_proxy", "no_proxy"].contains(&&*name.to_ascii_lowercase())
}

//! A compiled [`Policy`] and its [`Injection`]s. The two share a file because each contains the other: an
//! injection has a policy for its plugin's own calls.

use std::collections::HashSet;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;

use super::attempt::RequestLine;
use super::call::Call;
use super::file::{File, Mode};
use super::github_scope::GithubScope;
use super::host_index::HostIndex;
use super::includes::{ResolvedIncludes, Sources};
use super::inject_table::{Budget, GuestCredentials, InjectTable, Service};
use super::limits::Limits;
use super::list::List;
use super::login::Login;
use super::placeholder::PlaceholderShape;
use super::request_index::RequestIndex;
use super::rule::{Effect, Rule};
use super::service::Expansion;
use super::table::RuleTables;
use super::verdict::SourceLocation;
use crate::document::{Diagnostic, Document};
use crate::plugin::Setup;
use crate::request::Details;
use crate::{EnvName, HostName, HostPattern, Invalid, Name, Port, PortRange, PortSet};

/// The most combinations of host, port, method and path in one policy. Bounds the time and memory to compile it.
const MAX_COMBINATIONS: usize = 200_000;

/// A policy with its includes resolved and its rules indexed, ready for an [`Evaluator`](super::Evaluator).
#[derive(Debug)]
pub struct Policy {
    pub(super) name: Name,
    pub(super) mode: Mode,
    pub(super) limits: Limits,
    sources: Sources,
    includes: HashSet<Name>,
    pub(super) rules: Vec<(SourceLocation, Effect, Rule)>,
    pub(super) tables: RuleTables,
    injections: Vec<Injection>,
    /// Positions in `injections`.
    injections_by_host: HostIndex<Vec<usize>>,
    counts_tokens: bool,
}

impl Policy {
    /// `stored` looks up the stored policies that `document` includes.
    pub fn compile(
        document: &Document,
        stored: impl FnMut(&Name) -> Option<Document>,
    ) -> Result<Self, Diagnostic> {
        let (policy, missing) = Self::compile_partial(document, stored)?;
        missing.into_iter().next().map_or(Ok(policy), Err)
    }

    pub fn from_sources(sources: &Sources) -> Result<Self, Diagnostic> {
        Self::compile(&sources.document, |name| sources.included.get(name).cloned())
    }

    /// Compiles without the includes that cannot be found, and returns a diagnostic for each missing include.
    pub fn compile_partial(
        document: &Document,
        mut stored: impl FnMut(&Name) -> Option<Document>,
    ) -> Result<(Self, Vec<Diagnostic>), Diagnostic> {
        let ResolvedIncludes { sources, files, missing, seen } = ResolvedIncludes::of(document, &mut stored)?;
        let (_, root) = &files[0];
        let includes = seen.into_iter().map(|(name, _)| name).collect();
        let mut policy =
            Self { mode: root.mode, limits: root.limits, sources, includes, ..Self::empty(&root.name) };
        let mut combinations = 0_usize;
        for (document, File { allow, ask, deny, inject, service, name: _, mode: _, include: _, limits: _ }) in
            files
        {
            let (name, lines) = (Arc::<str>::from(&*document.file), document.lines());
            let locate =
                |span: Range<usize>| SourceLocation { file: Arc::clone(&name), line: lines.at(span.start) };
            let mut rules = Vec::new();
            for (effect, written) in [(Effect::Allow, allow), (Effect::Ask, ask), (Effect::Deny, deny)] {
                rules
                    .extend(written.into_iter().map(|rule| (locate(rule.span()), effect, rule.into_inner())));
            }
            for table in inject {
                policy.add_injection(locate(table.span()), table.into_inner())?;
            }
            for table in service {
                let location = locate(table.span());
                let Expansion { rules: allow, injections } =
                    table.get_ref().expand().map_err(|invalid| location.diagnostic(invalid.0))?;
                rules.extend(allow.into_iter().map(|rule| (location.clone(), Effect::Allow, rule)));
                injections.into_iter().try_for_each(|table| policy.add_injection(location.clone(), table))?;
            }
            for (location, effect, rule) in rules {
                combinations = combinations.saturating_add(rule.combinations());
                if combinations > MAX_COMBINATIONS {
                    return Err(location.diagnostic(format!(
                        "the policy exceeds its limit here: {MAX_COMBINATIONS} combinations of host, port, method and path"
                    )));
                }
                rule.check(effect).map_err(|invalid| location.diagnostic(invalid.0))?;
                policy.add_rule(location, effect, rule);
            }
        }
        Ok((policy, missing))
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn sources(&self) -> &Sources {
        &self.sources
    }

    /// Whether this policy includes the preset or stored policy `name`, directly or through other includes.
    pub fn includes(&self, name: &Name) -> bool {
        self.includes.contains(name)
    }

    pub fn injections(&self) -> impl Iterator<Item = &Injection> {
        self.injections.iter()
    }

    /// Whether any injection [counts tokens](Injection::counts_tokens).
    pub fn counts_tokens(&self) -> bool {
        self.counts_tokens
    }

    /// The first injection that signs in for the guest at a host and port.
    pub fn login_for(&self, host: &HostName, port: Port) -> Option<&Injection> {
        self.injections_to(host).find(|injection| injection.login.is_some() && injection.ports.contains(port))
    }

    /// The HTTP injections for a host and port, in the order written.
    pub fn injections_for(&self, host: &HostName, port: Port) -> Vec<&Injection> {
        self.injections_to(host)
            .filter(|injection| injection.login.is_none() && injection.ports.contains(port))
            .collect()
    }

    /// The allow rules, ask rules and `fetch` lists that reach addresses that are not public, each with a text that
    /// changes whenever the rule does. `local_addresses` are this machine's.
    pub fn private_rules(&self, local_addresses: &[IpAddr]) -> Vec<(&SourceLocation, String)> {
        let allowing = self.rules.iter().filter(|(_, effect, rule)| match effect {
            Effect::Allow | Effect::Ask => rule.reaches_private(local_addresses),
            Effect::Deny => false,
        });
        let fetching =
            self.injections.iter().flat_map(|Injection { location, setup, fetch_policy, .. }| {
                let rules = fetch_policy.iter().flat_map(|policy| policy.private_rules(local_addresses));
                rules.map(move |(_, rule)| (location, format!("{rule} {setup:?}")))
            });
        allowing.map(|(location, effect, rule)| (location, identity(*effect, rule))).chain(fetching).collect()
    }

    /// Whether this policy keeps all that restricts the allow rules of `other`: the mode, and every deny and ask rule.
    pub fn is_as_strict_as(&self, other: &Self) -> bool {
        let restrictions = |policy: &Self| -> HashSet<_> {
            let texts = policy.rules.iter().filter_map(|(_, effect, rule)| match effect {
                Effect::Allow => None,
                Effect::Ask | Effect::Deny => Some(identity(*effect, rule)),
            });
            texts.collect()
        };
        self.mode <= other.mode && restrictions(self).is_superset(&restrictions(other))
    }

    /// Whether `text` consists of rules that the policy has already.
    pub fn has_rules(&self, text: &str) -> bool {
        let document = Document { file: String::new(), text: format!("name = 'added'\n{text}") };
        let texts = |policy: &Self| {
            HashSet::<String>::from_iter(policy.rules.iter().map(|(_, effect, rule)| identity(*effect, rule)))
        };
        Self::compile(&document, |_| None).is_ok_and(|added| {
            !added.rules.is_empty() && added.injections.is_empty() && texts(&added).is_subset(&texts(self))
        })
    }

    pub(super) fn injections_to<'a>(
        &'a self,
        host: &HostName,
    ) -> impl Iterator<Item = &'a Injection> + use<'a> {
        let mut positions: Vec<_> = self.injections_by_host.matching(host).into_iter().flatten().collect();
        positions.sort_unstable();
        positions.dedup();
        positions.into_iter().map(|position| &self.injections[*position])
    }

    fn empty(name: &Name) -> Self {
        Self {
            name: name.clone(),
            mode: Mode::Enforce,
            limits: Limits::default(),
            sources: Sources::default(),
            includes: HashSet::new(),
            rules: Vec::new(),
            tables: RuleTables::default(),
            injections: Vec::new(),
            injections_by_host: HostIndex::default(),
            counts_tokens: false,
        }
    }

    fn allowing_only(name: &Name, location: &SourceLocation, rule: Rule) -> Self {
        let mut policy = Self::empty(name);
        policy.add_rule(location.clone(), Effect::Allow, rule);
        policy
    }

    fn add_rule(&mut self, location: SourceLocation, effect: Effect, rule: Rule) {
        self.tables.add(self.rules.len(), &rule, effect);
        self.rules.push((location, effect, rule));
    }

    fn add_injection(&mut self, location: SourceLocation, table: InjectTable) -> Result<(), Diagnostic> {
        let position = self.injections.len();
        let injection = Injection::new(table, &self.name, &location, position)
            .map_err(|invalid| location.diagnostic(invalid.0))?;
        injection.hosts.iter().for_each(|pattern| self.injections_by_host.entry(pattern).push(position));
        self.counts_tokens |= injection.counts_tokens();
        self.injections.push(injection);
        Ok(())
    }
}

/// A text that changes whenever the rule does, but not when it moves in its file. `Debug` prints every field.
pub(super) fn identity(effect: Effect, rule: &Rule) -> String {
    format!("{effect:?} {rule:?}")
}

/// Adds a credential to the traffic to some hosts: by a plugin, a client certificate or a login. An injection allows
/// no traffic by itself.
#[derive(Debug)]
pub struct Injection {
    pub location: SourceLocation,
    pub hosts: Vec<HostPattern>,
    pub(super) ports: PortSet,
    /// `ports` as written. Empty means every port that the rules allow.
    listed_ports: List<PortRange>,
    /// The `methods` and `paths` to run on. `None` means every request.
    requests: Option<RequestIndex<()>>,
    /// `None` for a login, and for a client certificate alone.
    pub setup: Option<Setup>,
    pub login: Option<Login>,
    /// The login's password or private key.
    pub login_secret: Option<Name>,
    /// The secret that holds the certificate chain and key to present to the server.
    pub client_certificate: Option<Name>,
    /// All the stored secrets that the injection uses.
    pub secrets: Vec<Name>,
    pub placeholder: Option<PlaceholderShape>,
    /// The secrets that the plugin may replace, by the plugin's names for them.
    pub writable: Vec<String>,
    /// The environment variables in which the guest finds placeholders.
    pub env: Vec<EnvName>,
    /// Also inject into plain HTTP, where anyone on the way can read the key.
    pub plaintext: bool,
    pub scrub: bool,
    pub guest_credentials: GuestCredentials,
    pub budget: Option<Budget>,
    /// The `[[service]]` that the injection stands for.
    pub service: Option<Service>,
    /// The only requests that get a GitHub service's token, whatever other rules allow.
    pub(super) github: Option<GithubScope>,
    /// The hosts that the plugin itself may call.
    pub fetch: Vec<HostPattern>,
    /// A policy that allows exactly the hosts in `fetch`.
    pub fetch_policy: Option<Arc<Policy>>,
    /// Identifies this version of the injection: any edit to its table changes the fingerprint.
    pub fingerprint: Arc<str>,
    /// The key under which the gateway stores the budget's count. Only the plugin, secrets, matched requests
    /// and period are part of the key, so that other edits do not refill the budget.
    pub budget_key: String,
    /// The key under which control stores the count of tokens. Only the secrets and the period are part of it.
    pub token_budget_key: String,
}

impl Injection {
    fn new(
        table: InjectTable,
        policy: &Name,
        location: &SourceLocation,
        position: usize,
    ) -> Result<Self, Invalid> {
        let fingerprint = format!("{policy} {position} {table:?}").into();
        table.check()?;
        let InjectTable {
            hosts,
            ports,
            methods,
            paths,
            plugin,
            protocol,
            host_keys,
            client_certificate,
            placeholder,
            digest,
            secrets,
            writable,
            env,
            config,
            plaintext,
            scrub,
            guest_credentials,
            budget,
            fetch,
            fetch_private,
            service,
            github,
        } = table;
        let login = protocol.map(|protocol| Login::new(protocol, config.clone(), &host_keys)).transpose()?;
        let default_port =
            protocol.filter(|_| ports.is_empty()).map(|protocol| protocol.default_port().into());
        let requests = (!methods.is_empty() || !paths.is_empty()).then(|| {
            let mut requests = RequestIndex::new(Effect::Allow);
            requests.add(&methods, &paths, ());
            requests
        });
        // For a GitHub service, the gateway asks the API about the ids in requests.
        let called = if github.is_some() { &hosts } else { &fetch };
        let rule = (!called.is_empty()).then(|| Rule::for_every_port(called.clone(), fetch_private));
        let period = budget.map(|budget| budget.per);
        let token_budget_key =
            serde_json::json!([Vec::from_iter(secrets.values().chain(&client_certificate)), period]);
        let budget_key = match service {
            // A service's injections share one count.
            Some(_) => token_budget_key.clone(),
            None => serde_json::json!([plugin, secrets, &*hosts, &*ports, &*methods, &*paths, period]),
        };
        Ok(Self {
            budget_key: budget_key.to_string(),
            token_budget_key: token_budget_key.to_string(),
            location: location.clone(),
            hosts: hosts.to_vec(),
            ports: default_port.map_or(ports.or(PortSet::all), |port| PortSet::from_iter([port])),
            listed_ports: ports,
            requests,
            secrets: secrets.values().cloned().chain(client_certificate.clone()).collect(),
            login_secret: protocol.and_then(|protocol| secrets.get(protocol.secret()).cloned()),
            setup: plugin.map(|plugin| Setup { plugin, digest, secrets, config }),
            login,
            client_certificate,
            placeholder,
            writable,
            env,
            plaintext,
            scrub: scrub.unwrap_or(true),
            guest_credentials,
            budget,
            service,
            github,
            fetch: fetch.to_vec(),
            fetch_policy: rule.map(|rule| Arc::new(Policy::allowing_only(policy, location, rule))),
            fingerprint,
        })
    }

    /// Whether the injection runs on a request to one of its hosts. `None` if that depends on how a server
    /// interprets the method or path. Running could then leak a key, and not running could skip a guard
    /// plugin.
    pub fn applies(&self, line: &RequestLine, details: Option<&Details>, has_tls: bool) -> Option<bool> {
        let may_run = has_tls || self.plaintext;
        if let Some(scope) = self.github.as_ref().filter(|_| may_run) {
            let covers = |(method, path): &(String, Vec<u8>)| {
                details.is_some_and(|details| {
                    Call::all(method, path, details).all(|call| scope.covers(call) == Ok(true))
                })
            };
            return Some(line.interpretations()?.iter().all(covers));
        }
        let Some(requests) = self.requests.as_ref().filter(|_| may_run) else { return Some(may_run) };
        let interpretations = line.interpretations()?;
        let mut matches = interpretations.iter().map(|(method, path)| requests.find(method, path).is_some());
        matches.next().filter(|first| matches.all(|other| other == *first))
    }

    /// Whether the gateway counts the tokens in this injection's responses.
    pub fn counts_tokens(&self) -> bool {
        self.service.is_some_and(|service| service != Service::Github)
            || self.budget.is_some_and(|budget| budget.tokens.is_some())
    }

    /// Why this injection may not use, for `host`, a secret that is pinned to `pins`. `None` if it may. The
    /// text continues a sentence that begins with the secret's name.
    pub fn pin_violation(&self, host: &HostPattern, pins: &[HostPattern]) -> Option<String> {
        let outside =
            [host].into_iter().chain(&self.fetch).find(|host| !pins.iter().any(|pin| pin.covers(host)));
        match outside {
            _ if pins.is_empty() => None,
            Some(outside) => Some(format!("is pinned to hosts that do not include {outside}")),
            None => (self.plaintext || !self.scrub)
                .then(|| "is pinned, which rules out `plaintext = true` and `scrub = false`".into()),
        }
    }

    pub(super) fn is_git_guard(&self) -> bool {
        self.setup.as_ref().is_some_and(|setup| setup.plugin.as_str() == "git-guard")
    }

    /// Whether the injection's plugin may replace this stored secret.
    pub fn may_replace(&self, secret: &Name) -> bool {
        self.setup
            .iter()
            .any(|setup| self.writable.iter().any(|alias| setup.secrets.get(alias) == Some(secret)))
    }

    /// The headers and query parameters in which the plugin's `config` says to put the key.
    pub fn key_locations(&self) -> impl Iterator<Item = &str> {
        let values =
            ["header", "headers", "query"].into_iter().filter_map(|key| self.setup.as_ref()?.config.get(key));
        values
            .flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice))
            .filter_map(serde_json::Value::as_str)
    }

    /// Whether `ports` lists this port singly, by which the author declares that the port serves HTTP.
    pub(super) fn lists(&self, port: Port) -> bool {
        self.listed_ports.contains(&port.into())
    }
}

//! The gateway's state for one sandbox: its rules, its limits, and its open connections.

mod address_map;
mod bandwidth;
mod budgets;
mod log_buffer;

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use parking_lot::Mutex;
use porthole_cluster::Activity;
use porthole_config::address::Peer;
use porthole_config::approval::ApprovalId;
use porthole_config::log::{Event, Protocol};
use porthole_config::policy::{Attempt, Evaluator, Injection, Login, Mode, Outcome, Transport};
use porthole_config::{Host, HostName, Name, Port};
use porthole_plugin_host::SandboxLimits;
use porthole_wire::plugins::StoredSecret;
use porthole_wire::watch::Egress;
use tokio::sync::{Semaphore, watch};

pub(crate) use self::address_map::AddressMap;
pub(crate) use self::bandwidth::{Bandwidth, Delay};
pub(crate) use self::budgets::Budgets;
pub(crate) use self::log_buffer::{Collector, Direction, LogBuffer};
use super::token_ledger::SharedBudgets;
use crate::proxy::limits::{ConcurrencyLimit, Permit, RateLimiter};
use crate::proxy::plugins::PluginRegistry;
use crate::proxy::scrub::DecoderLimit;
use crate::proxy::{self, ConnectionRegistry, Pool, ResetHandle};

const BURST: Duration = Duration::from_secs(1);
const LEASES_PER_SECOND: u32 = 20;
const MAX_DNS_ANSWERS: usize = 1024;
const MAX_BUFFERED_BYTES: usize = 128 << 20;
/// The lowest limit on concurrent requests and on upstream connections. One HTTP/2 connection carries many
/// requests, so a low `connections` limit must not cap them.
const MIN_REQUESTS: u32 = 1024;

/// One version of a sandbox's egress configuration. Each change replaces the whole value.
pub(crate) struct Rules {
    pub(crate) config: Egress,
    pub(crate) evaluator: Evaluator,
    /// The pool is replaced with the rules, so that no idle connection outlives the rules that allowed it.
    pub(crate) pool: Pool<PoolKey, UpstreamRoute>,
}

/// The host, the port, the TLS server name if any, the preferred HTTP version, and the name and generation of the
/// client certificate's secret.
pub(crate) type PoolKey = (Host, Port, Option<HostName>, proxy::Protocol, Option<(Name, i64)>);

/// How an upstream connection reaches its host.
#[derive(Debug, Clone, Copy)]
pub(crate) struct UpstreamRoute {
    /// `None` if the outbound proxy resolves the name.
    pub(crate) peer: Option<Peer>,
    /// Whether the connection goes to the outbound proxy without CONNECT, so that requests need absolute
    /// URLs.
    pub(crate) ends_at_proxy: bool,
    /// Whether the server asked for a client certificate, and got none.
    pub(crate) wants_certificate: bool,
}

impl Rules {
    pub(crate) fn new(config: Egress, evaluator: Evaluator) -> Self {
        Self { config, evaluator, pool: Pool::default() }
    }

    /// Whether this is spliced traffic to a host that has an injection. That happens when the injection is added
    /// later, and the connection would then never get the key.
    pub(crate) fn misses_injection(&self, protocol: Protocol, attempt: &Attempt) -> bool {
        protocol == Protocol::Tls && !self.evaluator.injections(attempt).is_empty()
            || matches!(protocol, Protocol::Tcp | Protocol::Tls) && self.evaluator.login(attempt).is_some()
    }

    /// The injections that shape a login: its own, and then the `git-guard`s of its host.
    pub(crate) fn login_injections(&self, attempt: &Attempt) -> Vec<&Injection> {
        let Some(login) = self.evaluator.login(attempt) else { return Vec::new() };
        let guards = attempt.host.name().into_iter().flat_map(|host| self.evaluator.git_guards(host));
        [login].into_iter().chain(guards.filter(|_| matches!(login.login, Some(Login::Ssh(_))))).collect()
    }

    /// Whether these rules still have the injections that ran on an attempt under `earlier`, with the same secrets.
    pub(crate) fn has_same_injections(
        &self,
        earlier: &Self,
        attempt: &Attempt,
        fingerprints: &[Arc<str>],
    ) -> bool {
        let is_kept = |fingerprint: &Arc<str>| {
            self.config.bindings == earlier.config.bindings
                && self
                    .evaluator
                    .injections(attempt)
                    .iter()
                    .any(|injection| injection.fingerprint == *fingerprint)
        };
        std::ptr::eq(self, earlier) || fingerprints.iter().all(is_kept)
    }

    /// Whether these rules would sign in just as it was done.
    pub(crate) fn has_same_login(
        &self,
        attempt: &Attempt,
        SignedIn { fingerprints, secrets }: &SignedIn,
    ) -> bool {
        let injections = self.login_injections(attempt);
        let bound = injections
            .iter()
            .take(1)
            .flat_map(|login| &login.secrets)
            .map(|name| self.config.bound_secret(name));
        injections.iter().map(|injection| &injection.fingerprint).eq(fingerprints)
            && bound.eq(secrets.iter().map(|secret| &secret.name.name))
    }
}

/// A spliced connection, or a request whose response has not ended.
pub(crate) struct Flow {
    pub(crate) protocol: Protocol,
    pub(crate) attempt: Attempt,
    /// The approval or grant under which the flow passed.
    pub(crate) approval: Option<ApprovalId>,
    pub(crate) guest: Option<ResetHandle>,
    pub(crate) signed_in: Option<SignedIn>,
}

/// What the gateway has used to sign in for the guest. The session lasts only as long as all of it is in force.
#[derive(Clone)]
pub(crate) struct SignedIn {
    /// Those of [`Rules::login_injections`].
    pub(crate) fingerprints: Vec<Arc<str>>,
    pub(crate) secrets: Vec<Arc<StoredSecret>>,
}

impl SignedIn {
    /// A new value leaves a session open, as a server would.
    pub(crate) fn has_its_secrets(&self, stored: &PluginRegistry) -> bool {
        self.secrets
            .iter()
            .all(|used| stored.secret(&used.name).is_some_and(|current| current.pins == used.pins))
    }
}

pub(crate) struct Sandbox {
    rules: ArcSwap<Rules>,
    rule_changes: watch::Sender<()>,
    pub(crate) flows: ConnectionRegistry<Flow>,
    pub(crate) log: Arc<LogBuffer>,
    pub(crate) bandwidth: Arc<Bandwidth>,
    pub(crate) addresses: AddressMap,
    pub(crate) budgets: Budgets,
    pub(crate) token_budgets: Arc<SharedBudgets>,
    /// One permit for each byte of request bodies that the gateway may buffer.
    pub(crate) buffered_bytes: Arc<Semaphore>,
    blocking_threads: Arc<Semaphore>,
    /// The sandbox's share of the plugin runtime.
    pub(crate) share: Arc<SandboxLimits>,
    pub(crate) decoders: DecoderLimit,
    pub(crate) activity: Arc<Activity>,
    /// The name for which DNS last returned each real address.
    dns_answers: Mutex<HashMap<Ipv4Addr, HostName>>,
    connections: ConcurrencyLimit,
    requests: ConcurrencyLimit,
    upstreams: ConcurrencyLimit,
    model_calls: ConcurrencyLimit,
    new_connections: RateLimiter,
    dns_queries: RateLimiter,
    leases: RateLimiter,
}

impl Sandbox {
    pub(crate) fn new(
        rules: Rules,
        addresses: AddressMap,
        budgets: Budgets,
        token_budgets: Arc<SharedBudgets>,
        log: Arc<LogBuffer>,
        activity: Arc<Activity>,
    ) -> Self {
        let bandwidth = Bandwidth::new(Arc::clone(&log));
        bandwidth.set_limit(rules.evaluator.limits().bytes_per_second);
        Self {
            rules: ArcSwap::from_pointee(rules),
            flows: ConnectionRegistry::default(),
            bandwidth: Arc::new(bandwidth),
            log,
            addresses,
            budgets,
            token_budgets,
            rule_changes: watch::Sender::default(),
            buffered_bytes: Arc::new(Semaphore::new(MAX_BUFFERED_BYTES)),
            blocking_threads: Arc::new(Semaphore::new(1)),
            model_calls: ConcurrencyLimit::default(),
            share: Arc::default(),
            decoders: DecoderLimit::default(),
            activity,
            dns_answers: Mutex::default(),
            connections: ConcurrencyLimit::default(),
            requests: ConcurrencyLimit::default(),
            upstreams: ConcurrencyLimit::default(),
            new_connections: RateLimiter::new(BURST),
            dns_queries: RateLimiter::new(BURST),
            leases: RateLimiter::new(BURST),
        }
    }

    pub(crate) fn rules(&self) -> Arc<Rules> {
        self.rules.load_full()
    }

    pub(crate) fn rule_changes(&self) -> watch::Receiver<()> {
        self.rule_changes.subscribe()
    }

    /// Puts new rules in force, and resets the connections that the new rules deny.
    pub(crate) fn set_rules(&self, rules: Rules) {
        let rules = Arc::new(rules);
        self.bandwidth.set_limit(rules.evaluator.limits().bytes_per_second);
        let (before, now) = (self.rules.swap(Arc::clone(&rules)), Timestamp::now());
        self.rule_changes.send_replace(());
        let revoked = before
            .config
            .grants
            .iter()
            .filter(|grant| grant.expires_at > now && !rules.config.grants.contains(grant));
        let revoked = Vec::from_iter(revoked.map(|grant| &grant.id));
        self.flows.reset_where(|Flow { protocol, attempt, approval, guest, signed_in }| {
            let is_revoked = approval.as_ref().is_some_and(|id| revoked.contains(&id));
            let attempt =
                if is_revoked { &Attempt { approved_by: None, ..attempt.clone() } } else { attempt };
            let (verdict, mut event) = (rules.evaluator.evaluate(attempt), Event::of(*protocol, attempt));
            event.set_verdict(&verdict);
            let reason = match verdict.outcome {
                Outcome::Asked | Outcome::Denied => {
                    event.verdict = Outcome::Denied;
                    verdict.reason().unwrap_or_default()
                }
                Outcome::Allowed | Outcome::Audited if rules.misses_injection(*protocol, attempt) => {
                    "an injection has been added".into()
                }
                Outcome::Allowed | Outcome::Audited
                    if signed_in.as_ref().is_some_and(|used| !rules.has_same_login(attempt, used)) =>
                {
                    "its injection has changed".into()
                }
                Outcome::Allowed | Outcome::Audited => return false,
            };
            self.record(Event { reason: Some(format!("closed, since {reason}")), ..event }, 1);
            guest.iter().for_each(ResetHandle::reset);
            true
        });
    }

    /// Resets the sessions whose secrets have been deleted or pinned anew.
    pub(crate) fn close_revoked_logins(&self, stored: &PluginRegistry) {
        self.flows.reset_where(|Flow { protocol, attempt, guest, signed_in, .. }| {
            let is_revoked = signed_in.as_ref().is_some_and(|used| !used.has_its_secrets(stored));
            if is_revoked {
                let reason =
                    Some("closed, since its secret has been deleted, or its pins have changed".into());
                self.record(Event { reason, ..Event::of(*protocol, attempt) }, 1);
                guest.iter().for_each(ResetHandle::reset);
            }
            is_revoked
        });
    }

    /// Adds an event that happened `count` times to the egress log.
    pub(crate) fn record(&self, event: Event, count: u64) {
        self.log.write(self.rules.load().config.policy.clone(), event, count);
    }

    /// The attempt that a destination address implies by itself, ignoring any SNI or `Host` header.
    pub(crate) fn attempt_by_address(&self, address: Ipv4Addr, transport: Transport, port: Port) -> Attempt {
        if let Some(name) = self.addresses.synthetic_name_at(address) {
            return Attempt::new(Host::Name(name), transport, port);
        }
        let evaluator = &self.rules.load().evaluator;
        let recorded =
            self.addresses.recorded_names_at(address).into_iter().filter(|_| transport == Transport::Tcp);
        let mut attempts =
            recorded.map(|name| evaluator.attempt_for(name, Some(address.into()), transport, port));
        // Names that share an address share a server, so any of them that is allowed leads to it.
        if let Some(attempt) = attempts.find(|attempt| evaluator.evaluate(attempt).outcome != Outcome::Denied)
        {
            return attempt;
        }
        // In audit and ask mode, a guest may use a real address on a port that no rule mentions, so guess the name
        // from the last DNS answer.
        let names_its_host = transport == Transport::Tcp && port.is_web();
        let guess = match evaluator.mode() {
            Mode::Enforce => self.addresses.recorded_names_at(address).into_iter().next(),
            Mode::Audit | Mode::Ask => self.name_at(address),
        };
        match guess.filter(|_| !names_its_host) {
            Some(name) => evaluator.attempt_for(name, Some(address.into()), transport, port),
            None => Attempt::new(Host::Address(address.into()), transport, port),
        }
    }

    /// Whether `address` is synthetic or recorded, so that traffic to it need not name its host.
    pub(crate) fn identifies_name(&self, address: Ipv4Addr) -> bool {
        self.real_address(address).is_none() || !self.addresses.recorded_names_at(address).is_empty()
    }

    /// `None` if `address` is synthetic.
    pub(crate) fn real_address(&self, address: Ipv4Addr) -> Option<IpAddr> {
        self.addresses.synthetic_name_at(address).is_none().then_some(address.into())
    }

    /// The name that DNS returned `address` for. For a real address this is a guess, since names can share an
    /// address.
    pub(crate) fn name_at(&self, address: Ipv4Addr) -> Option<HostName> {
        self.addresses.synthetic_name_at(address).or_else(|| self.dns_answers.lock().get(&address).cloned())
    }

    pub(crate) fn remember_dns_answer(&self, name: &HostName, addresses: &[Ipv4Addr]) {
        let mut dns_answers = self.dns_answers.lock();
        if dns_answers.len() >= MAX_DNS_ANSWERS {
            dns_answers.clear();
        }
        dns_answers.extend(addresses.iter().map(|address| (*address, name.clone())));
    }

    /// Admits one more guest connection. The error describes the limit that was reached.
    pub(crate) fn admit_connection(&self) -> Result<Permit, String> {
        let limits = self.rules.load().evaluator.limits();
        let permit = acquire(&self.connections, limits.connections, "open connections")?;
        check_rate(&self.new_connections, limits.connections_per_second, "new connections").map(|()| permit)
    }

    pub(crate) fn admit_request(&self) -> Result<Permit, String> {
        acquire(&self.requests, self.request_limit(), "requests at once")
    }

    pub(crate) fn admit_upstream(&self) -> Result<Permit, String> {
        acquire(&self.upstreams, self.request_limit(), "connections to upstreams")
    }

    /// A model call can outlast its request, so it has a count of its own.
    pub(crate) fn admit_model_call(&self) -> Result<Permit, String> {
        acquire(&self.model_calls, self.request_limit(), "model calls at once")
    }

    /// Runs work that would block a worker. Each sandbox gets one thread at a time.
    pub(crate) async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let permit = Arc::clone(&self.blocking_threads).acquire_owned().await;
        let done = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        })
        .await;
        done.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    pub(crate) fn admit_dns_query(&self) -> Result<(), String> {
        let rate = self.rules.load().evaluator.limits().dns_queries_per_second;
        check_rate(&self.dns_queries, rate, "DNS queries")
    }

    pub(crate) fn admit_lease(&self) -> Result<(), String> {
        check_rate(&self.leases, LEASES_PER_SECOND, "leases")
    }

    fn request_limit(&self) -> u32 {
        self.rules.load().evaluator.limits().connections.max(MIN_REQUESTS)
    }
}

fn acquire(in_use: &ConcurrencyLimit, limit: u32, what: &str) -> Result<Permit, String> {
    in_use.try_acquire(limit).ok_or_else(|| format!("the limit is {limit} {what}"))
}

fn check_rate(limiter: &RateLimiter, rate: u32, what: &str) -> Result<(), String> {
    if limiter.try_acquire(rate) { Ok(()) } else { Err(format!("the limit is {rate} {what} a second")) }
}

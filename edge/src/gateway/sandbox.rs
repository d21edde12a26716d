//! One sandbox as the gateway sees it: its rules, its limits, and the connections that they have allowed.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use arc_swap::ArcSwap;
use porthole_cluster::Activity;
use porthole_config::log::{Event, Protocol};
use porthole_config::policy::{Attempt, Evaluator, Mode, Transport};
use porthole_config::{Host, HostName, Port};
use porthole_plugin_host::Share;
use porthole_wire::watch::Egress;

use super::book::Book;
use super::budgets::Budgets;
use super::link::{Meter, Route};
use super::synthetic_addresses::SyntheticAddresses;
use crate::proxy::limits::{ConcurrencyLimit, Permit, RateLimiter};
use crate::proxy::scrub::DecoderLimit;
use crate::proxy::{self, ConnectionRegistry, Pool, ResetHandle};

const BURST: Duration = Duration::from_secs(1);
const LEASES_PER_SECOND: u32 = 20;
const MAX_ANSWERS_KEPT: usize = 1024;
/// One connection of HTTP/2 carries many, each with an upstream, so a low limit of connections does not apply.
const MIN_REQUESTS: u32 = 1024;

pub(super) struct Rules {
    pub(super) egress: Egress,
    pub(super) evaluator: Evaluator,
    /// It goes with the rules, so that no idle connection outlasts those that allowed it.
    pub(super) pool: Pool<PoolKey, Route>,
}

/// The last parts are the name for which the connection has TLS, and the protocol that was wished for.
pub(super) type PoolKey = (Host, Port, Option<HostName>, proxy::Protocol);

impl Rules {
    pub(super) fn new(egress: Egress, evaluator: Evaluator) -> Self {
        Self { egress, evaluator, pool: Pool::default() }
    }

    /// TLS that was spliced before an injection was added would go on without its key.
    pub(super) fn misses_injection(&self, protocol: Protocol, attempt: &Attempt) -> bool {
        protocol == Protocol::Tls && !self.evaluator.injections(attempt).is_empty()
    }
}

/// A splice, or a request whose answer has not ended.
pub(super) struct Flow {
    pub(super) protocol: Protocol,
    pub(super) attempt: Attempt,
    pub(super) guest: Option<ResetHandle>,
}

pub(super) struct Sandbox {
    rules: ArcSwap<Rules>,
    pub(super) flows: ConnectionRegistry<Flow>,
    pub(super) book: Arc<Book>,
    pub(super) meter: Arc<Meter>,
    pub(super) synthetic_addresses: SyntheticAddresses,
    pub(super) budgets: Budgets,
    pub(super) share: Arc<Share>,
    pub(super) decoders: DecoderLimit,
    pub(super) activity: Arc<Activity>,
    /// The name for which each real address was last given out.
    answers: Mutex<HashMap<Ipv4Addr, HostName>>,
    connections: ConcurrencyLimit,
    requests: ConcurrencyLimit,
    upstreams: ConcurrencyLimit,
    new_connections: RateLimiter,
    look_ups: RateLimiter,
    leases: RateLimiter,
}

impl Sandbox {
    pub(super) fn new(
        rules: Rules,
        synthetic_addresses: SyntheticAddresses,
        budgets: Budgets,
        book: Arc<Book>,
        activity: Arc<Activity>,
    ) -> Self {
        let meter = Meter::new(Arc::clone(&book));
        meter.limit(rules.evaluator.limits().bytes_per_second);
        Self {
            rules: ArcSwap::from_pointee(rules),
            flows: ConnectionRegistry::default(),
            meter: Arc::new(meter),
            book,
            synthetic_addresses,
            budgets,
            share: Arc::default(),
            decoders: DecoderLimit::default(),
            activity,
            answers: Mutex::default(),
            connections: ConcurrencyLimit::default(),
            requests: ConcurrencyLimit::default(),
            upstreams: ConcurrencyLimit::default(),
            new_connections: RateLimiter::new(BURST),
            look_ups: RateLimiter::new(BURST),
            leases: RateLimiter::new(BURST),
        }
    }

    pub(super) fn rules(&self) -> Arc<Rules> {
        self.rules.load_full()
    }

    /// Puts new rules in force, and cuts the connections that they forbid.
    pub(super) fn obey(&self, rules: Rules) {
        let rules = Arc::new(rules);
        self.meter.limit(rules.evaluator.limits().bytes_per_second);
        self.rules.store(Arc::clone(&rules));
        self.flows.reset_where(|Flow { protocol, attempt, guest }| {
            let (verdict, mut event) = (rules.evaluator.evaluate(attempt), Event::of(*protocol, attempt));
            event.set_verdict(&verdict);
            let reason = match verdict.reason() {
                Some(reason) if !verdict.passes() => reason,
                _ if rules.misses_injection(*protocol, attempt) => "an injection has been added".into(),
                _ => return false,
            };
            self.write(Event { reason: Some(format!("cut, since {reason}")), ..event }, 1);
            guest.iter().for_each(ResetHandle::reset);
            true
        });
    }

    pub(super) fn write(&self, event: Event, count: u64) {
        self.book.write(self.rules.load().egress.policy.clone(), event, count);
    }

    /// What a guest means by an address, going by nothing that its traffic says.
    pub(super) fn dialled(&self, address: Ipv4Addr, transport: Transport, port: Port) -> Attempt {
        if let Some(name) = self.synthetic_addresses.name_at(address) {
            return Attempt::new(Host::Name(name), transport, port);
        }
        // An audit gives real addresses for names of whose ports it knows nothing.
        let evaluator = &self.rules.load().evaluator;
        let says_its_name = transport == Transport::Tcp && port.is_web();
        match self.name_at(address).filter(|_| evaluator.mode() == Mode::Audit && !says_its_name) {
            Some(name) => evaluator.attempt_for(name, Some(address.into()), transport, port),
            None => Attempt::new(Host::Address(address.into()), transport, port),
        }
    }

    /// `None` for a stand-in.
    pub(super) fn real(&self, address: Ipv4Addr) -> Option<IpAddr> {
        self.synthetic_addresses.name_at(address).is_none().then_some(address.into())
    }

    /// For a real address this is a guess, since names may share one.
    pub(super) fn name_at(&self, address: Ipv4Addr) -> Option<HostName> {
        self.synthetic_addresses.name_at(address).or_else(|| self.answers().get(&address).cloned())
    }

    pub(super) fn remember_answer(&self, name: &HostName, addresses: &[Ipv4Addr]) {
        let mut answers = self.answers();
        if answers.len() >= MAX_ANSWERS_KEPT {
            answers.clear();
        }
        answers.extend(addresses.iter().map(|address| (*address, name.clone())));
    }

    /// Room for one more of the guest's connections, or else the limit that it has met.
    pub(super) fn seat(&self) -> Result<Permit, String> {
        let allowance = self.rules.load().evaluator.limits();
        let (open, rate) = (allowance.connections, allowance.connections_per_second);
        let seat = self
            .connections
            .try_acquire(open)
            .ok_or_else(|| format!("the limit is {open} open connections"))?;
        self.new_connections
            .try_acquire(rate)
            .then_some(seat)
            .ok_or_else(|| format!("the limit is {rate} new connections a second"))
    }

    pub(super) fn seat_request(&self) -> Result<Permit, String> {
        self.seat_among(&self.requests, "requests at once")
    }

    pub(super) fn seat_upstream(&self) -> Result<Permit, String> {
        self.seat_among(&self.upstreams, "connections to upstreams")
    }

    pub(super) fn admit_look_up(&self) -> Result<(), String> {
        let rate = self.rules.load().evaluator.limits().dns_queries_per_second;
        self.look_ups
            .try_acquire(rate)
            .then_some(())
            .ok_or_else(|| format!("the limit is {rate} DNS queries a second"))
    }

    pub(super) fn admit_lease(&self) -> Result<(), String> {
        self.leases
            .try_acquire(LEASES_PER_SECOND)
            .then_some(())
            .ok_or_else(|| format!("the limit is {LEASES_PER_SECOND} leases a second"))
    }

    fn seat_among(&self, seats: &ConcurrencyLimit, what: &str) -> Result<Permit, String> {
        let limit = self.rules.load().evaluator.limits().connections.max(MIN_REQUESTS);
        seats.try_acquire(limit).ok_or_else(|| format!("the limit is {limit} {what}"))
    }

    fn answers(&self) -> MutexGuard<'_, HashMap<Ipv4Addr, HostName>> {
        self.answers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

//! One sandbox as the gateway sees it: its rules, and the connections that they have allowed.

use std::fmt;
use std::sync::Arc;

use arc_swap::ArcSwap;
use porthole_config::policy::{Injection, Policy, Verdict};
use porthole_config::{HostName, Port};
use porthole_wire::watch::Egress;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::stand_ins::StandIns;
use crate::failure::{Code, Failure};
use crate::forward::{Ledger, Pool, Socket};

const MAX_UPSTREAMS: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Destination {
    pub(super) host: HostName,
    pub(super) port: Port,
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

/// Proof that a policy allowed a destination. Only [`Rules::judge`] makes one, and nothing is looked
/// up or dialled without it.
pub(super) struct Permit {
    destination: Destination,
    private: bool,
}

impl Permit {
    pub(super) fn destination(&self) -> &Destination {
        &self.destination
    }

    /// Whether the name may resolve to an address that is not public.
    pub(super) fn covers_private(&self) -> bool {
        self.private
    }
}

pub(super) struct Rules {
    pub(super) egress: Egress,
    pub(super) policy: Option<Arc<Policy>>,
}

impl Rules {
    pub(super) fn judge(&self, destination: &Destination) -> Result<Permit, Failure> {
        match self.policy.as_ref().map(|policy| policy.judge(&destination.host, destination.port)) {
            Some(Verdict::Allowed { private, .. }) => {
                Ok(Permit { destination: destination.clone(), private })
            }
            Some(Verdict::Denied(denial)) => Err(self.deny(destination, denial)),
            None => Err(self.deny(destination, "it reaches nothing")),
        }
    }

    pub(super) fn deny(&self, what: impl fmt::Display, reason: impl fmt::Display) -> Failure {
        let detail = match &self.policy {
            Some(policy) => format!("The policy `{}` denies {what}: {reason}.", policy.name()),
            None => format!("This sandbox has no policy, so {what} is denied."),
        };
        tracing::debug!(sandbox = %self.egress.name.name, "{detail}");
        Code::EgressDenied.because(detail)
    }

    pub(super) fn injections(&self, destination: &Destination) -> Vec<&Injection> {
        self.policy
            .as_ref()
            .map_or_else(Vec::new, |policy| policy.injections_for(&destination.host, destination.port))
    }

    fn allow(&self, flow: &Flow) -> bool {
        let misses_injection =
            flow.purpose == Purpose::SpliceUnseen && !self.injections(&flow.destination).is_empty();
        !misses_injection
            && self.judge(&flow.destination).is_ok_and(|permit| permit.private || flow.is_public)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// Requests that are read and judged one by one.
    Requests,
    /// Bytes that no injection was asking for. One that is added later cuts them.
    SpliceUnseen,
    /// Bytes that are not what this host's injections are about.
    SpliceSeen,
}

#[derive(Clone)]
pub(super) struct Flow {
    pub(super) destination: Destination,
    pub(super) purpose: Purpose,
    pub(super) is_public: bool,
}

pub(super) struct Sandbox {
    rules: ArcSwap<Rules>,
    flows: Ledger<(Flow, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
    pub(super) stand_ins: StandIns,
    /// Keyed also by whether the connection has TLS.
    pub(super) pool: Pool<(Destination, bool)>,
}

impl Sandbox {
    pub(super) fn new(rules: Rules, stand_ins: StandIns) -> Self {
        Self {
            rules: ArcSwap::from_pointee(rules),
            flows: Ledger::default(),
            room: Arc::new(Semaphore::new(MAX_UPSTREAMS)),
            stand_ins,
            pool: Pool::default(),
        }
    }

    pub(super) fn rules(&self) -> Arc<Rules> {
        self.rules.load_full()
    }

    /// Puts new rules in force, and cuts the connections that they forbid.
    pub(super) fn obey(&self, rules: Rules) {
        let rules = Arc::new(rules);
        self.rules.store(Arc::clone(&rules));
        self.flows.cut(|(flow, _)| !rules.allow(flow));
    }

    pub(super) fn cut_all(&self) {
        self.flows.cut(|_| true);
    }

    /// Room for one more connection, so that one guest cannot use up the gateway's descriptors.
    pub(super) fn reserve(&self) -> Result<OwnedSemaphorePermit, Failure> {
        let full = |_| {
            Code::Overloaded
                .because(format!("The sandbox has {MAX_UPSTREAMS} connections open, which is the limit."))
        };
        Arc::clone(&self.room).try_acquire_owned().map_err(full)
    }

    /// Takes a new connection under the rules, which may have changed while it was being made.
    pub(super) fn admit(
        &self,
        stream: TcpStream,
        flow: Flow,
        place: OwnedSemaphorePermit,
    ) -> Result<Socket, Failure> {
        let socket = Socket::entered(stream, &self.flows, (flow.clone(), place));
        let rules = self.rules();
        if rules.allow(&flow) { Ok(socket) } else { Err(rules.deny(flow.destination, "it has just changed")) }
    }
}

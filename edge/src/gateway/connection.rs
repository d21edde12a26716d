//! The state of one TCP connection from a guest, which its TLS handshake and all its requests share.

use std::net::{IpAddr, SocketAddrV4};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use porthole_config::log::Protocol;
use porthole_config::policy::{Attempt, Cause, Content, Outcome, Transport, Verdict};
use porthole_config::{Host, HostName, Port};

use super::approvals;
use super::egress_attempt::EgressAttempt;
use super::sandbox::{Rules, Sandbox};
use super::shared::SharedState;
use super::upstream::UpstreamStream;
use crate::proxy::Socket;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::limits::Permit;

pub(super) struct GuestConnection {
    pub(super) shared: Arc<SharedState>,
    pub(super) sandbox: Arc<Sandbox>,
    /// The address and port that the guest connected to.
    pub(super) target: SocketAddrV4,
    /// Counts against the sandbox's connection limit. Shared with an upgraded stream, which outlives the HTTP
    /// connection.
    pub(super) permit: Option<Arc<Permit>>,
    /// The attempt that the target address and port imply, before the guest has named a host.
    pub(super) by_address: Attempt,
    preconnect: Mutex<Preconnect>,
    last_destination: Mutex<Option<Destination>>,
}

/// The result of [`Evaluator::attempt_for`](porthole_config::policy::Evaluator::attempt_for), with its inputs.
struct Destination {
    rules: Weak<Rules>,
    name: HostName,
    address: Option<IpAddr>,
    attempt: Attempt,
}

/// The attempt and the upstream connection that were started before the guest's protocol was known.
#[derive(Default)]
struct Preconnect {
    egress: Option<EgressAttempt>,
    upstream: Option<UpstreamStream>,
}

impl GuestConnection {
    pub(super) fn new(
        shared: Arc<SharedState>,
        sandbox: Arc<Sandbox>,
        target: SocketAddrV4,
        port: Port,
    ) -> Self {
        let by_address = sandbox.attempt_by_address(*target.ip(), Transport::Tcp, port);
        Self {
            shared,
            sandbox,
            target,
            permit: None,
            by_address,
            preconnect: Mutex::default(),
            last_destination: Mutex::default(),
        }
    }

    /// Begins an attempt on this connection. Its log entry replaces the entry for the bare TCP connection.
    pub(super) fn begin(&self, protocol: Protocol, attempt: Attempt) -> EgressAttempt {
        self.preconnect.lock().egress.take().into_iter().for_each(EgressAttempt::supersede);
        EgressAttempt::begin(&self.sandbox, protocol, attempt)
    }

    /// Logs that the connection exceeds one of the sandbox's limits, and returns the guest's error.
    pub(super) fn over_limit(&self, limit: String) -> Failure {
        self.begin_opaque(Protocol::Tcp, self.by_address.clone()).refuse(Cause::Limit, limit)
    }

    /// The attempt for traffic on this connection whose SNI or `Host` header is `name`.
    pub(super) fn attempt_for(&self, name: Option<HostName>) -> Attempt {
        let (rules, port) = (self.sandbox.rules(), self.by_address.port);
        let real = self.sandbox.real_address(*self.target.ip());
        let is_identified = || self.sandbox.identifies_name(*self.target.ip());
        let Some(name) = name else {
            return real.filter(|_| !is_identified()).map_or(self.by_address.clone(), |address| {
                Attempt::new(Host::Address(address), Transport::Tcp, port)
            });
        };
        let attempt = self.destination(&rules, name, real);
        // Outside ports 80 and 443, clients often send `localhost` or a name from a certificate. If no rule
        // knows that name, the address decides.
        let is_unknown = |verdict: Verdict| {
            verdict.rule.is_none() && matches!(verdict.cause(), Some(Cause::Host | Cause::Ask))
        };
        let is_irrelevant =
            !port.is_web() && is_identified() && is_unknown(rules.evaluator.evaluate(&attempt));
        if is_irrelevant { self.by_address.clone() } else { attempt }
    }

    /// Chooses between the name and the address. A connection's requests nearly always name the same host.
    fn destination(&self, rules: &Arc<Rules>, name: HostName, address: Option<IpAddr>) -> Attempt {
        let mut last = self.last_destination.lock();
        last.take_if(|last| {
            (last.rules.as_ptr(), &last.name, last.address) != (Arc::as_ptr(rules), &name, address)
        });
        let choose = || {
            let attempt =
                rules.evaluator.attempt_for(name.clone(), address, Transport::Tcp, self.by_address.port);
            Destination { rules: Arc::downgrade(rules), name, address, attempt }
        };
        last.get_or_insert_with(choose).attempt.clone()
    }

    /// Reuses the upstream connection from [`Self::keep_preconnect`] if the host is the same, and otherwise
    /// calls [`Dialer::connect`](super::upstream::Dialer::connect).
    pub(super) async fn connect(
        &self,
        egress: &mut EgressAttempt,
        may_skip_connect: bool,
    ) -> Result<UpstreamStream, Failure> {
        let preconnect = self.preconnect.lock().upstream.take();
        match preconnect.filter(|_| self.by_address.host == egress.attempt.host) {
            Some(upstream) => egress.evaluate_at(upstream.route.peer).map(|()| upstream),
            None => self.shared.dialer.connect(egress, may_skip_connect).await,
        }
    }

    /// Connects for traffic that the gateway will not read, after a person's approval if the policy asks for one.
    pub(super) async fn connect_if_approved(
        &self,
        guest: &Socket,
        egress: &mut EgressAttempt,
    ) -> Result<UpstreamStream, Failure> {
        if approvals::check(&self.shared, egress).await? == Outcome::Asked {
            let guest_leaves = async {
                if let Ok(1..) = guest.peek(&mut [0]).await {
                    std::future::pending().await
                }
            };
            tokio::select! {
                approved = Box::pin(approvals::hold(&self.shared, egress, None)) => approved?,
                () = guest_leaves => return Err(Code::BadRequest.because("The guest has left.")),
            }
        }
        self.connect(egress, false).await
    }

    /// Keeps an upstream connection that was opened before the protocol was known, for [`Self::connect`] to reuse.
    pub(super) fn keep_preconnect(&self, egress: EgressAttempt, upstream: Option<UpstreamStream>) {
        *self.preconnect.lock() = Preconnect { egress: Some(egress), upstream };
    }

    /// Like [`Self::begin`], for bytes that the gateway will not parse.
    pub(super) fn begin_opaque(&self, protocol: Protocol, attempt: Attempt) -> EgressAttempt {
        self.begin(protocol, Attempt { content: Content::Opaque, ..attempt })
    }
}

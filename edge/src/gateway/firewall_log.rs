//! Logs the packets that a slot's firewall has rejected, with the policy's reason.

use std::sync::Arc;
use std::time::Duration;

use porthole_config::log::{Event, Protocol};
use porthole_config::policy::{Attempt, Cause, Content, Outcome, Transport};
use porthole_config::{Host, SandboxId};
use porthole_netd::{FirewallLog, RejectReason, Rejection};

use super::sandbox::Sandbox;
use super::shared::SharedState;
use crate::proxy::limits::RateLimiter;

/// Above this rate the kernel's queue overflows, and the lost rejections are only counted.
const READ_PER_SECOND: u64 = 5000;
const BURST: Duration = Duration::from_millis(200);

pub(super) async fn record(shared: Arc<SharedState>, id: SandboxId, mut rejections: FirewallLog) {
    let limiter = RateLimiter::new(BURST);
    loop {
        let rejection = rejections.next().await;
        if let Ok(sandbox) = shared.sandbox(&id) {
            rejection.into_iter().for_each(|rejection| sandbox.record(explain(&sandbox, rejection), 1));
            if let lost @ 1.. = rejections.take_dropped_count() {
                let mut event = Event::new(Protocol::Other, None, None);
                let reason = "refused by the firewall, faster than they could be listed";
                event.set_denied(Cause::Limit, reason.into());
                sandbox.record(event, lost.into());
            }
        }
        limiter.consume(1, READ_PER_SECOND);
        if let Some(delay) = limiter.delay() {
            tokio::time::sleep(delay).await;
        }
    }
}

fn explain(sandbox: &Sandbox, Rejection { reason, protocol, address, port }: Rejection) -> Event {
    let transport = if protocol == Protocol::Udp { Transport::Udp } else { Transport::Tcp };
    let denial = |host: Host| {
        let attempt = Attempt { content: Content::Opaque, ..Attempt::new(host, transport, port?) };
        let verdict = sandbox.rules().evaluator.evaluate(&attempt);
        match verdict.outcome {
            Outcome::Allowed | Outcome::Audited | Outcome::Asked => None,
            Outcome::Denied => Some(verdict),
        }
    };
    // A guest that dials an allowed name's real address on another port most likely means that name.
    let is_meant = |name: &Host| sandbox.real_address(address).is_none() || denial(name.clone()).is_some();
    let by_name = sandbox.name_at(address).map(Host::Name).filter(is_meant);
    let mut event = Event::new(protocol, None, port);
    event.address = by_name.as_ref().and(sandbox.real_address(address));
    let host = by_name.unwrap_or(Host::Address(address.into()));
    event.host = Some(host.to_string());

    let (cause, reason) = match (reason, denial(host)) {
        (RejectReason::Forged, _) => (Cause::Unsupported, "it did not come from the guest's own address"),
        (RejectReason::Flood, _) => (Cause::Limit, "the firewall drops new flows that come this fast"),
        (RejectReason::Closed, None) if port.is_none() => (Cause::Unsupported, "only TCP and UDP can leave"),
        (RejectReason::Closed, None) => (Cause::Unsupported, "the firewall has no opening for it"),
        (RejectReason::Closed, Some(verdict)) => {
            event.set_verdict(&verdict);
            return event;
        }
    };
    event.set_denied(cause, reason.into());
    event
}

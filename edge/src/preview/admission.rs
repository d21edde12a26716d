//! Admission control for new connections: a limit for each client address, and a reserve of file descriptors.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use porthole_config::settings::{Edge, Network};
use porthole_runtime::tcp::{ClientPermit, ConnectionCounts};
use rustix::process::{Resource, getrlimit};

use crate::proxy::failure::{Code, Failure};
use crate::proxy::limits::{ConcurrencyLimit, Permit};

/// How long a new connection may take for each of the PROXY header, the TLS or QUIC handshake, and the first bytes.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
/// How many rejected connections are sent an error response at once. Further rejected connections are just closed.
const MAX_REJECTIONS: u32 = 256;

pub(super) struct Admission {
    per_client: u32,
    proxies: Vec<Network>,
    descriptors: u64,
    open: ConnectionCounts,
    rejections: ConcurrencyLimit,
}

impl Admission {
    pub(super) fn new(settings: &Edge) -> Self {
        Self {
            per_client: settings.connections_per_client.get(),
            proxies: settings.trusted_proxies.clone(),
            descriptors: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
            open: ConnectionCounts::default(),
            rejections: ConcurrencyLimit::default(),
        }
    }

    /// Counts a connection against its client's limit. A trusted proxy has no limit, and gets no permit.
    pub(super) fn admit(&self, address: IpAddr) -> Result<Option<ClientPermit>, Failure> {
        if self.proxies.iter().any(|proxy| proxy.contains(address)) {
            return Ok(None);
        }
        self.open.admit(address, self.per_client).map(Some).ok_or_else(|| {
            let limit = self.per_client;
            Code::RateLimited
                .because(format!("Your address has {limit} connections open here, which is the limit."))
        })
    }

    /// Rejects a new client once only an eighth of the descriptors is free. That reserve is for serving the clients
    /// already admitted.
    pub(super) fn check_new_client(&self, socket: &impl AsRawFd) -> Result<(), Failure> {
        self.check_reserve(8, socket)
    }

    /// Rejects a connection to a guest once only a sixteenth of the descriptors is free. That reserve is for error
    /// responses, and for descriptors that the host passes before they can be checked.
    pub(super) fn check_guest_connection(&self, socket: &impl AsRawFd) -> Result<(), Failure> {
        self.check_reserve(16, socket)
    }

    /// A permit to send a rejected client an error response. `None` if the edge cannot afford even that.
    pub(super) fn rejection_permit(&self, socket: &impl AsRawFd) -> Option<Permit> {
        self.check_reserve(32, socket).ok().and_then(|()| self.rejections.try_acquire(MAX_REJECTIONS))
    }

    /// Fails unless `1 / fraction` of the descriptors is free. The kernel assigns the lowest free number, so a new
    /// socket's number shows how many descriptors are in use.
    fn check_reserve(&self, fraction: u64, socket: &impl AsRawFd) -> Result<(), Failure> {
        let has_room =
            u64::from(socket.as_raw_fd().unsigned_abs()) < self.descriptors - self.descriptors / fraction;
        let detail = "The edge has no room for more connections. Try again in a moment.";
        if has_room { Ok(()) } else { Err(Code::Overloaded.because(detail)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_are_counted_by_address_or_ipv6_network_and_proxies_are_exempt() {
        let admission = Admission::new(&Edge {
            connections_per_client: std::num::NonZeroU32::MIN,
            trusted_proxies: vec!["192.0.2.9/32".parse().unwrap()],
            ..Edge::default()
        });
        let addresses =
            "192.0.2.1 192.0.2.1 192.0.2.2 2001:db8::1 2001:db8::2 2001:db8:0:1::1 192.0.2.9 192.0.2.9";
        let permits =
            Vec::from_iter(addresses.split(' ').map(|address| admission.admit(address.parse().unwrap())));
        assert_eq!(
            Vec::from_iter(permits.iter().map(Result::is_ok)),
            [true, false, true, true, false, true, true, true]
        );
        drop(permits);
        assert!(admission.admit("2001:db8::2".parse().unwrap()).is_ok());
    }
}

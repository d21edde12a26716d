//! Whether there is room for another connection: for its client, and among this process's descriptors.

use std::net::IpAddr;
use std::os::fd::AsRawFd;

use porthole_config::settings::{Edge, Network};
use porthole_runtime::tcp::{ClientPermit, ConnectionCounts};
use rustix::process::{Resource, getrlimit};

use crate::proxy::failure::{Code, Failure};
use crate::proxy::limits::{ConcurrencyLimit, Permit};

/// Connections that are being told why they are refused. Further ones are only closed.
const MAX_EXCUSES: u32 = 256;

pub(super) struct Admission {
    per_client: u32,
    proxies: Vec<Network>,
    descriptors: u64,
    open: ConnectionCounts,
    excuses: ConcurrencyLimit,
}

impl Admission {
    pub(super) fn new(settings: &Edge) -> Self {
        Self {
            per_client: settings.connections_per_client.get(),
            proxies: settings.trusted_proxies.clone(),
            descriptors: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
            open: ConnectionCounts::default(),
            excuses: ConcurrencyLimit::default(),
        }
    }

    /// A proxy takes no place.
    pub(super) fn admit(&self, address: IpAddr) -> Result<Option<ClientPermit>, Failure> {
        if self.proxies.iter().any(|proxy| proxy.contains(address)) {
            return Ok(None);
        }
        self.open.admit(address, self.per_client).map(Some).ok_or_else(|| {
            Code::RateLimited.because(format!(
                "Your address has {} connections open here, which is the limit.",
                self.per_client
            ))
        })
    }

    /// The last eighth of the descriptors is for serving those who are in already.
    pub(super) fn check_newcomer(&self, socket: &impl AsRawFd) -> Result<(), Failure> {
        self.keep_free(8, socket)
    }

    /// The last sixteenth is for refusing, and for what the host passes over before it can be judged.
    pub(super) fn check_way(&self, socket: &impl AsRawFd) -> Result<(), Failure> {
        self.keep_free(16, socket)
    }

    /// `None` where even a refusal costs too much.
    pub(super) fn excuse(&self, socket: &impl AsRawFd) -> Option<Permit> {
        self.keep_free(32, socket).ok().and_then(|()| self.excuses.try_acquire(MAX_EXCUSES))
    }

    /// A new descriptor has the lowest number that is free, and so tells how many are in use.
    fn keep_free(&self, part: u64, socket: &impl AsRawFd) -> Result<(), Failure> {
        match u64::from(socket.as_raw_fd().unsigned_abs()) < self.descriptors - self.descriptors / part {
            true => Ok(()),
            false => {
                Err(Code::Overloaded
                    .because("The edge has no room for more connections. Try again in a moment."))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_an_address_or_an_ipv6_network_and_a_proxy_is_none() {
        let admission = Admission::new(&Edge {
            connections_per_client: std::num::NonZeroU32::MIN,
            trusted_proxies: vec!["192.0.2.9/32".parse().unwrap()],
            ..Edge::default()
        });
        let addresses =
            "192.0.2.1 192.0.2.1 192.0.2.2 2001:db8::1 2001:db8::2 2001:db8:0:1::1 192.0.2.9 192.0.2.9";
        let places =
            Vec::from_iter(addresses.split(' ').map(|address| admission.admit(address.parse().unwrap())));
        assert_eq!(
            Vec::from_iter(places.iter().map(Result::is_ok)),
            [true, false, true, true, false, true, true, true]
        );
        drop(places);
        assert!(admission.admit("2001:db8::2".parse().unwrap()).is_ok());
    }
}

//! A visitor's address and scheme, directly or as a trusted front proxy reports them.

use std::net::IpAddr;

use http::HeaderMap;
use porthole_config::settings::Network;

#[derive(Debug, Clone, Copy)]
pub(super) struct VisitorAddress {
    pub(super) address: IpAddr,
    pub(super) is_https: bool,
}

impl VisitorAddress {
    /// The real client of a request that came through trusted front proxies. `X-Forwarded-For` is read from the
    /// right, up to the first untrusted address, because the visitor can forge the entries to the left of that
    /// address.
    pub(super) fn behind_proxies(mut self, proxies: &[Network], headers: &HeaderMap) -> Self {
        let is_proxy = |address| proxies.iter().any(|network| network.contains(address));
        if !is_proxy(self.address) {
            return self;
        }
        let last_first = |name| {
            let lists = headers.get_all(name).into_iter().rev();
            lists.flat_map(|list| list.to_str().unwrap_or_default().rsplit(',')).map(str::trim)
        };
        self.is_https =
            last_first("x-forwarded-proto").next().map_or(self.is_https, |scheme| scheme == "https");
        for address in last_first("x-forwarded-for").map_while(|address| address.parse::<IpAddr>().ok()) {
            self.address = address.to_canonical();
            if !is_proxy(self.address) {
                break;
            }
        }
        self
    }
}

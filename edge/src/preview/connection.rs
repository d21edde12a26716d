//! A visitor's connection, which keeps what its requests would otherwise each work out again.

use std::sync::Arc;

use http::HeaderValue;
use http::uri::Authority;
use parking_lot::Mutex;

use super::address::PreviewAddress;
use super::headers::header_value;
use super::state::EdgeState;
use super::visitor_address::VisitorAddress;

pub(super) struct VisitorConnection {
    pub(super) state: Arc<EdgeState>,
    /// The visitor, or a front proxy.
    pub(super) peer: VisitorAddress,
    peer_as_text: HeaderValue,
    last_preview: Mutex<Option<Arc<PreviewAddress>>>,
}

impl VisitorConnection {
    pub(super) fn new(state: Arc<EdgeState>, peer: VisitorAddress) -> Arc<Self> {
        let peer_as_text = header_value(peer.address.to_string());
        Arc::new(Self { state, peer, peer_as_text, last_preview: Mutex::default() })
    }

    pub(super) fn resolve(&self, authority: &Authority, is_https: bool) -> Option<Arc<PreviewAddress>> {
        let mut last = self.last_preview.lock();
        // A custom domain may have been given to another sandbox since.
        let is_same = |last: &&Arc<PreviewAddress>| {
            last.custom_domain.is_none() && last.is_https == is_https && last.host() == authority.as_str()
        };
        if let Some(preview) = last.as_ref().filter(is_same) {
            return Some(Arc::clone(preview));
        }
        let EdgeState { settings, directory, .. } = &*self.state;
        *last = PreviewAddress::resolve(authority, is_https, &settings.domain, directory).map(Arc::new);
        last.clone()
    }

    /// The value of `X-Forwarded-For`.
    pub(super) fn forwarded_for(&self, client: VisitorAddress) -> HeaderValue {
        match client.address == self.peer.address {
            true => self.peer_as_text.clone(),
            false => header_value(client.address.to_string()),
        }
    }
}

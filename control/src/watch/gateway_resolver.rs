//! Asks a gateway to resolve a host name, as the gateway would for a guest.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use porthole_config::{Host, Name, Port};
use porthole_wire::watch::{GatewayChange, Resolution};
use tokio::sync::broadcast;
use tokio::time::timeout;

use super::watchers::Watchers;

const MAX_QUEUED_RESPONSES: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Resolver {
    watchers: Arc<Watchers>,
    next_tag: AtomicU64,
    /// The gateways' responses, each with its machine and the tag of its query.
    pub(crate) responses: broadcast::Sender<(Name, u64, Resolution)>,
}

impl Resolver {
    pub(crate) fn new(watchers: Arc<Watchers>) -> Self {
        let responses = broadcast::Sender::new(MAX_QUEUED_RESPONSES);
        Self { watchers, next_tag: AtomicU64::new(0), responses }
    }

    /// Returns no addresses if the gateway on `machine` does not respond in time.
    pub(crate) async fn resolve(&self, machine: Name, host: Host, port: Port) -> Resolution {
        let (tag, mut responses) =
            (self.next_tag.fetch_add(1, Ordering::Relaxed), self.responses.subscribe());
        self.watchers.send(&machine, &[GatewayChange::Resolve { tag, host, port }]);
        let response = async {
            while let Ok((sender, response_tag, resolution)) = responses.recv().await {
                if sender == machine && response_tag == tag {
                    return resolution;
                }
            }
            Resolution::default()
        };
        timeout(TIMEOUT, response).await.unwrap_or_default()
    }
}

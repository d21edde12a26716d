//! One sandbox as a backend of the edge: its route, its connection pool, and the connections in use.
//!
//! The edge never asks whether a sandbox is awake. Before a pause, the host has the edge drain the pool. The next
//! request then finds no pooled connection and dials, and the dial wakes the sandbox.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use porthole_cluster::{Activity, HostClient};
use porthole_config::Port;
use porthole_config::preview::HostReason;
use porthole_plugin_host::SandboxLimits;
use porthole_wire::host;
use porthole_wire::watch::Route;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::authorization::Authorization;
use super::checked_pages::CheckedPages;
use super::dial_queue::DialQueues;
use super::guest_tls::Transport;
use super::idle_tabs::Reconnects;
use super::recent_requests::RecentRequests;
use crate::proxy::limits::ConcurrencyLimit;
use crate::proxy::{ConnectionRegistry, Pool};

/// How long requests in flight may delay a pause. Requests that take longer continue at the next wake.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Backend {
    route: ArcSwap<Route>,
    epoch: ArcSwap<PoolEpoch>,
    /// The connections in use, each with the authorization that admitted it.
    pub(super) active: ConnectionRegistry<Arc<Authorization>>,
    /// Counts the requests that are waiting for a connection.
    pub(super) waiting: ConcurrencyLimit,
    pub(super) dials: DialQueues,
    /// The ports whose servers have been found to speak TLS.
    pub(super) tls_ports: Mutex<BTreeSet<Port>>,
    pub(super) checked_pages: CheckedPages,
    pub(super) reconnects: Arc<Reconnects>,
    pub(super) requests: RecentRequests,
    /// Whether the directory has dropped this backend, which then gets no more route updates. If the sandbox is
    /// loaded again, it gets a new `Backend`.
    is_removed: AtomicBool,
    is_visited: AtomicBool,
    share: OnceLock<Arc<SandboxLimits>>,
    activity: OnceLock<Arc<Activity>>,
}

/// The pool and the requests in flight between one drain and the next.
#[derive(Default)]
pub(super) struct PoolEpoch {
    pub(super) pool: Pool<PoolKey, Transport>,
    pub(super) requests: TaskTracker,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum PoolKey {
    Http1(Port),
    /// Requests share an HTTP/2 connection only if their authorizations are equal, because revoking an authorization
    /// resets the whole connection.
    Http2(Arc<Authorization>),
}

impl Backend {
    pub(super) fn new(route: Route) -> Self {
        Self {
            route: ArcSwap::from_pointee(route),
            epoch: ArcSwap::default(),
            active: ConnectionRegistry::default(),
            waiting: ConcurrencyLimit::default(),
            dials: DialQueues::default(),
            tls_ports: Mutex::default(),
            checked_pages: CheckedPages::default(),
            reconnects: Arc::default(),
            requests: RecentRequests::default(),
            is_removed: AtomicBool::new(false),
            is_visited: AtomicBool::new(true),
            share: OnceLock::new(),
            activity: OnceLock::new(),
        }
    }

    /// The sandbox's share of the plugin runtime's capacity.
    pub(super) fn share(&self) -> Arc<SandboxLimits> {
        Arc::clone(self.share.get_or_init(Arc::default))
    }

    /// The sandbox's activity, which is reported to the host that was last dialled.
    pub(super) fn activity(&self) -> &Arc<Activity> {
        self.activity.get_or_init(|| HostClient::default().activity(&self.route().id))
    }

    pub(super) fn mark_visited(&self) {
        // Read before writing, so that busy threads do not contend for the cache line.
        if !self.is_visited.load(Ordering::Relaxed) {
            self.is_visited.store(true, Ordering::Relaxed);
        }
    }

    /// Whether the sandbox has been used since the last call. Any reference beyond the directory's, as from a request
    /// or an SSH session, counts as use.
    pub(super) fn take_was_used(self: &Arc<Self>) -> bool {
        const DIRECTORY_REFERENCES: usize = 2;
        self.is_visited.swap(false, Ordering::Relaxed)
            || !self.active.is_empty()
            || Arc::strong_count(self) > DIRECTORY_REFERENCES
    }

    pub(super) fn route(&self) -> Arc<Route> {
        self.route.load_full()
    }

    pub(super) fn epoch(&self) -> Arc<PoolEpoch> {
        self.epoch.load_full()
    }

    pub(super) fn is_removed(&self) -> bool {
        self.is_removed.load(Ordering::SeqCst)
    }

    /// Applies a changed route, and resets the connections that the new route does not authorize.
    pub(super) fn update_route(&self, route: Route) {
        let route = Arc::new(route);
        let previous = self.route.swap(Arc::clone(&route));
        if route.is_quarantined {
            return self.reset_all();
        } else if previous.host.is_some() && previous.host != route.host {
            self.disconnect_all();
        }
        self.active.reset_where(|authorization| !authorization.is_valid(&route));
    }

    /// Changes a port's host name in this edge's copy of the route, ahead of control's update.
    pub(super) fn learn_host(&self, port: Port, reason: HostReason) {
        self.route.rcu(|route| {
            let mut route = Route::clone(route);
            route.ports.entry(port).or_default().learn_host(reason);
            route
        });
    }

    /// Replaces the pool with an empty one at once. The returned future completes when the requests in flight have
    /// ended, or at the drain timeout.
    pub(super) fn drain(&self, is_migrating: bool) -> impl Future<Output = ()> + use<> {
        let requests = self.epoch.swap(Arc::default()).requests.clone();
        requests.close();
        let drain_timeout = if is_migrating { host::MIGRATION_DRAIN_TIMEOUT } else { DRAIN_TIMEOUT };
        async move { drop(timeout(drain_timeout, requests.wait()).await) }
    }

    /// Resets all connections, and fails the requests that have passed their check but are still waiting for a wake.
    pub(super) fn remove(&self) {
        self.is_removed.store(true, Ordering::SeqCst);
        self.reset_all();
    }

    /// Resets the connections to a guest that has moved or ended, since a killed VM does not reset them itself.
    pub(super) fn disconnect_all(&self) {
        drop(self.drain(false));
        self.active.disconnect_all();
    }

    fn reset_all(&self) {
        drop(self.drain(false));
        self.active.reset_where(|_| true);
    }
}

#[cfg(test)]
mod tests;

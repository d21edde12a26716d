//! The edge's way into one sandbox: kept connections while it is awake, and a dial when there are none.
//!
//! The edge never asks whether a sandbox is awake. The host shuts the door before a sandbox stops
//! answering, which drops every kept connection; the next request then dials, and a dial wakes.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use http::{Request, Response};
use hyper::body::Incoming;
use porthole_config::Port;
use porthole_plugin_host::Share;
use porthole_wire::HostLink;
use porthole_wire::host::{self, Refusal};
use porthole_wire::watch::Route;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::access::{Grant, Pass};
use crate::failure::{Code, Failure};
use crate::forward::{Body, Entry, Ledger, Pool, Protocol, Socket, Unanswered, Upstream};

/// How long requests under way may put off a pause. What is left then goes on at the next wake.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Door {
    route: ArcSwap<Route>,
    opening: ArcSwap<Opening>,
    in_use: Ledger<Arc<Pass>>,
    share: OnceLock<Arc<Share>>,
}

/// The time from one shutting of the door to the next.
#[derive(Default)]
struct Opening {
    pool: Pool<PoolKey>,
    requests: TaskTracker,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum PoolKey {
    Http1(Port),
    /// Streams share a connection only with those of the same token, since a revocation cuts it.
    Http2(Port, Option<String>),
}

/// An answer whose body is still to come.
pub(super) struct Answer {
    pub(super) response: Response<Incoming>,
    /// While it is held, a revocation can cut the connection.
    pub(super) entry: Arc<Entry<Arc<Pass>>>,
    /// While it is held, a pause waits.
    pub(super) under_way: TaskTrackerToken,
}

impl Door {
    pub(super) fn new(route: Route) -> Self {
        Self {
            route: ArcSwap::from_pointee(route),
            opening: ArcSwap::default(),
            in_use: Ledger::default(),
            share: OnceLock::new(),
        }
    }

    pub(super) fn share(&self) -> Arc<Share> {
        Arc::clone(self.share.get_or_init(Arc::default))
    }

    pub(super) fn route(&self) -> Arc<Route> {
        self.route.load_full()
    }

    /// Puts a changed route in force, and cuts the connections that it no longer lets in.
    pub(super) fn reroute(&self, route: Route) {
        let route = Arc::new(route);
        self.route.store(Arc::clone(&route));
        if route.is_quarantined {
            return self.cut_all();
        }
        self.in_use.cut(|pass| !pass.holds(&route));
    }

    /// Shuts at once. The result is ready when the requests under way have ended, or had their time.
    pub(super) fn shut(&self) -> impl Future<Output = ()> + use<> {
        let requests = self.opening.swap(Arc::default()).requests.clone();
        requests.close();
        async move { drop(timeout(DRAIN_TIMEOUT, requests.wait()).await) }
    }

    /// Also for a guest that has ended: a VM that is killed resets none of its connections.
    pub(super) fn cut_all(&self) {
        drop(self.shut());
        self.in_use.cut(|_| true);
    }
}

/// Sends a request to the port that `grant` is for. With `patience`, a longer wait for the sandbox
/// ends in [`Code::Waking`], and the wake goes on.
pub(super) async fn send(
    host: &HostLink,
    grant: &Grant,
    protocol: Protocol,
    mut request: Request<Body>,
    patience: Option<Duration>,
) -> Result<Answer, Failure> {
    let (door, pass) = (grant.door(), grant.pass());
    let key = match protocol {
        Protocol::Http1 => PoolKey::Http1(pass.port),
        Protocol::Http2 => PoolKey::Http2(pass.port, pass.claims.as_ref().map(|claims| claims.id.clone())),
    };
    let deadline = patience.map(|patience| Instant::now() + patience);
    let still_holds = || match door.route() {
        route if route.is_quarantined => Err(explain(Refusal::Quarantined, grant)),
        route if pass.holds(&route) => Ok(()),
        _ => Err(Code::TokenInvalid.because("Access has just been revoked.")),
    };
    let mut may_reuse = true;
    loop {
        still_holds()?;
        let opening = door.opening.load_full();
        let kept = if may_reuse { opening.pool.take(&key, &request) } else { None };
        let upstream = match (kept, deadline) {
            (Some(upstream), _) => upstream,
            (None, None) => dial(host, grant, protocol).await?,
            (None, Some(deadline)) => {
                timeout_at(deadline, dial(host, grant, protocol)).await.map_err(|_| {
                    Code::Waking.because("It was asleep. This page goes on by itself in a moment.")
                })??
            }
        };

        // Counted and entered before the checks, so that a pause or a revocation cannot slip between.
        let (under_way, entry) =
            (opening.requests.token(), Arc::new(door.in_use.enter(upstream.cord(), Arc::clone(pass))));
        still_holds()?;
        if opening.requests.is_closed() {
            continue;
        }
        match opening.pool.send(key.clone(), upstream, request, &entry).await {
            Ok(response) => return Ok(Answer { response, entry, under_way }),
            // To send it again would start a sandbox that was stopped on purpose.
            Err(Unanswered::Retry(_)) if opening.requests.is_closed() => {
                return Err(Code::UpstreamFailed.because("The sandbox ended before it had answered."));
            }
            Err(Unanswered::Retry(unsent)) => (request, may_reuse) = (*unsent, false),
            Err(Unanswered::Failed(error)) => return Err(unanswered(pass.port, &error)),
        }
    }
}

async fn dial(host: &HostLink, grant: &Grant, protocol: Protocol) -> Result<Upstream, Failure> {
    let (route, port) = (grant.door().route(), grant.pass().port);
    let dialled = host.dial(&route.id, host::Request::Dial(port)).await;
    let socket = Socket::new(dialled.map_err(|refusal| explain(refusal, grant))?);
    let cord = socket.cord();
    Upstream::handshake(socket, cord, protocol, ()).await.map_err(|error| unanswered(port, &error))
}

fn explain(refusal: Refusal, grant: &Grant) -> Failure {
    let Pass { port, claims, .. } = &**grant.pass();
    match refusal {
        Refusal::PortClosed { open } => {
            // A passer-by at a public port learns nothing of the others.
            let open: Vec<_> = open.iter().filter(|_| claims.is_some()).map(Port::to_string).collect();
            Code::PortClosed.because(match &open[..] {
                [] => format!("Nothing listens on {port}. Start the server, then reload."),
                [one] => format!("Nothing listens on {port}; {one} is open."),
                several => format!("Nothing listens on {port}; {} are open.", several.join(", ")),
            })
        }
        Refusal::Failed(reason) | Refusal::Conflict(reason) => {
            tracing::warn!(sandbox = grant.door().route().label, reason, "a wake failed");
            Code::WakeFailed
                .because("It could not be started. Its owner can see why with `porthole sandbox show`.")
        }
        Refusal::NoSandbox => {
            Code::HostUnavailable.because("Its host does not know the sandbox. Try again in a moment.")
        }
        Refusal::Quarantined => Code::Quarantined.because("Its operator has cut it off."),
        Refusal::HostUnavailable => Code::HostUnavailable.because("Try again in a moment."),
        Refusal::Overloaded => {
            Code::Overloaded.because("Too many requests are waiting for this sandbox. Try again in a moment.")
        }
        Refusal::Timeout => Code::WakeTimeout.because("It did not answer in time. Reload to try again."),
    }
}

fn unanswered(port: Port, error: &hyper::Error) -> Failure {
    Code::UpstreamFailed.because(format!("The server on port {port} gave no HTTP answer: {error}."))
}

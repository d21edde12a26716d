//! The edge's way into one sandbox: kept connections while it is awake, and a dial when there are none.
//!
//! The edge never asks whether a sandbox is awake. The host shuts the door before a sandbox stops
//! answering, which drops every kept connection; the next request then dials, and a dial wakes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use http::{Request, Response};
use hyper::body::Incoming;
use porthole_cluster::tunnel::Stream;
use porthole_cluster::{Activity, Connection, HostClient};
use porthole_config::Port;
use porthole_plugin_host::Share;
use porthole_runtime::metrics::PREVIEW_BYTES;
use porthole_wire::helper::Job;
use porthole_wire::host::{self, Refusal};
use porthole_wire::watch::{Route, SandboxQuery};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::either::Either;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{Instrument, trace_span};

use super::Shared;
use super::access::{Grant, Pass};
use super::dial_queue::{self, DialQueues};
use crate::TRACES;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::limits::{ConcurrencyLimit, Permit};
use crate::proxy::{
    self, Body, ConnectionRegistry, Pool, Protocol, Registration, ResetHandle, Resettable, SendError, Socket,
    UpstreamConnection,
};

/// How long requests under way may put off a pause. What is left then goes on at the next wake.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// A sandbox can move again while a request follows it.
const MAX_HOSTS_TRIED: usize = 4;

/// A connection to a guest, on this machine or on another.
pub(super) type Way = Either<Socket, Stream>;

pub(super) struct Door {
    route: ArcSwap<Route>,
    opening: ArcSwap<Opening>,
    in_use: ConnectionRegistry<Arc<Pass>>,
    /// Requests that have no connection yet.
    waiting: ConcurrencyLimit,
    dials: DialQueues,
    /// Changes no longer reach it. If the sandbox comes back, it gets another.
    is_forgotten: AtomicBool,
    is_visited: AtomicBool,
    share: OnceLock<Arc<Share>>,
    activity: OnceLock<Arc<Activity>>,
}

/// What a request does about a sandbox that sleeps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum IfAsleep {
    Wait,
    /// A longer wait ends in [`Code::Waking`], and the wake goes on.
    WaitUpTo(Duration),
    /// For a health check.
    LetItSleep,
}

/// The time from one shutting of the door to the next.
#[derive(Default)]
struct Opening {
    pool: Pool<PoolKey>,
    requests: TaskTracker,
}

#[derive(Clone, PartialEq, Eq)]
enum PoolKey {
    Http1(Port),
    /// Streams share a connection only with those that were let in on the same ground, since losing that cuts it.
    Http2(Arc<Pass>),
}

/// An answer whose body is still to come.
pub(super) struct Answer {
    pub(super) response: Response<Incoming>,
    /// While it is held, a revocation can cut the connection.
    pub(super) entry: Arc<Registration<Arc<Pass>>>,
    /// While it is held, a pause waits.
    pub(super) under_way: TaskTrackerToken,
}

impl Door {
    pub(super) fn new(route: Route) -> Self {
        Self {
            route: ArcSwap::from_pointee(route),
            opening: ArcSwap::default(),
            in_use: ConnectionRegistry::default(),
            waiting: ConcurrencyLimit::default(),
            dials: DialQueues::default(),
            is_forgotten: AtomicBool::new(false),
            is_visited: AtomicBool::new(true),
            share: OnceLock::new(),
            activity: OnceLock::new(),
        }
    }

    pub(super) fn share(&self) -> Arc<Share> {
        Arc::clone(self.share.get_or_init(Arc::default))
    }

    /// It reports to the host that was last dialled.
    pub(super) fn activity(&self) -> &Arc<Activity> {
        self.activity.get_or_init(|| HostClient::default().activity(&self.route().id))
    }

    pub(super) fn note_visit(&self) {
        // Only read as a rule, so that threads do not contend for it.
        if !self.is_visited.load(Ordering::Relaxed) {
            self.is_visited.store(true, Ordering::Relaxed);
        }
    }

    /// Since this was last asked. Whoever holds the door, as a request or an SSH session does, is using it.
    pub(super) fn has_been_in_use(self: &Arc<Self>) -> bool {
        const HELD_BY_DIRECTORY: usize = 2;
        self.is_visited.swap(false, Ordering::Relaxed)
            || !self.in_use.is_empty()
            || Arc::strong_count(self) > HELD_BY_DIRECTORY
    }

    pub(super) fn route(&self) -> Arc<Route> {
        self.route.load_full()
    }

    /// Puts a changed route in force, and cuts the connections that it no longer lets in.
    pub(super) fn reroute(&self, route: Route) {
        let route = Arc::new(route);
        let former = self.route.swap(Arc::clone(&route));
        if route.is_quarantined {
            return self.cut_all();
        } else if former.host.is_some() && former.host != route.host {
            self.disconnect_all();
        }
        self.in_use.reset_where(|pass| !pass.holds(&route));
    }

    /// Shuts at once. The result is ready when the requests under way have ended, or had their time.
    pub(super) fn shut(&self, is_migrating: bool) -> impl Future<Output = ()> + use<> {
        let requests = self.opening.swap(Arc::default()).requests.clone();
        requests.close();
        let time_limit = if is_migrating { host::MIGRATION_DRAIN_TIMEOUT } else { DRAIN_TIMEOUT };
        async move { drop(timeout(time_limit, requests.wait()).await) }
    }

    /// Requests that have passed their check, and are still waiting for a wake, get no further either.
    pub(super) fn forget(&self) {
        self.is_forgotten.store(true, Ordering::SeqCst);
        self.cut_all();
    }

    /// For a guest that has moved or ended: a VM that is killed resets none of its connections.
    pub(super) fn disconnect_all(&self) {
        drop(self.shut(false));
        self.in_use.disconnect_all();
    }

    fn cut_all(&self) {
        drop(self.shut(false));
        self.in_use.reset_where(|_| true);
    }
}

/// Sends a request to the port that `grant` is for.
pub(super) async fn send(
    shared: &Shared,
    grant: &Grant,
    protocol: Protocol,
    mut request: Request<Body>,
    if_asleep: IfAsleep,
) -> Result<Answer, Failure> {
    let (door, pass) = (grant.door(), grant.pass());
    let key = match protocol {
        Protocol::Http1 => PoolKey::Http1(pass.port),
        Protocol::Http2 => PoolKey::Http2(Arc::clone(pass)),
    };
    let deadline =
        if let IfAsleep::WaitUpTo(time_limit) = if_asleep { Some(Instant::now() + time_limit) } else { None };
    let is_health_check = if_asleep == IfAsleep::LetItSleep;
    let mut may_reuse = true;
    loop {
        still_holds(grant)?;
        let opening = door.opening.load_full();
        let is_repeatable = proxy::is_repeatable(&request);
        let reuse = || may_reuse.then(|| opening.pool.take_for(&key, is_repeatable)).flatten();
        let mut upstream = match (reuse(), deadline) {
            (Some(upstream), _) => upstream,
            // Boxed, so that these waits do not add to the size of every request.
            (None, None) => Box::pin(dial(shared, grant, is_health_check, protocol, reuse)).await?,
            (None, Some(deadline)) => {
                let dialling = timeout_at(deadline, dial(shared, grant, is_health_check, protocol, reuse));
                Box::pin(dialling).await.map_err(|_| {
                    Code::Waking.because("It was asleep. This page goes on by itself in a moment.")
                })??
            }
        };

        let route = door.route();
        // Counted before the check, so that a pause cannot slip between.
        let (under_way, entry) =
            (opening.requests.token(), Arc::new(enter(shared, grant, upstream.resettable())?));
        if opening.requests.is_closed() {
            continue;
        }
        match opening.pool.send(key.clone(), upstream, request, &entry).await {
            Ok(response) => return Ok(Answer { response, entry, under_way }),
            Err(_) if route.host.as_ref().is_some_and(|host| shared.hosts.link(host).is_gone()) => {
                return Err(explain(Refusal::HostUnavailable, grant, pass.port));
            }
            // To send it again would start a sandbox that was stopped on purpose.
            Err(SendError::Retry(_)) if opening.requests.is_closed() && door.route().host == route.host => {
                return Err(Code::UpstreamFailed.because("The sandbox ended before it had answered."));
            }
            Err(SendError::Retry(unsent)) => (request, may_reuse) = (*unsent, false),
            Err(SendError::BadBody) => return Err(Code::BadRequest.because(proxy::BAD_BODY)),
            Err(SendError::Failed(error)) => return Err(unanswered(pass.port, &error)),
        }
    }
}

/// A connection of its own to a port, and its entry.
pub(super) async fn connect(
    shared: &Shared,
    grant: &Grant,
    port: Port,
) -> Result<(Way, Registration<Arc<Pass>>), Failure> {
    let connected = async {
        let seat = wait_within_limit(shared, grant)?;
        let permit = grant.door().dials.wait(dial_queue::Key { port, is_health_check: false }).await?;
        let (way, cord) =
            with_cord(call(shared, grant, host::Request::Dial(port), port, Some(permit)).await?);
        drop(seat);
        Ok((way, enter(shared, grant, cord)?))
    };
    match connected.await {
        Ok(connected) => Ok(connected),
        Err(failure) => Err(unless_deleted(shared, grant, failure).await),
    }
}

/// Starts a job in the guest.
pub(super) async fn run(shared: &Shared, grant: &Grant, job: Job) -> Result<Connection, Failure> {
    match call(shared, grant, host::Request::Run(job), Port::SSH, None).await {
        Ok(connection) => Ok(connection),
        Err(failure) => Err(unless_deleted(shared, grant, failure).await),
    }
}

/// Until the result is dropped, whatever ends the grant cuts `target`.
pub(super) fn enter(
    shared: &Shared,
    grant: &Grant,
    target: impl Into<Resettable>,
) -> Result<Registration<Arc<Pass>>, Failure> {
    if grant.door().waiting.in_use() >= room_to_wait(shared, grant) {
        return Err(at_limit(shared));
    }
    // Entered first, so that a revocation either finds it or is seen here.
    let entry = grant.door().in_use.register(target, Arc::clone(grant.pass()));
    still_holds(grant).map(|()| entry)
}

/// A request counts against its sandbox's limit while it waits for a connection, too.
fn wait_within_limit(shared: &Shared, grant: &Grant) -> Result<Permit, Failure> {
    grant.door().waiting.try_acquire(room_to_wait(shared, grant)).ok_or_else(|| at_limit(shared))
}

fn room_to_wait(shared: &Shared, grant: &Grant) -> u32 {
    let in_use = grant.door().in_use.len().try_into().unwrap_or(u32::MAX);
    shared.settings.connections_per_sandbox.get().saturating_sub(in_use)
}

fn at_limit(shared: &Shared) -> Failure {
    let limit = shared.settings.connections_per_sandbox;
    Code::Overloaded.because(format!("The sandbox has {limit} requests open, which is the limit."))
}

/// A deletion fails the requests under way in many ways. The edge also forgets sandboxes that still exist, so
/// control is asked which it is.
pub(super) async fn unless_deleted(shared: &Shared, grant: &Grant, failure: Failure) -> Failure {
    let id = &grant.door().route().id;
    let is_deleted = grant.door().is_forgotten.load(Ordering::SeqCst)
        && matches!(
            shared.directory.find(|all| all.by_id(id), || SandboxQuery::Id(id.clone())).await,
            Ok(None)
        );
    if is_deleted { Code::SandboxNotFound.because("It has been deleted.") } else { failure }
}

fn still_holds(grant: &Grant) -> Result<(), Failure> {
    match grant.door().route() {
        route if route.is_quarantined => Err(explain(Refusal::Quarantined, grant, grant.pass().port)),
        _ if grant.door().is_forgotten.load(Ordering::SeqCst) => {
            Err(explain(Refusal::NoSandbox, grant, grant.pass().port))
        }
        route if grant.pass().holds(&route) => Ok(()),
        _ => Err(Code::TokenInvalid.because("Access has just been revoked.")),
    }
}

async fn call(
    shared: &Shared,
    grant: &Grant,
    request: host::Request,
    port: Port,
    permit: Option<OwnedSemaphorePermit>,
) -> Result<Connection, Failure> {
    let (door, is_probe) = (grant.door(), matches!(request, host::Request::Probe(_)));
    let (mut refusal, permit) = (Refusal::NoSandbox, Arc::new(permit));
    for _ in 0..MAX_HOSTS_TRIED {
        still_holds(grant)?;
        let route = door.route();
        if let Some(host) = &route.host {
            let link = shared.hosts.link(host);
            door.activity().report_to(link.activities());
            let span = match door.activity().is_asleep() && !is_probe {
                true => trace_span!(target: TRACES, "wake", sandbox = route.name.name.as_str()),
                false => trace_span!(target: TRACES, "dial", sandbox = route.name.name.as_str()),
            };
            // The host goes on when the visitor leaves, so the permit is held by a task that does too.
            let (id, request, permit) = (route.id.clone(), request.clone(), Arc::clone(&permit));
            let dialling = tokio::spawn(async move {
                let _permit = permit;
                link.dial(&id, request).await
            });
            match dialling.instrument(span).await.unwrap_or(Err(Refusal::HostUnavailable)) {
                Err(Refusal::NoSandbox) => {}
                Ok(Either::Left(socket)) => {
                    return shared.admission.check_way(&socket).map(|()| Either::Left(socket));
                }
                dialled => return dialled.map_err(|refusal| explain(refusal, grant, port)),
            }
        } else if is_probe {
            refusal = Refusal::Asleep;
            break;
        }
        // It has just left that host, or has none yet.
        if door.route().host == route.host {
            shared
                .directory
                .ask(if is_probe { SandboxQuery::Id } else { SandboxQuery::Awaited }(route.id.clone()))
                .await?;
        }
        if door.route().host == route.host {
            refusal = if route.host.is_none() { Refusal::NoRoom(String::new()) } else { refusal };
            break;
        }
    }
    Err(explain(refusal, grant, port))
}

/// The far end of a tunnel meters what that carries.
fn with_cord(connection: Connection) -> (Way, ResetHandle) {
    match connection {
        Either::Left(stream) => {
            let socket = Socket::new(stream).metered_by(&PREVIEW_BYTES);
            let cord = socket.reset_handle();
            (Either::Left(socket), cord)
        }
        Either::Right(stream) => {
            let cord = ResetHandle::Tunnel(stream.cutter());
            (Either::Right(stream), cord)
        }
    }
}

async fn dial(
    shared: &Shared,
    grant: &Grant,
    is_health_check: bool,
    protocol: Protocol,
    reuse: impl FnOnce() -> Option<UpstreamConnection>,
) -> Result<UpstreamConnection, Failure> {
    let (port, _seat) = (grant.pass().port, wait_within_limit(shared, grant)?);
    let permit = grant.door().dials.wait(dial_queue::Key { port, is_health_check }).await?;
    // Earlier requests may have ended meanwhile.
    if let Some(upstream) = reuse() {
        return Ok(upstream);
    }
    let request = if is_health_check { host::Request::Probe(port) } else { host::Request::Dial(port) };
    let (way, cord) = with_cord(call(shared, grant, request, port, Some(permit)).await?);
    UpstreamConnection::handshake(way, cord, protocol, ()).await.map_err(|error| unanswered(port, &error))
}

fn explain(refusal: Refusal, grant: &Grant, port: Port) -> Failure {
    match refusal {
        Refusal::PortClosed { open } => {
            // A passer-by at a public port learns nothing of the others.
            let open: Vec<_> =
                open.iter().filter(|_| grant.pass().claims.is_some()).map(Port::to_string).collect();
            Code::PortClosed.because(match &open[..] {
                [] => format!("Nothing listens on {port}. Start the server, then reload."),
                [one] => format!("Nothing listens on {port}; {one} is open."),
                several => format!("Nothing listens on {port}; {} are open.", several.join(", ")),
            })
        }
        Refusal::Conflict(reason) => Code::WakeFailed.because(format!("Here {reason}.")),
        Refusal::Failed(reason)
        | Refusal::DiskFull(reason)
        | Refusal::HookFailed(reason)
        | Refusal::InDoubt(reason) => {
            tracing::warn!(sandbox = grant.door().route().label, reason, "a wake failed");
            Code::WakeFailed
                .because("It could not be started. Its owner can see why with `porthole sandbox show`.")
        }
        Refusal::NoSandbox => {
            Code::HostUnavailable.because("Its host does not know the sandbox. Try again in a moment.")
        }
        Refusal::NoRoom(_) => {
            Code::Overloaded.because("There is no memory free to wake it, or no host. Try again in a moment.")
        }
        Refusal::Asleep => Code::Asleep.because("A health check does not wake it."),
        Refusal::WakeDisabled => {
            Code::WakeDisabled.because("Its owner has switched waking off, and can resume it.")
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

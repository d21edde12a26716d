//! Reaches a guest on behalf of a [`Grant`]: over a pooled connection if there is one, and otherwise by asking the
//! sandbox's host to dial, which wakes the sandbox.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};
use http::{Request, Response};
use hyper::body::Incoming;
use porthole_cluster::Connection;
use porthole_cluster::tunnel::Stream;
use porthole_config::Port;
use porthole_runtime::metrics::PREVIEW_BYTES;
use porthole_wire::helper::Job;
use porthole_wire::host::{self, Refusal};
use porthole_wire::watch::SandboxQuery;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};
use tokio_util::either::Either;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::{Instrument, trace_span};

use super::access::Grant;
use super::authorization::Authorization;
use super::backend::PoolKey;
use super::dial_queue;
use super::guest_tls::{self, Transport};
use super::headers;
use super::refusals::to_failure;
use super::state::EdgeState;
use crate::TRACES;
use crate::proxy::failure::{BAD_BODY, Code, Failure};
use crate::proxy::limits::Permit;
use crate::proxy::{
    self, Body, Protocol, Registration, Replay, ResetHandle, Resettable, SendError, Socket,
    UpstreamConnection,
};

/// Bounds how often a dial follows a sandbox that keeps moving between hosts.
const MAX_HOSTS_TRIED: usize = 4;

/// A connection to a guest: a socket on this machine, or a tunnel stream to another machine.
pub(super) type GuestConnection = Either<Socket, Stream>;

/// What a request does if its sandbox is asleep.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum IfAsleep {
    Wait,
    /// Waits at most this long, and then fails with [`Code::Waking`] while the wake continues.
    WaitUpTo(Duration),
    /// Fails with [`Code::Asleep`]. Health checks use this.
    DoNotWake,
    /// Wakes a paused or hibernated sandbox, but fails with [`Code::Asleep`] if the sandbox is stopped.
    DoNotStart,
}

/// A guest's response, and the guards to hold until its body has been relayed.
pub(super) struct BackendResponse {
    pub(super) response: Response<Incoming>,
    /// Lets a revocation reset the connection.
    pub(super) registration: Arc<Registration<Arc<Authorization>>>,
    /// Makes a drain, and therefore a pause, wait for this request.
    pub(super) in_flight: TaskTrackerToken,
}

/// Sends a request to the port that `grant` is for.
pub(super) async fn send(
    state: &EdgeState,
    grant: &Grant,
    protocol: Protocol,
    mut request: Request<Body>,
    if_asleep: IfAsleep,
) -> Result<BackendResponse, Failure> {
    let (backend, authorization) = (grant.backend(), grant.authorization());
    let key = match protocol {
        Protocol::Http1 => PoolKey::Http1(authorization.port),
        Protocol::Http2 => PoolKey::Http2(Arc::clone(authorization)),
    };
    let deadline =
        if let IfAsleep::WaitUpTo(timeout) = if_asleep { Some(Instant::now() + timeout) } else { None };
    let (mut may_reuse, mut may_detect_tls) = (true, true);
    loop {
        check_grant(grant)?;
        let epoch = backend.epoch();
        let is_retryable = proxy::is_retryable(&request);
        let reuse = || may_reuse.then(|| epoch.pool.take(&key, is_retryable)).flatten();
        let mut connection = match (reuse(), deadline) {
            (Some(connection), _) => connection,
            // Boxed, so that requests on pooled connections do not pay for the size of the dial's future.
            (None, None) => Box::pin(dial(state, grant, if_asleep, protocol, reuse)).await?,
            (None, Some(deadline)) => {
                let dialling = timeout_at(deadline, dial(state, grant, if_asleep, protocol, reuse));
                let port = authorization.port;
                let waking = || {
                    format!(
                        "This page reloads when the server on port {port} responds. After a stop, that can take 30 seconds."
                    )
                };
                Box::pin(dialling).await.map_err(|_| Code::Waking.because(waking()))??
            }
        };

        let route = backend.route();
        // Count the request before checking for a drain, so that a concurrent drain either waits for the request or
        // is seen here.
        let (in_flight, registration) =
            (epoch.requests.token(), Arc::new(register(state, grant, connection.resettable())?));
        if epoch.requests.is_closed() {
            continue;
        }
        let mut replay = None;
        match connection.metadata {
            Transport::Tls => headers::request::mark_as_https(request.headers_mut()),
            Transport::Plain if may_detect_tls && !connection.is_reused() => {
                let recorded = Replay::record(request);
                (request, replay) = (recorded.0, Some(Box::new(recorded.1)));
            }
            Transport::Plain => {}
        }
        let sent = epoch.pool.send(key.clone(), connection, request, &registration).await;
        if let Some(replay) = replay.filter(|_| guest_tls::suggests_tls(&sent))
            && Box::pin(detect_tls(state, grant)).await
            && let Some(again) = replay.request()
        {
            (request, may_detect_tls) = (again, false);
            continue;
        }
        match sent {
            Ok(response) => return Ok(BackendResponse { response, registration, in_flight }),
            Err(_) if route.host.as_ref().is_some_and(|host| state.hosts.link(host).is_tunnel_down()) => {
                return Err(to_failure(Refusal::HostUnavailable, grant, authorization.port));
            }
            // The pool was drained and the sandbox has not moved. A retry would start a sandbox that was stopped on
            // purpose.
            Err(SendError::Retry(_)) if epoch.requests.is_closed() && backend.route().host == route.host => {
                return Err(Code::UpstreamFailed.because("The sandbox ended before it responded."));
            }
            Err(SendError::Retry(unsent)) => (request, may_reuse) = (*unsent, false),
            Err(SendError::BadBody) => return Err(Code::BadRequest.because(BAD_BODY)),
            Err(SendError::Failed(error)) => return Err(no_response(authorization.port, &error)),
        }
    }
}

/// Dials a new, unpooled connection to `port`, and registers it for revocation.
pub(super) async fn connect(
    state: &EdgeState,
    grant: &Grant,
    port: Port,
) -> Result<(GuestConnection, Registration<Arc<Authorization>>), Failure> {
    let connected = async {
        let waiting = waiting_permit(state, grant)?;
        let permit = grant.backend().dials.wait(dial_queue::Key { port, is_probe: false }).await?;
        let (connection, handle) =
            with_reset_handle(call_host(state, grant, host::Request::Dial(port), port, Some(permit)).await?);
        drop(waiting);
        Ok((connection, register(state, grant, handle)?))
    };
    connected.or_else(|failure| not_found_if_deleted(state, grant, failure).map(Err)).await
}

/// Has the guest's helper start a job, and returns the connection to the helper.
pub(super) async fn run(state: &EdgeState, grant: &Grant, job: Job) -> Result<Connection, Failure> {
    let started = call_host(state, grant, host::Request::Run(job.into()), Port::SSH, None);
    started.or_else(|failure| not_found_if_deleted(state, grant, failure).map(Err)).await
}

/// Registers `target`, so that revoking the grant resets it. Fails if the grant is already revoked, or the sandbox is
/// at its connection limit.
pub(super) fn register(
    state: &EdgeState,
    grant: &Grant,
    target: impl Into<Resettable>,
) -> Result<Registration<Arc<Authorization>>, Failure> {
    if grant.backend().waiting.in_use() >= remaining_capacity(state, grant) {
        return Err(limit_reached(state));
    }
    // Register before checking, so that a concurrent revocation either finds the registration or is seen by the
    // check.
    let registration = grant.backend().active.register(target, Arc::clone(grant.authorization()));
    check_grant(grant).map(|()| registration)
}

/// A request that waits for a connection counts against its sandbox's connection limit too.
fn waiting_permit(state: &EdgeState, grant: &Grant) -> Result<Permit, Failure> {
    grant.backend().waiting.try_acquire(remaining_capacity(state, grant)).ok_or_else(|| limit_reached(state))
}

fn remaining_capacity(state: &EdgeState, grant: &Grant) -> u32 {
    let active = grant.backend().active.len().try_into().unwrap_or(u32::MAX);
    state.settings.connections_per_sandbox.get().saturating_sub(active)
}

fn limit_reached(state: &EdgeState) -> Failure {
    let limit = state.settings.connections_per_sandbox;
    Code::Overloaded.because(format!("The sandbox has {limit} requests open, which is the limit."))
}

/// Replaces `failure` with a 404 if the sandbox has been deleted, since a deletion fails requests in flight in many
/// ways. The edge also evicts sandboxes that still exist, so control is asked.
pub(super) async fn not_found_if_deleted(state: &EdgeState, grant: &Grant, failure: Failure) -> Failure {
    let id = &grant.backend().route().id;
    let is_deleted = grant.backend().is_removed() && matches!(state.directory.find_by_id(id).await, Ok(None));
    if is_deleted { Code::SandboxNotFound.because("The sandbox has been deleted.") } else { failure }
}

fn check_grant(grant: &Grant) -> Result<(), Failure> {
    let (backend, authorization) = (grant.backend(), grant.authorization());
    match backend.route() {
        route if route.is_quarantined => Err(to_failure(Refusal::Quarantined, grant, authorization.port)),
        _ if backend.is_removed() => Err(to_failure(Refusal::NoSandbox, grant, authorization.port)),
        route if authorization.is_valid(&route) => Ok(()),
        _ => Err(Code::TokenInvalid.because("Access has just been revoked.")),
    }
}

/// Asks the sandbox's host for a connection, and follows the sandbox if it has moved to another host.
async fn call_host(
    state: &EdgeState,
    grant: &Grant,
    request: host::Request,
    port: Port,
    permit: Option<OwnedSemaphorePermit>,
) -> Result<Connection, Failure> {
    let (backend, is_probe) = (grant.backend(), matches!(request, host::Request::Probe(_)));
    let (mut refusal, permit) = (Refusal::NoSandbox, Arc::new(permit));
    for _ in 0..MAX_HOSTS_TRIED {
        check_grant(grant)?;
        let route = backend.route();
        if let Some(host) = &route.host {
            let client = state.hosts.link(host);
            backend.activity().report_to(client.activities());
            let wakes = backend.activity().is_asleep() && !is_probe;
            if wakes {
                grant.mark_woken();
                backend.reconnects.forget();
            }
            let span = match wakes {
                true => trace_span!(target: TRACES, "wake", sandbox = route.name.name.as_str()),
                false => trace_span!(target: TRACES, "dial", sandbox = route.name.name.as_str()),
            };
            // The host keeps dialling even if the visitor leaves, so the dial permit is held by a task that also
            // keeps running.
            let (id, request, permit) = (route.id.clone(), request.clone(), Arc::clone(&permit));
            let dialling = tokio::spawn(async move {
                let _permit = permit;
                client.dial(&id, request).await
            });
            match dialling.instrument(span).await.unwrap_or(Err(Refusal::HostUnavailable)) {
                Err(Refusal::NoSandbox) => {}
                Ok(Either::Left(socket)) => {
                    return state.admission.check_guest_connection(&socket).map(|()| Either::Left(socket));
                }
                dialled => return dialled.map_err(|refusal| to_failure(refusal, grant, port)),
            }
        } else if is_probe {
            refusal = Refusal::Asleep;
            break;
        }
        // The sandbox has just left that host, or has no host yet. Ask control for the current route.
        if backend.route().host == route.host {
            let query = if is_probe { SandboxQuery::Id } else { SandboxQuery::Awaited };
            state.directory.load(query(route.id.clone())).await?;
        }
        if backend.route().host == route.host {
            refusal = if route.host.is_none() { Refusal::OutOfMemory(String::new()) } else { refusal };
            break;
        }
    }
    Err(to_failure(refusal, grant, port))
}

/// Only a local socket gets the byte metric. The tunnel role on the guest's machine counts the bytes of a tunnel
/// stream.
fn with_reset_handle(connection: Connection) -> (GuestConnection, ResetHandle) {
    match connection {
        Either::Left(stream) => {
            let socket = Socket::new(stream).with_metric(&PREVIEW_BYTES);
            let handle = socket.reset_handle();
            (Either::Left(socket), handle)
        }
        Either::Right(stream) => {
            let handle = ResetHandle::Tunnel(stream.reset_handle());
            (Either::Right(stream), handle)
        }
    }
}

async fn dial(
    state: &EdgeState,
    grant: &Grant,
    if_asleep: IfAsleep,
    protocol: Protocol,
    reuse: impl FnOnce() -> Option<UpstreamConnection<Transport>>,
) -> Result<UpstreamConnection<Transport>, Failure> {
    let is_probe = matches!(if_asleep, IfAsleep::DoNotWake | IfAsleep::DoNotStart);
    let (port, _waiting) = (grant.authorization().port, waiting_permit(state, grant)?);
    let permit = grant.backend().dials.wait(dial_queue::Key { port, is_probe }).await?;
    // A connection may have returned to the pool during the wait for the permit.
    if let Some(connection) = reuse() {
        return Ok(connection);
    }
    if if_asleep == IfAsleep::DoNotStart {
        resume(state, grant).await?;
    }
    let request = if is_probe { host::Request::Probe(port) } else { host::Request::Dial(port) };
    let (mut connection, mut handle) =
        with_reset_handle(call_host(state, grant, request.clone(), port, Some(permit)).await?);
    if grant.backend().tls_ports.lock().contains(&port) {
        if let Ok(stream) = guest_tls::connect(connection, protocol).await {
            let started = UpstreamConnection::handshake(stream, handle, protocol, Transport::Tls).await;
            return started.map_err(|error| no_response(port, &error));
        }
        // Another server has taken the port.
        grant.backend().tls_ports.lock().remove(&port);
        (connection, handle) = with_reset_handle(call_host(state, grant, request, port, None).await?);
    }
    let started = UpstreamConnection::handshake(connection, handle, protocol, Transport::Plain).await;
    started.map_err(|error| no_response(port, &error))
}

async fn resume(state: &EdgeState, grant: &Grant) -> Result<(), Failure> {
    check_grant(grant)?;
    let route = grant.backend().route();
    let woken = match &route.host {
        Some(host) => state.hosts.link(host).call(&route.id, host::Request::Wake).await.map(drop),
        None => Err(Refusal::Asleep),
    };
    match woken {
        // A cold sandbox is stopped.
        Err(Refusal::NoSandbox) => Err(to_failure(Refusal::Asleep, grant, grant.authorization().port)),
        woken => woken
            .map(|()| grant.mark_woken())
            .map_err(|refusal| to_failure(refusal, grant, grant.authorization().port)),
    }
}

/// Tries a TLS handshake with the grant's port, without waking the sandbox, and remembers a success.
async fn detect_tls(state: &EdgeState, grant: &Grant) -> bool {
    let port = grant.authorization().port;
    let Ok(connection) = call_host(state, grant, host::Request::Probe(port), port, None).await else {
        return false;
    };
    let is_tls = guest_tls::connect(connection, Protocol::Http1).await.is_ok();
    grant.backend().tls_ports.lock().extend(is_tls.then_some(port));
    is_tls
}

fn no_response(port: Port, error: &hyper::Error) -> Failure {
    Code::UpstreamFailed.because(format!("The server on port {port} sent no HTTP response: {error}."))
}

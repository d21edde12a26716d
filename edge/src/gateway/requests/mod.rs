//! Serves a guest's HTTP requests, in plaintext or inside intercepted TLS. Each request passes these phases:
//!
//! 1. **Admit**: count the request against the sandbox's limit.
//! 2. **Parse**: check its framing and host. `porthole.internal` is served here.
//! 3. **Evaluate**: get the policy's verdict on its host, method and path.
//! 4. **Inject**: run the plugins, which add keys, or refuse or respond to the request.
//! 5. **Send**: use a pooled upstream connection, or dial one.
//! 6. **Relay**: stream the response, or splice an upgraded connection.
//! 7. **Scrub**: mask secrets in the response.
//! 8. **Log**: write the entry, when the [`EgressAttempt`] is dropped.

mod half_close;
mod internal;

use std::io;
use std::pin::pin;
use std::sync::Arc;

use http::request::Parts;
use http::uri::{Authority, Scheme};
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use porthole_config::HostName;
use porthole_config::lifecycle::ActivityKind;
use porthole_config::link::{GATEWAY_ADDRESS, INTERNAL_NAME};
use porthole_config::log::Protocol;
use porthole_config::policy::{Attempt, Cause, RequestLine};
use tokio::io::{AsyncRead, AsyncWrite};
use tracing::{Instrument, field, trace_span};

use self::half_close::HalfCloseable;
use super::connection::GuestConnection;
use super::egress_attempt::EgressAttempt;
use super::injection::{self, Injections};
use super::sandbox::Flow;
use crate::TRACES;
use crate::proxy::failure::{BAD_BODY, Code, Failure};
use crate::proxy::scrub::{self, Framing, Scrubber, SecretFinderCache};
use crate::proxy::{
    self, Body, InboundRequest, Registration, Remote, Reservation, SendError, Upgrade, UpgradedStreams,
};

/// Headers with which a client asks a server to use another method than the request line's.
const METHOD_OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];

/// Handles the requests of one guest connection.
struct Handler {
    connection: GuestConnection,
    version: proxy::Protocol,
    /// The SNI, if the connection is intercepted TLS.
    server_name: Option<HostName>,
    finder_cache: SecretFinderCache,
}

pub(crate) async fn serve(
    guest: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    protocol: proxy::Protocol,
    connection: GuestConnection,
    server_name: Option<HostName>,
) -> io::Result<()> {
    let may_half_close = server_name.is_none() && protocol == proxy::Protocol::Http1;
    let (pending_responses, finder_cache) = (Arc::new(()), SecretFinderCache::default());
    let handler = Arc::new(Handler { connection, version: protocol, server_name, finder_cache });
    let handle =
        |request| Arc::clone(&handler).admit(request, may_half_close.then(|| Arc::clone(&pending_responses)));
    proxy::serve(HalfCloseable::new(guest, &pending_responses), protocol, handle).await;
    Ok(())
}

impl Handler {
    /// `pending` keeps a half-closed connection open until the response has been sent.
    async fn admit(self: Arc<Self>, request: Request<Body>, pending: Option<Arc<()>>) -> Response<Body> {
        match self.connection.sandbox.admit_request() {
            Ok(permit) => {
                self.handle(request).await.map(|body| proxy::body_with_guard(body, (permit, pending)))
            }
            // No body, since a guest could stall the body and so hold a stream that the limit does not count.
            Err(limit) => {
                self.begin_unparsed().refuse(Cause::Limit, limit).as_problem().map(|_| proxy::empty())
            }
        }
    }

    async fn handle(&self, request: Request<Body>) -> Response<Body> {
        let GuestConnection { sandbox, target, .. } = &self.connection;
        let inbound = match InboundRequest::new(request) {
            Ok(inbound) => inbound,
            Err(failure) => {
                self.begin_unparsed().refuse(Cause::Unsupported, failure.detail.to_string());
                return failure.as_problem();
            }
        };
        let name = inbound.authority.host().parse::<HostName>().ok();
        if *target.ip() == GATEWAY_ADDRESS && name.as_ref().is_some_and(|name| name.as_str() == INTERNAL_NAME)
        {
            return Box::pin(internal::respond(&self.connection.shared.host, sandbox, &inbound.head)).await;
        }

        let attempt = self.connection.attempt_for(self.server_name.clone().or(name.clone()));
        let attempt = Attempt { content: request_line(&inbound.head).into(), ..attempt };
        let mut egress = self.connection.begin(self.protocol(), attempt);
        let span = trace_span!(
            target: TRACES,
            "egress",
            otel.kind = "client",
            sandbox = egress.rules.config.name.name.as_str(),
            server.address = egress.event.host,
            http.request.method = egress.event.method,
            http.response.status_code = field::Empty,
        );
        let response = pin!(self.forward(&mut egress, name, inbound)).instrument(span.clone()).await;
        let response = response.unwrap_or_else(|failure| failure.as_problem());
        span.record("http.response.status_code", i64::from(response.status().as_u16()));
        egress.event.status = Some(response.status().as_u16());
        response
    }

    /// `name` is the host in the request's `Host` header or `:authority`.
    async fn forward(
        &self,
        egress: &mut EgressAttempt,
        name: Option<HostName>,
        inbound: InboundRequest,
    ) -> Result<Response<Body>, Failure> {
        let InboundRequest { head, authority, body, upgrade } = inbound;

        // Evaluate.
        self.check_host_header(egress, name.as_ref(), &authority)?;
        egress.evaluate()?;

        // Keep the sandbox awake until the response has ended.
        let activity = Arc::clone(&egress.sandbox.activity);
        let waiting = activity.hold(ActivityKind::Waiting);
        activity.mark(ActivityKind::Outbound);
        let body = proxy::body_with_progress(body, {
            let activity = Arc::clone(&activity);
            move || activity.mark(ActivityKind::Outbound)
        });

        // Inject.
        let mut request = Request::from_parts(head, body);
        let injections = Injections::prepare(&self.connection.shared, egress, &mut request)?;
        if injections.scrubs() {
            scrub::disable_compression(request.headers_mut());
        }
        let response = match injections.chain.on_request(request).await {
            // Send and relay.
            Ok(request) => self.round_trip(egress, &injections, request, upgrade).await,
            Err(stop) => injection::stop_to_response(stop, egress),
        };
        activity.mark_and_wake(ActivityKind::Outbound);

        // Scrub.
        let response = match injections.finder(&self.finder_cache) {
            Some(finder) => injection::scrub_response(response?, finder, egress).await?,
            None => response?,
        };

        // An upgraded stream may never end, so only its data counts as activity.
        let waiting = (response.status() != StatusCode::SWITCHING_PROTOCOLS).then_some(waiting);
        let on_progress = move || activity.mark_and_wake(ActivityKind::Outbound);
        Ok(response.map(|body| proxy::body_with_guard(proxy::body_with_progress(body, on_progress), waiting)))
    }

    /// Prevents domain fronting: an inspected request's `Host` must be the name that the policy evaluates.
    fn check_host_header(
        &self,
        egress: &mut EgressAttempt,
        name: Option<&HostName>,
        authority: &Authority,
    ) -> Result<(), Failure> {
        let EgressAttempt { rules, attempt, .. } = &*egress;
        let is_inspected = || {
            rules.evaluator.evaluate(attempt).inspects_http()
                || !rules.evaluator.injections(attempt).is_empty()
        };
        let evaluated = self.server_name.as_ref().or(attempt.host.name());
        if evaluated.is_some() && evaluated != name && (self.server_name.is_some() || is_inspected()) {
            let reason =
                format!("its Host is {:.255}, and not the name that the connection is for", authority.host());
            return Err(egress.refuse(Cause::Unsupported, reason));
        }
        Ok(())
    }

    /// Sends the request, turns the upstream's response into the guest's, and runs the plugins on the response.
    async fn round_trip(
        &self,
        egress: &mut EgressAttempt,
        injections: &Injections,
        mut request: Request<Body>,
        upgrade: Option<Upgrade>,
    ) -> Result<Response<Body>, Failure> {
        injections.finish(egress, &mut request)?;
        let chain = &injections.chain;
        // Offer the upstream the guest's HTTP version, except for an upgrade, which few servers accept over
        // HTTP/2.
        let preferred = if upgrade.is_some() { proxy::Protocol::Http1 } else { self.version };
        // An upgrade or a TRACE needs a CONNECT tunnel: outbound proxies drop upgrades, and TRACE would echo
        // the proxy's password.
        let is_plain = self.server_name.is_none() && preferred == proxy::Protocol::Http1;
        let may_skip_connect = is_plain && upgrade.is_none() && request.method() != Method::TRACE;
        let (response, guards) = match self.send(egress, preferred, may_skip_connect, request).await {
            Ok(sent) => sent,
            Err(failure) => return injection::stop_to_response(chain.failure().ok_or(failure)?, egress),
        };
        egress.event.reason = egress.event.reason.take().or_else(|| injections.log_note());
        let activity = Arc::clone(&egress.sandbox.activity);
        let finder = upgrade.as_ref().and_then(|_| injections.finder(&self.finder_cache));
        let splice = async |UpgradedStreams { client, server, is_websocket }| match finder {
            Some(finder) => {
                let (reader, writer) = tokio::io::split(server);
                let scrubbed = Scrubber::new(finder, Framing::of_tunnel(is_websocket)).reader(reader);
                proxy::splice(client, tokio::io::join(scrubbed, writer), Remote::Upstream, activity).await
            }
            None => proxy::splice(client, server, Remote::Upstream, activity).await,
        };
        let mut response = proxy::relay(response, upgrade, (guards, self.connection.permit.clone()), splice)?;
        let filtered = chain.on_response(&mut response).await;
        filtered.map_or_else(|stop| injection::stop_to_response(stop, egress), |()| Ok(response))
    }

    /// Sends the request on a pooled or new connection, and retries if a pooled connection turns out to be
    /// closed.
    async fn send(
        &self,
        egress: &mut EgressAttempt,
        preferred: proxy::Protocol,
        may_skip_connect: bool,
        mut request: Request<Body>,
    ) -> Result<(Response<Incoming>, Arc<(Registration<Flow>, Reservation)>), Failure> {
        let (dialer, name) = (&self.connection.shared.dialer, self.server_name.as_ref());
        let rules = Arc::clone(&egress.rules);
        let key = (egress.attempt.host.clone(), egress.attempt.port, name.cloned(), preferred);
        let scheme = || if name.is_some() { Scheme::HTTPS } else { Scheme::HTTP };
        let pooled = rules.pool.take(&key, proxy::is_retryable(&request));
        let mut pooled = pooled.filter(|pooled| may_skip_connect || !pooled.metadata.ends_at_proxy);
        loop {
            let mut upstream = match pooled.take() {
                Some(upstream) => egress.evaluate_at(upstream.metadata.peer).map(|()| upstream)?,
                None => {
                    let stream = Box::pin(self.connection.connect(egress, may_skip_connect)).await?;
                    Box::pin(dialer.handshake(egress, stream, name, preferred)).await?
                }
            };
            let registration = egress.track(upstream.resettable(), None)?;
            let guards = Arc::new((registration, rules.pool.reserve(key.clone(), &mut upstream)));
            upstream.protocol().adapt_request(&mut request, scheme())?;
            dialer.adapt_to_route(&mut request, &egress.attempt, upstream.metadata)?;
            match rules.pool.send(key.clone(), upstream, request, &guards).await {
                Ok(response) => return Ok((response, guards)),
                Err(SendError::Retry(unsent)) => request = *unsent,
                Err(SendError::BadBody) => return Err(egress.fail(Code::BadRequest, BAD_BODY)),
                Err(SendError::Failed(error)) => {
                    let reason = format!("the server sent no response: {error}");
                    return Err(egress.fail(Code::UpstreamFailed, reason));
                }
            }
        }
    }

    /// Begins the attempt for a request that is refused before it has been parsed.
    fn begin_unparsed(&self) -> EgressAttempt {
        self.connection.begin(self.protocol(), self.connection.attempt_for(self.server_name.clone()))
    }

    fn protocol(&self) -> Protocol {
        if self.server_name.is_some() { Protocol::Https } else { Protocol::Http }
    }
}

fn request_line(head: &Parts) -> RequestLine {
    let overrides = METHOD_OVERRIDES.iter().flat_map(|name| head.headers.get_all(*name));
    let overrides = overrides.map(|method| String::from_utf8_lossy(method.as_bytes()).into_owned()).collect();
    RequestLine { overrides, ..RequestLine::new(head.method.as_str(), head.uri.path()) }
}

//! Serves a guest's HTTP requests, in plaintext or inside intercepted TLS. Each request passes these phases:
//!
//! 1. **Admit**: count the request against the sandbox's limit.
//! 2. **Parse**: check its framing and host. `porthole.internal` is served here.
//! 3. **Read**: parse the query, headers or body, if a rule needs them.
//! 4. **Evaluate**: get the policy's verdict.
//! 5. **Ask**: hold the request until a person decides, if the policy says so.
//! 6. **Inject**: check the budgets, and run the plugins, which add keys, or refuse or respond to the request.
//! 7. **Send**: use a pooled upstream connection, or dial one.
//! 8. **Relay**: stream the response, or splice an upgraded connection. Count a model's tokens, and filter a list of tools.
//! 9. **Scrub**: mask secrets in the response.
//! 10. **Log**: write the entry, when the [`EgressAttempt`] is dropped.

mod buffered_body;
mod evaluation;
mod half_close;
mod internal;
mod model_calls;
mod tool_lists;
mod websocket_messages;

use std::io;
use std::pin::pin;
use std::sync::Arc;

use http::uri::{Authority, Scheme};
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use porthole_config::HostName;
use porthole_config::lifecycle::ActivityKind;
use porthole_config::link::{GATEWAY_ADDRESS, INTERNAL_NAME};
use porthole_config::log::Protocol;
use porthole_config::policy::{Attempt, Cause, RequestLine};
use porthole_wire::plugins::StoredSecret;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::either::Either;
use tracing::{Instrument, field, trace_span};

use self::buffered_body::BufferedBody;
use self::evaluation::Passed;
use self::half_close::HalfCloseable;
use super::connection::GuestConnection;
use super::egress_attempt::EgressAttempt;
use super::injection::{self, Injections};
use super::sandbox::Flow;
use super::tokens::{self, Meter};
use super::upstream::WANTS_CERTIFICATE;
use crate::TRACES;
use crate::proxy::failure::{BAD_BODY, Code, Failure};
use crate::proxy::rewrite;
use crate::proxy::scrub::{self, Framing, Scrubber, SecretFinderCache};
use crate::proxy::{
    self, Body, InboundRequest, ReadGate, Registration, Remote, Reservation, SendError, Upgrade,
    UpgradedStreams,
};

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
    proxy::serve(HalfCloseable::new(ReadGate::new(guest), &pending_responses), protocol, handle).await;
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

    async fn handle(self: &Arc<Self>, request: Request<Body>) -> Response<Body> {
        let GuestConnection { sandbox, target, .. } = &self.connection;
        let inbound = match InboundRequest::new(request) {
            Ok(inbound) => inbound,
            Err(failure) => {
                self.begin_unparsed().refuse(Cause::Unsupported, failure.detail.to_string());
                return failure.as_problem();
            }
        };
        let name = self.server_name.clone().filter(|name| name.as_str() == inbound.authority.as_str());
        let name = name.or_else(|| inbound.authority.host().parse().ok());
        if *target.ip() == GATEWAY_ADDRESS && name.as_ref().is_some_and(|name| name.as_str() == INTERNAL_NAME)
        {
            return Box::pin(internal::respond(&self.connection.shared.host, sandbox, &inbound.head)).await;
        }

        let attempt = self.connection.attempt_for(self.server_name.clone().or(name.clone()));
        let attempt = Attempt {
            content: RequestLine::of(inbound.head.method.as_str(), &inbound.head.uri, &inbound.head.headers)
                .into(),
            ..attempt
        };
        let egress = self.connection.begin(self.protocol(), attempt);
        let span = trace_span!(
            target: TRACES,
            "egress",
            otel.kind = "client",
            sandbox = egress.rules.config.name.name.as_str(),
            server.address = egress.event.host,
            http.request.method = egress.event.method,
            http.response.status_code = field::Empty,
        );
        let response = pin!(self.evaluate_and_forward(egress, name, inbound)).instrument(span.clone()).await;
        span.record("http.response.status_code", i64::from(response.status().as_u16()));
        response
    }

    /// `name` is the host in the request's `Host` header or `:authority`.
    async fn evaluate_and_forward(
        self: &Arc<Self>,
        mut egress: EgressAttempt,
        name: Option<HostName>,
        inbound: InboundRequest,
    ) -> Response<Body> {
        let InboundRequest { mut head, authority, body, upgrade } = inbound;
        let activity = Arc::clone(&egress.sandbox.activity);
        let mut body =
            BufferedBody::new(proxy::body_with_progress(body, move || activity.mark(ActivityKind::Outbound)));

        // Read, evaluate and ask.
        let passed = match self.check_host_header(&mut egress, name.as_ref(), &authority) {
            Ok(()) => evaluation::evaluate(&self.connection.shared, &mut egress, &mut head, &mut body).await,
            Err(failure) => Err(failure),
        };
        let mut passed = match passed {
            Ok(passed) => passed,
            Err(failure) => return respond(egress, Err(failure)),
        };
        let request = Request::from_parts(head, body.into_body());
        let Some(call) = passed.model_call.take() else {
            let response = self.forward(&mut egress, request, upgrade, passed, None).await;
            return respond(egress, response);
        };

        let (admitted, handler) = (Box::pin(Meter::admit(&mut egress, call)).await, Arc::clone(self));
        let metered = async move {
            let response = async {
                handler.forward(&mut egress, request, upgrade, passed, Some(Box::new(admitted?))).await
            };
            let response = response.await;
            respond(egress, response)
        };
        tokens::run_to_completion(Box::pin(metered)).await
    }

    async fn forward(
        &self,
        egress: &mut EgressAttempt,
        mut request: Request<Body>,
        upgrade: Option<Upgrade>,
        Passed { filters_tools, read_body, .. }: Passed,
        meter: Option<Box<Meter>>,
    ) -> Result<Response<Body>, Failure> {
        // Keep the sandbox awake until the response has ended.
        let activity = Arc::clone(&egress.sandbox.activity);
        let waiting = activity.hold(ActivityKind::Waiting);
        activity.mark(ActivityKind::Outbound);

        // Inject.
        let injections = Injections::prepare(&self.connection.shared, egress, &mut request)?;
        if injections.scrubs() || filters_tools || meter.is_some() {
            scrub::disable_compression(request.headers_mut());
        }
        let response = match injections.chain.on_request(request).await {
            // Send and relay.
            Ok(mut request) => {
                if let Some(meter) = &meter {
                    request = request.map(|body| meter.watch_request(body));
                }
                self.round_trip(egress, &injections, request, upgrade).await
            }
            Err(stop) => injection::stop_to_response(stop, egress),
        };
        activity.mark_and_wake(ActivityKind::Outbound);
        let mut response = response?;
        if let Some(meter) = meter {
            response = meter.watch_response(response);
        }
        if filters_tools {
            response = tool_lists::filter(rewrite::decompress(response), egress);
        }

        // Scrub.
        if let Some(finder) = injections.finder(&self.finder_cache) {
            response = injection::scrub_response(response, finder, egress).await?;
        }

        // An upgraded stream may never end, so only its data counts as activity.
        let waiting = (response.status() != StatusCode::SWITCHING_PROTOCOLS).then_some(waiting);
        let held = (waiting, read_body);
        let on_progress = move || {
            let _held = &held;
            activity.mark_and_wake(ActivityKind::Outbound)
        };
        Ok(response.map(|body| proxy::body_with_progress(body, on_progress)))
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
        let certificate = injections.finish(&self.connection.shared, egress, &mut request)?;
        let chain = &injections.chain;
        if chain.0.iter().any(|plugin| plugin.reads_body_or_messages()) {
            scrub::disable_compression(request.headers_mut());
        }
        // Offer the upstream the guest's HTTP version, except for an upgrade, which few servers accept over
        // HTTP/2.
        let preferred = if upgrade.is_some() { proxy::Protocol::Http1 } else { self.version };
        // An upgrade or a TRACE needs a CONNECT tunnel: outbound proxies drop upgrades, and TRACE would echo
        // the proxy's password.
        let is_plain = self.server_name.is_none() && preferred == proxy::Protocol::Http1;
        let may_skip_connect = is_plain && upgrade.is_none() && request.method() != Method::TRACE;
        let (response, guards) =
            match self.send(egress, preferred, may_skip_connect, certificate.as_deref(), request).await {
                Ok(sent) => sent,
                Err(failure) => return injection::stop_to_response(chain.failure().ok_or(failure)?, egress),
            };
        egress.event.reason = egress.event.reason.take().or_else(|| injections.log_note());
        let activity = Arc::clone(&egress.sandbox.activity);
        let finder = upgrade.as_ref().and_then(|_| injections.finder(&self.finder_cache));
        let editor = upgrade.as_ref().and_then(|_| injections.message_editor(egress));
        let splice = async |UpgradedStreams { client, server, is_websocket }| {
            let client = match editor.filter(|_| is_websocket) {
                Some(editor) => {
                    let (reader, writer) = tokio::io::split(client);
                    let budget = Arc::clone(&editor.sandbox.buffered_bytes);
                    let edit = move |text| Arc::clone(&editor).edit(text);
                    Either::Left(tokio::io::join(websocket_messages::filter(reader, budget, edit), writer))
                }
                None => Either::Right(client),
            };
            let server = match finder {
                Some(finder) => {
                    let (reader, writer) = tokio::io::split(server);
                    let scrubber = Scrubber::new(finder.with_echo(None), Framing::of_tunnel(is_websocket));
                    Either::Left(tokio::io::join(scrubber.reader(reader), writer))
                }
                None => Either::Right(server),
            };
            proxy::splice(client, server, Remote::Upstream, activity).await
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
        certificate: Option<&StoredSecret>,
        mut request: Request<Body>,
    ) -> Result<(Response<Incoming>, Arc<(Registration<Flow>, Reservation)>), Failure> {
        let (dialer, name) = (&self.connection.shared.dialer, self.server_name.as_ref());
        let rules = Arc::clone(&egress.rules);
        let identity = certificate.map(|secret| (secret.name.name.clone(), secret.generation));
        let key = (egress.attempt.host.clone(), egress.attempt.port, name.cloned(), preferred, identity);
        let scheme = || if name.is_some() { Scheme::HTTPS } else { Scheme::HTTP };
        // A request on a reused connection may be retried, and an approved request must be sent only once.
        let may_reuse = egress.attempt.approved_by.is_none() || !proxy::is_retryable(&request);
        let pooled = may_reuse.then(|| rules.pool.take(&key, proxy::is_retryable(&request))).flatten();
        let mut pooled = pooled.filter(|pooled| may_skip_connect || !pooled.metadata.ends_at_proxy);
        loop {
            let mut upstream = match pooled.take() {
                Some(upstream) => egress.evaluate_at(upstream.metadata.peer).map(|()| upstream)?,
                None => {
                    let stream = Box::pin(self.connection.connect(egress, may_skip_connect)).await?;
                    Box::pin(dialer.handshake(egress, stream, name, preferred, certificate)).await?
                }
            };
            let registration = egress.track(upstream.resettable(), None)?;
            let guards = Arc::new((registration, rules.pool.reserve(key.clone(), &mut upstream)));
            upstream.protocol().adapt_request(&mut request, scheme())?;
            dialer.adapt_to_route(&mut request, &egress.attempt, upstream.metadata)?;
            let advice = match certificate {
                Some(_) if name.is_some() => "; the server may have refused the client certificate".into(),
                None if upstream.metadata.wants_certificate => format!("; {WANTS_CERTIFICATE}"),
                _ => String::new(),
            };
            match rules.pool.send(key.clone(), upstream, request, &guards).await {
                Ok(response) => return Ok((response, guards)),
                Err(SendError::Retry(unsent)) => request = *unsent,
                Err(SendError::BadBody) => return Err(egress.fail(Code::BadRequest, BAD_BODY)),
                Err(SendError::Failed(error)) => {
                    let reason =
                        format!("the server sent no response: {:#}{advice}", anyhow::Error::from(error));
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

/// Logs the attempt with the status that the guest gets.
fn respond(mut egress: EgressAttempt, response: Result<Response<Body>, Failure>) -> Response<Body> {
    let response = response.unwrap_or_else(|failure| failure.as_problem());
    egress.event.status = Some(response.status().as_u16());
    response
}

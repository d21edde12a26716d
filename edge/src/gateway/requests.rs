//! A guest's HTTP requests, in the clear or intercepted. Each one is judged on its own.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use http::request::Parts;
use http::uri::Scheme;
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use porthole_config::HostName;
use porthole_config::lifecycle::Use;
use porthole_config::link::{GATEWAY_ADDRESS, INTERNAL_NAME};
use porthole_config::log::Protocol;
use porthole_config::policy::{Attempt, Cause, RequestLine};
use tokio::io::{AsyncRead, AsyncWrite};
use tracing::{Instrument, field, trace_span};

use super::connection::Connection;
use super::half_close::HalfCloseable;
use super::inject::{self, Injected};
use super::internal;
use super::sandbox::Flow;
use super::trip::Trip;
use crate::TRACES;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::scrub::{self, Framing, Scrubber, SecretFinderCache};
use crate::proxy::{
    self, Body, InboundRequest, Registration, Remote, Reservation, SendError, Upgrade, UpgradedStreams,
};

/// Many servers take a request for the method that one of these names.
const METHOD_OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];

struct Channel {
    connection: Connection,
    version: proxy::Protocol,
    /// The name for which TLS was ended, if it was.
    server_name: Option<HostName>,
    forms: SecretFinderCache,
}

pub(super) async fn serve(
    guest: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    protocol: proxy::Protocol,
    connection: Connection,
    server_name: Option<HostName>,
) -> io::Result<()> {
    let (may_half_close, answers) =
        (server_name.is_none() && protocol == proxy::Protocol::Http1, Arc::new(()));
    let channel =
        Arc::new(Channel { connection, version: protocol, server_name, forms: SecretFinderCache::default() });
    let answer = |request| Arc::clone(&channel).answer(request, may_half_close.then(|| Arc::clone(&answers)));
    proxy::serve(HalfCloseable::new(guest, &answers), protocol, answer).await;
    Ok(())
}

impl Channel {
    async fn answer(self: Arc<Self>, request: Request<Body>, due: Option<Arc<()>>) -> Response<Body> {
        match self.connection.sandbox.seat_request() {
            Ok(seat) => self.serve(request).await.map(|body| proxy::body_with_guard(body, (seat, due))),
            // With no body, which a guest could keep waiting.
            Err(limit) => self.unnamed().refuse(Cause::Limit, limit).as_problem().map(|_| proxy::empty()),
        }
    }

    async fn serve(&self, request: Request<Body>) -> Response<Body> {
        let Connection { sandbox, target, .. } = &self.connection;
        let inbound = match InboundRequest::new(request) {
            Ok(inbound) => inbound,
            Err(failure) => {
                self.unnamed().refuse(Cause::Unsupported, failure.detail.to_string());
                return failure.as_problem();
            }
        };
        let name = inbound.authority.host().parse::<HostName>().ok();
        if *target.ip() == GATEWAY_ADDRESS && name.as_ref().is_some_and(|name| name.as_str() == INTERNAL_NAME)
        {
            return Box::pin(internal::answer(&self.connection.shared.host, sandbox, &inbound.head)).await;
        }

        let attempt = self.connection.aim(self.server_name.clone().or(name.clone()));
        let mut trip = self
            .connection
            .begin(self.protocol(), Attempt { content: line_of(&inbound.head).into(), ..attempt });
        let span = trace_span!(
            target: TRACES,
            "egress",
            otel.kind = "client",
            sandbox = trip.rules.egress.name.name.as_str(),
            server.address = trip.event.host,
            http.request.method = trip.event.method,
            http.response.status_code = field::Empty,
        );
        let response = pin!(self.forward(&mut trip, name, inbound)).instrument(span.clone()).await;
        let response = response.unwrap_or_else(|failure| failure.as_problem());
        span.record("http.response.status_code", i64::from(response.status().as_u16()));
        trip.event.status = Some(response.status().as_u16());
        response
    }

    /// The phases of a request that has been named: judge, inject, send, relay, scrub.
    async fn forward(
        &self,
        trip: &mut Trip,
        name: Option<HostName>,
        inbound: InboundRequest,
    ) -> Result<Response<Body>, Failure> {
        let InboundRequest { head, authority, body, upgrade } = inbound;
        let evaluator = &trip.rules.evaluator;
        let is_read = || {
            evaluator.evaluate(&trip.attempt).inspects_http()
                || !evaluator.injections(&trip.attempt).is_empty()
        };
        let set_verdict = self.server_name.as_ref().or(trip.attempt.host.name());
        if set_verdict.is_some() && set_verdict != name.as_ref() && (self.server_name.is_some() || is_read())
        {
            let reason =
                format!("its Host is {:.255}, and not the name that the connection is for", authority.host());
            return Err(trip.refuse(Cause::Unsupported, reason));
        }
        trip.judge()?;

        let activity = Arc::clone(&trip.sandbox.activity);
        let waiting = activity.hold(Use::Waiting);
        activity.mark(Use::Outbound);
        let body = proxy::body_with_progress(body, {
            let activity = Arc::clone(&activity);
            move || activity.mark(Use::Outbound)
        });
        let mut request = Request::from_parts(head, body);
        let injected = Injected::prepare(&self.connection.shared, trip, &mut request)?;
        if injected.scrubs() {
            scrub::disable_compression(request.headers_mut());
        }
        let response = match injected.chain.on_request(request).await {
            Ok(request) => self.exchange(trip, &injected, request, upgrade).await,
            Err(stop) => inject::settle(stop, trip),
        };
        activity.mark_and_wake(Use::Outbound);
        let response = match injected.forms(&self.forms) {
            Some(forms) => inject::scrubbed(response?, forms, trip).await?,
            None => response?,
        };
        // A tunnel may never end, so only its data counts.
        let waiting = (response.status() != StatusCode::SWITCHING_PROTOCOLS).then_some(waiting);
        Ok(response.map(|body| {
            proxy::body_with_guard(
                proxy::body_with_progress(body, move || activity.mark_and_wake(Use::Outbound)),
                waiting,
            )
        }))
    }

    async fn exchange(
        &self,
        trip: &mut Trip,
        injected: &Injected,
        mut request: Request<Body>,
        upgrade: Option<Upgrade>,
    ) -> Result<Response<Body>, Failure> {
        injected.finish(trip, &mut request)?;
        let chain = &injected.chain;
        // The upstream is offered what the guest speaks, though few servers take an upgrade over HTTP/2.
        let wish = if upgrade.is_some() { proxy::Protocol::Http1 } else { self.version };
        // Proxies do not pass an upgrade on, and would echo their own password to TRACE.
        let is_plain = self.server_name.is_none() && wish == proxy::Protocol::Http1;
        let may_end_at_proxy = is_plain && upgrade.is_none() && request.method() != Method::TRACE;
        let (response, held) = match self.send(trip, wish, may_end_at_proxy, request).await {
            Ok(sent) => sent,
            Err(failure) => return chain.failure().map_or(Err(failure), |stop| inject::settle(stop, trip)),
        };
        trip.event.reason = trip.event.reason.take().or_else(|| injected.remark());
        let (activity, forms) =
            (Arc::clone(&trip.sandbox.activity), upgrade.as_ref().and_then(|_| injected.forms(&self.forms)));
        let carry = async |UpgradedStreams { client, server, is_websocket }| match forms {
            Some(forms) => {
                let (scrubber, (reader, writer)) =
                    (Scrubber::new(forms, Framing::of_tunnel(is_websocket)), tokio::io::split(server));
                proxy::splice(
                    client,
                    tokio::io::join(scrubber.reader(reader), writer),
                    Remote::Upstream,
                    activity,
                )
                .await
            }
            None => proxy::splice(client, server, Remote::Upstream, activity).await,
        };
        let mut response = proxy::relay(response, upgrade, (held, self.connection.seat.clone()), carry)?;
        chain
            .on_response(&mut response)
            .await
            .map_or_else(|stop| inject::settle(stop, trip), |()| Ok(response))
    }

    async fn send(
        &self,
        trip: &mut Trip,
        wish: proxy::Protocol,
        may_end_at_proxy: bool,
        mut request: Request<Body>,
    ) -> Result<(Response<Incoming>, Arc<(Registration<Flow>, Reservation)>), Failure> {
        let (internet, name) = (&self.connection.shared.internet, self.server_name.as_ref());
        let (rules, key) =
            (Arc::clone(&trip.rules), (trip.attempt.host.clone(), trip.attempt.port, name.cloned(), wish));
        let mut kept =
            rules.pool.take(&key, &request).filter(|kept| may_end_at_proxy || !kept.metadata.ends_at_proxy);
        loop {
            let mut upstream = match kept.take() {
                Some(upstream) => trip.judge_at(upstream.metadata.peer).map(|()| upstream)?,
                None => {
                    let link = Box::pin(self.connection.connect(trip, may_end_at_proxy)).await?;
                    Box::pin(internet.speak(trip, link, name, wish)).await?
                }
            };
            let held = Arc::new((
                trip.track(upstream.resettable(), None)?,
                rules.pool.reserve(key.clone(), &mut upstream),
            ));
            upstream
                .protocol()
                .adapt_request(&mut request, if name.is_some() { Scheme::HTTPS } else { Scheme::HTTP })?;
            internet.address(&mut request, &trip.attempt, upstream.metadata)?;
            match rules.pool.send(key.clone(), upstream, request, &held).await {
                Ok(response) => return Ok((response, held)),
                Err(SendError::Retry(unsent)) => request = *unsent,
                Err(SendError::BadBody) => {
                    return Err(trip.fail(Code::BadRequest, proxy::BAD_BODY.into()));
                }
                Err(SendError::Failed(error)) => {
                    return Err(
                        trip.fail(Code::UpstreamFailed, format!("the server gave no answer: {error}"))
                    );
                }
            }
        }
    }

    fn unnamed(&self) -> Trip {
        self.connection.begin(self.protocol(), self.connection.aim(self.server_name.clone()))
    }

    fn protocol(&self) -> Protocol {
        if self.server_name.is_some() { Protocol::Https } else { Protocol::Http }
    }
}

fn line_of(head: &Parts) -> RequestLine {
    let overrides = METHOD_OVERRIDES.iter().flat_map(|name| head.headers.get_all(*name));
    let overrides = overrides.map(|method| String::from_utf8_lossy(method.as_bytes()).into_owned()).collect();
    RequestLine { overrides, ..RequestLine::new(head.method.as_str(), head.uri.path()) }
}

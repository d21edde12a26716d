//! A guest's HTTP requests, in the clear or intercepted. Each one is judged on its own.

use std::io;
use std::sync::Arc;

use http::request::Parts;
use http::{Method, Request, Response};
use hyper::body::Incoming;
use porthole_config::HostName;
use porthole_config::link::{GATEWAY_ADDRESS, INTERNAL_NAME};
use porthole_config::log::Protocol;
use porthole_config::policy::{Attempt, Cause, RequestLine};
use tokio::io::{AsyncRead, AsyncWrite};

use super::connection::Connection;
use super::half_close::HalfCloseable;
use super::link::Route;
use super::sandbox::Flow;
use super::trip::Trip;
use super::{inject, internal};
use crate::failure::{Code, Failure};
use crate::forward::{self, Body, Entry, Inbound, Unanswered, Upstream};

/// Many servers take a request for the method that one of these names.
const METHOD_OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];

struct Channel {
    connection: Connection,
    /// The name for which TLS was ended, if it was.
    server_name: Option<HostName>,
}

pub(super) async fn serve(
    guest: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    protocol: forward::Protocol,
    connection: Connection,
    server_name: Option<HostName>,
) -> io::Result<()> {
    let (may_half_close, answers) =
        (server_name.is_none() && protocol == forward::Protocol::Http1, Arc::new(()));
    let channel = Arc::new(Channel { connection, server_name });
    let answer = |request| Arc::clone(&channel).answer(request, may_half_close.then(|| Arc::clone(&answers)));
    forward::serve(HalfCloseable::new(guest, &answers), protocol, answer).await;
    Ok(())
}

impl Channel {
    async fn answer(self: Arc<Self>, request: Request<Body>, due: Option<Arc<()>>) -> Response<Body> {
        match self.connection.sandbox.seat_request() {
            Ok(seat) => self.serve(request).await.map(|body| forward::holding(body, (seat, due))),
            // With no body, which a guest could keep waiting.
            Err(limit) => self.unnamed().refuse(Cause::Limit, limit).as_problem().map(|_| forward::empty()),
        }
    }

    async fn serve(&self, request: Request<Body>) -> Response<Body> {
        let Connection { sandbox, target, .. } = &self.connection;
        let inbound = match Inbound::new(request) {
            Ok(inbound) => inbound,
            Err(failure) => {
                self.unnamed().refuse(Cause::Unsupported, failure.detail.to_string());
                return failure.as_problem();
            }
        };
        let name = inbound.authority.host().parse::<HostName>().ok();
        if *target.ip() == GATEWAY_ADDRESS && name.as_ref().is_some_and(|name| name.as_str() == INTERNAL_NAME)
        {
            return internal::answer(sandbox, &inbound.head);
        }

        let attempt = self.connection.aim(self.server_name.clone().or(name.clone()));
        let mut trip = self
            .connection
            .begin(self.protocol(), Attempt { content: line_of(&inbound.head).into(), ..attempt });
        let response =
            self.forward(&mut trip, name, inbound).await.unwrap_or_else(|failure| failure.as_problem());
        trip.event.status = Some(response.status().as_u16());
        response
    }

    /// The phases of a request that has been named: judge, inject, send, relay.
    async fn forward(
        &self,
        trip: &mut Trip,
        name: Option<HostName>,
        inbound: Inbound,
    ) -> Result<Response<Body>, Failure> {
        let Inbound { head, authority, body, upgrade } = inbound;
        let evaluator = &trip.rules.evaluator;
        let is_read =
            || evaluator.judge(&trip.attempt).reads_http || !evaluator.injections(&trip.attempt).is_empty();
        let judged = self.server_name.as_ref().or(trip.attempt.host.name());
        if judged.is_some() && judged != name.as_ref() && (self.server_name.is_some() || is_read()) {
            let reason =
                format!("its Host is {:.255}, and not the name that the connection is for", authority.host());
            return Err(trip.refuse(Cause::Unsupported, reason));
        }
        trip.judge()?;
        let head = inject::run(&self.connection.shared, trip, head).await?;
        // Proxies do not pass an upgrade on, and would echo their own password to TRACE.
        let needs_tunnel = self.server_name.is_some() || upgrade.is_some() || head.method == Method::TRACE;
        let (response, tracked) = self.send(trip, needs_tunnel, Request::from_parts(head, body)).await?;
        forward::relay(response, upgrade, (tracked, self.connection.seat.clone()))
    }

    async fn send(
        &self,
        trip: &mut Trip,
        needs_tunnel: bool,
        mut request: Request<Body>,
    ) -> Result<(Response<Incoming>, Arc<Entry<Flow>>), Failure> {
        let (rules, key) = (
            Arc::clone(&trip.rules),
            (trip.attempt.host.clone(), trip.attempt.port, self.server_name.clone()),
        );
        let mut kept =
            rules.pool.take(&key, &request).filter(|kept| !(needs_tunnel && kept.label.ends_at_proxy));
        loop {
            let upstream = match kept.take() {
                Some(upstream) => trip.judge_at(upstream.label.peer).map(|()| upstream)?,
                None => self.connect(trip, needs_tunnel).await?,
            };
            let tracked = trip.track(upstream.cord(), None)?;
            self.connection.shared.internet.address(&mut request, &trip.attempt, upstream.label)?;
            match rules.pool.send(key.clone(), upstream, request, &tracked).await {
                Ok(response) => return Ok((response, tracked)),
                Err(Unanswered::Retry(unsent)) => request = *unsent,
                Err(Unanswered::Failed(error)) => {
                    return Err(unanswered(trip, &error));
                }
            }
        }
    }

    async fn connect(&self, trip: &mut Trip, needs_tunnel: bool) -> Result<Upstream<Route>, Failure> {
        let link = self.connection.connect(trip, !needs_tunnel).await?;
        let (cord, route, protocol) = (link.socket.cord(), link.route, forward::Protocol::Http1);
        let upstream = match &self.server_name {
            Some(name) => {
                let secured = self.connection.shared.internet.secure(link, name).await;
                let secured = secured.map_err(|error| {
                    trip.fail(Code::UpstreamFailed, format!("TLS to {name} failed: {error}"))
                })?;
                Upstream::handshake(secured, cord, protocol, route).await
            }
            None => Upstream::handshake(link, cord, protocol, route).await,
        };
        upstream.map_err(|error| unanswered(trip, &error))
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

fn unanswered(trip: &mut Trip, error: &hyper::Error) -> Failure {
    trip.fail(Code::UpstreamFailed, format!("the server gave no answer: {error}"))
}

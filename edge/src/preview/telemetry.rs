//! The telemetry of one preview request: metrics, the request id, the access log's line, and the trace span.

use std::time::Instant;

use http::{HeaderName, HeaderValue, Method, Request, Response};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry_http::HeaderExtractor;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use porthole_config::settings::Telemetry;
use porthole_runtime::metrics;
use porthole_runtime::metrics::status_class;
use tracing::{Span, field, trace_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::headers::header_value;
use super::visitor_address::VisitorAddress;
use crate::TRACES;
use crate::proxy::Body;
use crate::proxy::failure::PORTHOLE_ERROR;

static REQUEST_ID: HeaderName = HeaderName::from_static("porthole-request-id");
/// A host name or a path is truncated to this length.
const MAX_TEXT_CHARS: usize = 2048;

pub(super) struct RequestTelemetry {
    started: Instant,
    /// `None` unless the access log or tracing is on.
    details: Option<Box<Details>>,
}

/// Holds neither the query nor any header but `Host`, since those can carry tokens.
struct Details {
    id: HeaderValue,
    client: VisitorAddress,
    method: Method,
    host: String,
    path: String,
    span: Span,
    is_logged: bool,
}

impl RequestTelemetry {
    pub(super) fn start(telemetry: &Telemetry, client: VisitorAddress, request: &mut Request<Body>) -> Self {
        let is_enabled = telemetry.access_log || telemetry.traces.is_some();
        let details = is_enabled.then(|| Box::new(Details::of(client, request, telemetry.access_log)));
        Self { started: Instant::now(), details }
    }

    pub(super) fn span(&self) -> Span {
        self.details.as_ref().map_or_else(Span::none, |details| details.span.clone())
    }

    pub(super) fn finish(self, response: &mut Response<Body>, is_refused: bool, visitor: Option<&str>) {
        let (status, elapsed) = (response.status().as_u16(), self.started.elapsed());
        metrics::PREVIEWS.time(status_class(status), elapsed);
        if is_refused {
            metrics::PREVIEW_REFUSALS.add(status_class(status), 1);
        }
        let Some(details) = self.details else { return };
        let Details { id, client, method, host, path, span, is_logged } = *details;
        let error = response.headers().get(PORTHOLE_ERROR).and_then(|code| code.to_str().ok());
        span.record("http.response.status_code", i64::from(status)).record("error.type", error);
        if is_logged {
            let (request_id, seconds) = (id.to_str().unwrap_or_default(), elapsed.as_secs_f64());
            tracing::info!(target: "porthole::access", request_id, client = %client.address, visitor, %method, host, path, status, error, seconds);
        }
        response.headers_mut().insert(&REQUEST_ID, id);
    }
}

impl Details {
    fn of(client: VisitorAddress, request: &mut Request<Body>, is_logged: bool) -> Self {
        let mut random = [0; 8];
        aws_lc_rs::rand::fill(&mut random).expect("the system has randomness");
        let id = format!("{:016x}", u64::from_ne_bytes(random));
        let host_header = request.headers().get(http::header::HOST).and_then(|host| host.to_str().ok());
        let [host, path] = [request.uri().host().or(host_header).unwrap_or_default(), request.uri().path()]
            .map(|text| String::from_iter(text.chars().take(MAX_TEXT_CHARS)));
        let method = request.method().clone();
        let span = trace_span!(
            target: TRACES,
            "preview",
            otel.kind = "server",
            request_id = id,
            http.request.method = method.as_str(),
            server.address = host,
            url.path = path,
            http.response.status_code = field::Empty,
            error.type = field::Empty,
        );
        let _ = span.set_parent(TraceContextPropagator::new().extract(&HeaderExtractor(request.headers())));
        let id = header_value(id);
        request.headers_mut().insert(&REQUEST_ID, id.clone());
        Self { id, client, method, host, path, span, is_logged }
    }
}

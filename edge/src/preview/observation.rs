//! What is told of a request for a preview: its meters, its id, its line in the access log, and its span.

use std::time::Instant;

use http::{HeaderName, HeaderValue, Method, Request, Response};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry_http::HeaderExtractor;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use porthole_config::settings::Telemetry;
use porthole_runtime::metrics;
use porthole_runtime::metrics::class_of;
use tracing::{Span, field, trace_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::visit::{Client, header_value};
use crate::TRACES;
use crate::proxy::Body;
use crate::proxy::failure::PORTHOLE_ERROR;

static REQUEST_ID: HeaderName = HeaderName::from_static("porthole-request-id");
/// What is kept of a host or a path.
const MAX_TEXT_CHARS: usize = 2048;

pub(super) struct Observation {
    began: Instant,
    /// Only where they go anywhere.
    details: Option<Box<Details>>,
}

/// With no query and no header, which is where tokens travel.
struct Details {
    id: HeaderValue,
    client: Client,
    method: Method,
    host: String,
    path: String,
    span: Span,
    is_logged: bool,
}

impl Observation {
    pub(super) fn begin(telemetry: &Telemetry, client: Client, request: &mut Request<Body>) -> Self {
        let is_told = telemetry.access_log || telemetry.traces.is_some();
        let details = is_told.then(|| Box::new(Details::of(client, request, telemetry.access_log)));
        Self { began: Instant::now(), details }
    }

    pub(super) fn span(&self) -> Span {
        self.details.as_ref().map_or_else(Span::none, |details| details.span.clone())
    }

    pub(super) fn end(self, response: &mut Response<Body>, is_refused: bool) {
        let (status, taken) = (response.status().as_u16(), self.began.elapsed());
        metrics::PREVIEWS.time(class_of(status), taken);
        if is_refused {
            metrics::PREVIEW_REFUSALS.add(class_of(status), 1);
        }
        let Some(details) = self.details else { return };
        let Details { id, client, method, host, path, span, is_logged } = *details;
        let error = response.headers().get(PORTHOLE_ERROR).and_then(|code| code.to_str().ok());
        span.record("http.response.status_code", i64::from(status)).record("error.type", error);
        if is_logged {
            let (request_id, seconds) = (id.to_str().unwrap_or_default(), taken.as_secs_f64());
            tracing::info!(target: "porthole::access", request_id, client = %client.address, %method, host, path, status, error, seconds);
        }
        response.headers_mut().insert(&REQUEST_ID, id);
    }
}

impl Details {
    fn of(client: Client, request: &mut Request<Body>, is_logged: bool) -> Self {
        let mut random = [0; 8];
        aws_lc_rs::rand::fill(&mut random).expect("the system has randomness");
        let id = format!("{:016x}", u64::from_ne_bytes(random));
        let named = request.headers().get(http::header::HOST).and_then(|host| host.to_str().ok());
        let [host, path] = [request.uri().host().or(named).unwrap_or_default(), request.uri().path()]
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

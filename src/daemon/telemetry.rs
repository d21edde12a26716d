//! Sets up a process's own logs, and the export of traces over OTLP.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use opentelemetry::trace::TracerProvider;
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider};
use porthole_config::settings::{LogFormat, Settings};
use porthole_runtime::tls;
use porthole_wire::Role;
use tokio::runtime::Handle;
use tracing::Level;
use tracing::subscriber::DefaultGuard;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, Layer, Registry};

const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE_BYTES: usize = 64 << 10;

pub(crate) fn start_logging(format: LogFormat) {
    Registry::default().with(logs(format)).init();
}

/// Enables logging on this thread only, for the time before privileges are dropped. [`start`] cannot run that early,
/// because exporting traces needs a thread.
pub(super) fn log_on_this_thread(format: LogFormat) -> DefaultGuard {
    tracing::subscriber::set_default(Registry::default().with(logs(format)))
}

pub(super) fn start(role: Role, settings: &Settings, client: Option<Client>, runtime: &Handle) -> Result<()> {
    let (telemetry, logs) = (&settings.telemetry, Registry::default().with(logs(settings.telemetry.logs)));
    let (Role::Edge | Role::Gateway, Some(client), Some(url)) = (role, client, &telemetry.traces) else {
        return Ok(logs.try_init()?);
    };
    let exporter =
        SpanExporter::builder().with_http().with_http_client(Exporter { client, runtime: runtime.clone() });
    let exporter = exporter.with_endpoint(url.to_string()).build()?;
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(exporter)
        .with_sampler(Sampler::TraceIdRatioBased(telemetry.trace_percent.fraction()))
        .with_resource(Resource::builder().with_service_name(format!("porthole-{role}")).build())
        .build();
    let spans = tracing_opentelemetry::layer().with_tracer(provider.tracer("porthole"));
    let spans =
        spans.with_location(false).with_threads(false).with_target(false).with_tracked_inactivity(false);
    let spans = spans.with_filter(Targets::new().with_target(porthole_edge::TRACES, Level::TRACE));
    Ok(logs.with(spans).try_init()?)
}

fn logs(format: LogFormat) -> impl Layer<Registry> {
    let filter =
        EnvFilter::try_from_env("PORTHOLE_LOG").unwrap_or_else(|_| EnvFilter::new("error,porthole=info"));
    // With internal errors logged, each line would panic once standard error has been closed.
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    match format {
        LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    }
    .with_filter(filter)
}

type Client = tls::HttpClient<Full<Bytes>>;

/// The HTTP client that posts batches of spans, if traces are exported. Call this before dropping privileges, since
/// it reads the operator's root certificates.
pub(super) fn export_client(settings: &Settings) -> Result<Option<Client>> {
    let roots = settings.telemetry.traces.as_ref().map(|_| tls::roots_with(&settings.gateway.extra_roots));
    Ok(roots.transpose()?.map(tls::client_config).map(tls::http_client))
}

/// Posts batches of spans, running the requests on `runtime`.
#[derive(Debug)]
struct Exporter {
    client: Client,
    runtime: Handle,
}

#[async_trait::async_trait]
impl HttpClient for Exporter {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let client = self.client.clone();
        let post = async move {
            let (head, body) = client.request(request.map(Full::new)).await?.into_parts();
            Ok(Response::from_parts(head, Limited::new(body, MAX_RESPONSE_BYTES).collect().await?.to_bytes()))
        };
        // OpenTelemetry calls this on its own thread, which has no tokio runtime.
        let posted: Result<_, HttpError> =
            self.runtime.spawn(async { tokio::time::timeout(EXPORT_TIMEOUT, post).await? }).await?;
        posted.inspect_err(|error| tracing::warn!(%error, "cannot export traces"))
    }
}

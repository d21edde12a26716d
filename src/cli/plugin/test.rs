//! `porthole plugin test`: runs a plugin on a sample request, with mock secrets, fetches and clock.

use std::collections::HashMap;
use std::future::ready;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context as _, Result, bail};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use bytes::Bytes;
use clap::Args;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, stream};
use http::header::{CONTENT_LENGTH, HOST};
use http::{HeaderMap, HeaderName, Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use porthole_config::document::reword;
use porthole_config::plugin::Setup;
use porthole_config::{HostPattern, Secret};
use porthole_plugin_host::{Body, BoxError, Grant, HostServices, Invocation, Outcome, SEALED_PREFIX};
use serde::Serialize;

use super::local;
use crate::flag_values::{parse_pair, parse_plugin_config};
use crate::output::{Output, escaped};

const PLACEHOLDER: &str = "porthole-placeholder-sample";

#[derive(Args)]
#[command(
    after_help = "Secrets are printed unmasked, so use sample values. The placeholder is porthole-placeholder-sample, and a sealed value is only encoded."
)]
pub(crate) struct Test {
    /// A WebAssembly component, or the name of a shipped plugin
    plugin: PathBuf,
    /// The request's URL
    #[arg(long, default_value = "https://api.example.com/")]
    url: Uri,
    /// The request's method
    #[arg(long, short = 'X', default_value = "GET")]
    method: Method,
    /// Add a header to the request
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE")]
    headers: Vec<String>,
    /// A file with the request's body
    #[arg(long, value_name = "FILE")]
    body: Option<PathBuf>,
    /// The plugin's settings, as in a policy: '{ header = "x-key" }'
    #[arg(long, value_name = "TABLE", value_parser = parse_plugin_config, default_value = "{}")]
    config: serde_json::Map<String, serde_json::Value>,
    /// Give the plugin a sample secret
    #[arg(long = "secret", value_name = "NAME=VALUE", value_parser = parse_pair::<String, String>)]
    secrets: Vec<(String, String)>,
    /// A file with the response body for the plugin's own HTTP requests, which are never really sent
    #[arg(long, value_name = "FILE")]
    fetch_answer: Option<PathBuf>,
    /// The response status for the plugin's own HTTP requests
    #[arg(long, value_name = "STATUS", default_value = "200")]
    fetch_status: StatusCode,
    /// The status of the upstream response that the plugin sees
    #[arg(long, value_name = "STATUS", default_value = "200")]
    status: StatusCode,
    /// Add a header to that response
    #[arg(long = "response-header", value_name = "NAME: VALUE")]
    response_headers: Vec<String>,
    /// A file with that response's body
    #[arg(long, value_name = "FILE")]
    response_body: Option<PathBuf>,
    /// A text message that the client sends, once the request has opened a WebSocket
    #[arg(long = "message", value_name = "TEXT")]
    messages: Vec<String>,
    /// The time that the plugin's clock returns, in RFC 3339
    #[arg(long)]
    time: Option<jiff::Timestamp>,
    /// The visitor's name, as a preview's token would give it
    #[arg(long)]
    visitor: Option<String>,
}

#[derive(Serialize)]
struct Report {
    /// `forward`, `answer` or `refuse`.
    outcome: &'static str,
    reason: Option<String>,
    request: Option<Message>,
    response: Option<Message>,
    /// The WebSocket messages that the upstream gets.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    messages: Vec<String>,
}

#[derive(Serialize)]
struct Message {
    line: String,
    headers: Vec<(String, String)>,
    body: String,
}

struct MockServices {
    secrets: HashMap<String, Secret>,
    fetch_response: Option<(StatusCode, Bytes)>,
    time: Option<SystemTime>,
}

impl Test {
    pub(super) async fn run(self, output: Output) -> Result<ExitCode> {
        crate::daemon::start_logging(Default::default());
        let invocation = Invocation::new(local::load(&read_wasm(&self.plugin)?)?, self.grant()?);
        if let Err(error) = invocation.check().await {
            bail!("the plugin refuses its settings: {}", reword(&error.to_string()));
        }

        let outcome = invocation.on_request(self.request()?).await.context("the plugin failed")?;
        let (outcome, reason, request, response) = match outcome {
            Outcome::Forward(request) => {
                let (head, body) = request.into_parts();
                let request =
                    Message::new(format!("{} {}", head.method, head.uri), &head.headers, body).await?;
                let mut response = self.response()?;
                invocation.on_response(&mut response).await.context("the plugin failed")?;
                (
                    "forward",
                    None,
                    Some(request),
                    Some(response)
                        .filter(|edited| !edited.headers().is_empty() || self.response_body.is_some()),
                )
            }
            Outcome::Answer(answer) => ("answer", None, None, Some(answer)),
            Outcome::Refuse { reason, answer } => ("refuse", Some(reason), None, answer),
        };
        let mut messages = self.messages.clone();
        for text in messages.iter_mut().filter(|_| invocation.filters_messages()) {
            *text = invocation.on_message(text.clone()).await.context("the plugin failed")?;
        }
        let report =
            Report { outcome, reason, request, response: Message::from_response(response).await?, messages };
        output.show(&report, |Report { reason, request, response, messages, .. }| {
            let parts = [
                reason.as_ref().map(|reason| format!("The request is refused: {reason}\n")),
                request.as_ref().map(|request| format!("The upstream gets:\n{request}")),
                response.as_ref().map(|response| format!("The client gets:\n{response}")),
            ];
            parts
                .into_iter()
                .flatten()
                .chain(
                    messages
                        .iter()
                        .map(|text| format!("The upstream gets the message:\n  | {}\n", escaped(text))),
                )
                .collect::<String>()
        })?;
        Ok(if report.reason.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }

    fn grant(&self) -> Result<Grant> {
        let config = self.config.clone();
        let setup = Setup { plugin: "sample".parse()?, digest: None, secrets: Default::default(), config };
        let names: Vec<_> = self.secrets.iter().map(|(name, _)| name.clone()).collect();
        let secrets = self.secrets.iter().map(|(name, value)| (name.clone(), Secret::new(value.clone())));
        let fetch_body = self.fetch_answer.as_deref().map(local::read).transpose()?;
        let services = MockServices {
            secrets: secrets.collect(),
            fetch_response: fetch_body.map(|body| (self.fetch_status, body.into())),
            time: self.time.map(|time| SystemTime::UNIX_EPOCH + time.as_duration().unsigned_abs()),
        };
        Ok(Grant {
            secret_names: names.clone().into(),
            writable: names,
            fetch: vec![HostPattern::Any],
            placeholder: Some(PLACEHOLDER.into()),
            sandbox: "sample".into(),
            visitor: self.visitor.clone(),
            services: Arc::new(services),
            ..Grant::new(&setup)
        })
    }

    fn request(&self) -> Result<Request<Body>> {
        let (host, target) =
            self.url.authority().zip(self.url.path_and_query()).context("--url needs a scheme and a host")?;
        let mut request =
            Request::builder().method(&self.method).uri(target.clone()).header(HOST, host.as_str());
        request.headers_mut().into_iter().try_for_each(|headers| add_headers(headers, &self.headers))?;
        let body = self.body.as_deref().map(local::read).transpose()?;
        request = body.iter().fold(request, |request, body| request.header(CONTENT_LENGTH, body.len()));
        Ok(request.body(Full::from(body.unwrap_or_default()).map_err(BoxError::from).boxed_unsync())?)
    }

    fn response(&self) -> Result<Response<Body>> {
        let body = self.response_body.as_deref().map(local::read).transpose()?.unwrap_or_default();
        // In pieces, as from a network, so that the plugin gets no more of a long body than it would in the gateway.
        let frames =
            Vec::from_iter(body.chunks(16 << 10).map(|chunk| Ok(Frame::data(Bytes::copy_from_slice(chunk)))));
        let body = if frames.is_empty() {
            Body::default()
        } else {
            BodyExt::boxed_unsync(StreamBody::new(stream::iter(frames)))
        };
        let mut response = Response::builder().status(self.status).body(body)?;
        add_headers(response.headers_mut(), &self.response_headers).map(|()| response)
    }
}

fn add_headers(headers: &mut HeaderMap, texts: &[String]) -> Result<()> {
    for text in texts {
        let (name, value) = text.split_once(':').with_context(|| format!("write {text:?} as NAME: VALUE"))?;
        headers.try_append(name.parse::<HeaderName>()?, value.trim().parse()?)?;
    }
    Ok(())
}

fn read_wasm(plugin: &Path) -> Result<Vec<u8>> {
    let shipped = plugin.to_str().and_then(porthole_plugin_host::shipped).filter(|_| !plugin.is_file());
    shipped.map_or_else(|| local::read(plugin), |wasm| Ok(wasm.into()))
}

impl HostServices for MockServices {
    fn secret(&self, name: &str) -> Option<Secret> {
        self.secrets.secret(name)
    }

    fn store(&self, name: &str, value: Secret) -> BoxFuture<'_, Result<(), String>> {
        eprintln!("The plugin stores the secret {name:?}: {:?}", value.expose());
        ready(Ok(())).boxed()
    }

    fn fetch(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Bytes>, String>> {
        let body = String::from_utf8_lossy(request.body());
        eprintln!("The plugin calls: {} {} {body:?}", request.method(), request.uri());
        let build = |(status, body): (StatusCode, Bytes)| Response::builder().status(status).body(body).ok();
        let response = self.fetch_response.clone().and_then(build);
        ready(response.ok_or("give that request a response with --fetch-answer".into())).boxed()
    }

    /// Not encrypted, so that a sample placeholder can be written by hand.
    fn seal(&self, value: &Secret) -> Option<String> {
        Some(format!("{SEALED_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(value.expose())))
    }

    fn unseal(&self, placeholder: &str) -> Option<Secret> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(placeholder.strip_prefix(SEALED_PREFIX)?).ok()?;
        String::from_utf8(bytes).ok().map(Secret::new)
    }

    fn now(&self) -> SystemTime {
        self.time.unwrap_or_else(SystemTime::now)
    }
}

impl Message {
    async fn new(line: String, headers: &HeaderMap, body: Body) -> Result<Self> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let headers =
            headers.iter().map(|(name, value)| (name.to_string(), text(value.as_bytes()))).collect();
        let body = body.collect().await.map_err(anyhow::Error::from_boxed)?.to_bytes();
        Ok(Self { line, headers, body: text(&body) })
    }

    async fn from_response(response: Option<Response<Body>>) -> Result<Option<Self>> {
        let Some((head, body)) = response.map(Response::into_parts) else { return Ok(None) };
        Self::new(head.status.to_string(), &head.headers, body).await.map(Some)
    }
}

impl std::fmt::Display for Message {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(formatter, "  {}", self.line)?;
        self.headers.iter().try_for_each(|(name, value)| writeln!(formatter, "  {name}: {value}"))?;
        self.body.lines().try_for_each(|line| writeln!(formatter, "  | {}", escaped(line)))
    }
}

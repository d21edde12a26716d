//! `porthole plugin test`

use std::collections::HashMap;
use std::future::ready;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context as _, Result, anyhow};
use bytes::Bytes;
use clap::Args;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::{CONTENT_LENGTH, HOST};
use http::{HeaderMap, Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full};
use porthole_config::document::reword;
use porthole_config::plugin::Setup;
use porthole_config::{HostPattern, Secret};
use porthole_plugin_host::{Body, BoxError, Exchange, Grant, HostServices, Outcome};
use serde::Serialize;

use crate::cli::output::Output;
use crate::cli::values::pair;

const PLACEHOLDER: &str = "porthole-placeholder-sample";

#[derive(Args)]
#[command(
    after_help = "Secrets are printed as they are, so use samples. The guest's placeholder is porthole-placeholder-sample."
)]
pub(in crate::cli) struct Trial {
    /// A wasm component, or the name of a shipped plugin
    plugin: PathBuf,
    #[arg(long, default_value = "https://api.example.com/")]
    url: Uri,
    #[arg(long, short = 'X', default_value = "GET")]
    method: Method,
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE")]
    headers: Vec<String>,
    #[arg(long, value_name = "FILE")]
    body: Option<PathBuf>,
    /// As in a policy: '{ header = "x-key" }'
    #[arg(long, value_name = "TABLE", value_parser = super::config, default_value = "{}")]
    config: serde_json::Map<String, serde_json::Value>,
    /// The plugin's name for a secret, and a sample value
    #[arg(long = "secret", value_name = "NAME=VALUE", value_parser = pair::<String, String>)]
    secrets: Vec<(String, String)>,
    /// Answer each of the plugin's own calls with this body; none leaves the machine
    #[arg(long, value_name = "FILE")]
    fetch_answer: Option<PathBuf>,
    /// The status of those answers
    #[arg(long, value_name = "STATUS", default_value = "200")]
    fetch_status: StatusCode,
    /// Show the plugin an answer with this status
    #[arg(long, value_name = "STATUS", default_value = "200")]
    status: StatusCode,
    /// What its clock says, in RFC 3339
    #[arg(long)]
    time: Option<jiff::Timestamp>,
    /// Whom a preview's token is for
    #[arg(long)]
    visitor: Option<String>,
}

#[derive(Serialize)]
struct Shown {
    /// `forward`, `answer` or `refuse`.
    outcome: &'static str,
    reason: Option<String>,
    request: Option<Message>,
    response: Option<Message>,
}

#[derive(Serialize)]
struct Message {
    line: String,
    headers: Vec<(String, String)>,
    body: String,
}

struct Samples {
    secrets: HashMap<String, Secret>,
    fetched: Option<(StatusCode, Bytes)>,
    time: Option<SystemTime>,
}

impl Trial {
    pub(super) async fn run(self, output: Output) -> Result<ExitCode> {
        crate::daemon::start_logging(Default::default());
        let exchange = Exchange::new(super::load(&wasm(&self.plugin)?)?, self.grant()?);
        exchange
            .check()
            .await
            .map_err(|error| anyhow!("the plugin refuses its settings: {}", reword(&error.to_string())))?;

        let shown = match exchange.on_request(self.request()?).await.context("the plugin failed")? {
            Outcome::Forward(request) => {
                let (head, body) = request.into_parts();
                let request =
                    Message::new(format!("{} {}", head.method, head.uri), &head.headers, body).await?;
                let mut response = Response::builder().status(self.status).body(Body::default())?;
                exchange.on_response(&mut response).await.context("the plugin failed")?;
                let response =
                    Message::of_answer(Some(response).filter(|response| !response.headers().is_empty()))
                        .await?;
                Shown { outcome: "forward", reason: None, request: Some(request), response }
            }
            Outcome::Answer(answer) => Shown {
                outcome: "answer",
                reason: None,
                request: None,
                response: Message::of_answer(Some(answer)).await?,
            },
            Outcome::Refuse { reason, answer } => Shown {
                outcome: "refuse",
                reason: Some(reason),
                request: None,
                response: Message::of_answer(answer).await?,
            },
        };
        output.show(&shown, |Shown { reason, request, response, .. }| {
            let parts = [
                reason.as_ref().map(|reason| format!("It is refused: {reason}\n")),
                request.as_ref().map(|request| format!("The upstream gets:\n{request}")),
                response.as_ref().map(|response| format!("The client gets:\n{response}")),
            ];
            parts.into_iter().flatten().collect::<String>()
        })?;
        Ok(if shown.reason.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }

    fn grant(&self) -> Result<Grant> {
        let setup = Setup {
            plugin: "sample".parse()?,
            digest: None,
            secrets: Default::default(),
            config: self.config.clone(),
        };
        let names: Vec<_> = self.secrets.iter().map(|(name, _)| name.clone()).collect();
        let samples = Samples {
            secrets: self
                .secrets
                .iter()
                .map(|(name, value)| (name.clone(), Secret::new(value.clone())))
                .collect(),
            fetched: self
                .fetch_answer
                .as_deref()
                .map(super::read)
                .transpose()?
                .map(|body| (self.fetch_status, body.into())),
            time: self.time.map(|time| SystemTime::UNIX_EPOCH + time.as_duration().unsigned_abs()),
        };
        Ok(Grant {
            secret_names: names.clone(),
            writable: names,
            fetch: vec![HostPattern::Any],
            placeholder: Some(PLACEHOLDER.into()),
            sandbox: "sample".into(),
            visitor: self.visitor.clone(),
            services: Arc::new(samples),
            ..Grant::new(&setup)
        })
    }

    fn request(&self) -> Result<Request<Body>> {
        let (host, target) =
            self.url.authority().zip(self.url.path_and_query()).context("--url needs a scheme and a host")?;
        let mut request =
            Request::builder().method(&self.method).uri(target.clone()).header(HOST, host.as_str());
        for header in &self.headers {
            let (name, value) =
                header.split_once(':').with_context(|| format!("write {header:?} as NAME: VALUE"))?;
            request = request.header(name, value.trim());
        }
        let body = self.body.as_deref().map(super::read).transpose()?;
        request = body.iter().fold(request, |request, body| request.header(CONTENT_LENGTH, body.len()));
        Ok(request.body(Full::from(body.unwrap_or_default()).map_err(BoxError::from).boxed_unsync())?)
    }
}

fn wasm(plugin: &Path) -> Result<Vec<u8>> {
    let shipped = plugin.to_str().and_then(porthole_plugin_host::shipped).filter(|_| !plugin.is_file());
    shipped.map_or_else(|| super::read(plugin), |wasm| Ok(wasm.into()))
}

impl HostServices for Samples {
    fn secret(&self, name: &str) -> Option<Secret> {
        self.secrets.secret(name)
    }

    fn store(&self, name: &str, value: Secret) -> BoxFuture<'_, Result<(), String>> {
        eprintln!("The plugin stores the secret {name:?}: {:?}", value.expose());
        ready(Ok(())).boxed()
    }

    fn fetch(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Bytes>, String>> {
        eprintln!(
            "The plugin calls: {} {} {:?}",
            request.method(),
            request.uri(),
            String::from_utf8_lossy(request.body())
        );
        let answer = self
            .fetched
            .clone()
            .and_then(|(status, body)| Response::builder().status(status).body(body).ok());
        ready(answer.ok_or("give that call an answer with --fetch-answer".into())).boxed()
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
        Ok(Self {
            line,
            headers,
            body: text(&body.collect().await.map_err(anyhow::Error::from_boxed)?.to_bytes()),
        })
    }

    async fn of_answer(answer: Option<Response<Body>>) -> Result<Option<Self>> {
        let Some((head, body)) = answer.map(Response::into_parts) else { return Ok(None) };
        Self::new(head.status.to_string(), &head.headers, body).await.map(Some)
    }
}

impl std::fmt::Display for Message {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(formatter, "  {}", self.line)?;
        self.headers.iter().try_for_each(|(name, value)| writeln!(formatter, "  {name}: {value}"))?;
        self.body.lines().try_for_each(|line| writeln!(formatter, "  | {}", line.escape_debug()))
    }
}

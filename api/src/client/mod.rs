//! A client of the HTTP API.

mod files;
mod programs;

use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::request::Builder;
use http::{Method, Request, Response, Uri};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use porthole_config::address::is_this_machine;
use porthole_config::{Name, Secret};
use porthole_runtime::{StateDir, tls};
use porthole_wire::Role;
use rustls::RootCertStore;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::io::ReaderStream;

pub use self::files::{Contents, GuestPath};
pub use self::programs::{BROKEN, Output, Running};
use crate::json_stream::JsonStream;
use crate::model::{
    Applied, BackupQuery, PluginInfo, Problem, RECOVERABLE_HEADER, RECOVERY_KEY_HEADER, RestoreQuery,
    Restored, TENANT_HEADER,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

type Body = UnsyncBoxBody<Bytes, io::Error>;

/// A refusal or failure that the API has reported.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.detail)]
struct ApiError(Problem);

pub fn is_not_found(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|ApiError(problem)| problem.status == 404)
}

#[derive(Clone)]
pub struct Client {
    url: String,
    key: Secret,
    tenant: Option<Name>,
    http: tls::HttpClient<Body>,
}

impl Client {
    /// `roots` are PEM files to trust in addition to the system's roots.
    pub fn remote(url: &str, key: Secret, roots: &[PathBuf]) -> Result<Self> {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        connector.enforce_http(false);
        let roots = match url.parse::<Uri>().ok().as_ref().and_then(Uri::scheme_str) {
            // Reading the system's roots is slow.
            Some("http") => RootCertStore::empty(),
            Some("https") => tls::roots_with(roots)?,
            _ => bail!("{url:?} is not a URL such as http://127.0.0.1:7070"),
        };
        let tls = HttpsConnectorBuilder::new().with_tls_config(tls::client_config(roots));
        let connector = tls.https_or_http().enable_http1().wrap_connector(connector);
        let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(connector);
        Ok(Self { url: url.trim_end_matches('/').to_owned(), key, tenant: None, http })
    }

    pub fn in_tenant(self, tenant: Option<Name>) -> Self {
        Self { tenant, ..self }
    }

    pub fn credentials(&self) -> (&str, &Secret) {
        (&self.url, &self.key)
    }

    /// Finds the API and its key in a state folder.
    pub fn local(state: &StateDir) -> Result<Self> {
        let folder = state.root().display();
        let read = |path, when_missing: String| {
            fs::read_to_string(path).map(|text| text.trim().to_owned()).map_err(|error| match error.kind() {
                ErrorKind::NotFound => anyhow!(when_missing),
                _ => anyhow!("cannot read the API key in {folder} ({error}): use sudo, or set PORTHOLE_URL and PORTHOLE_API_KEY"),
            })
        };
        let no_url = match state.of(Role::Tunnel).exists() {
            true => format!(
                "no control has run in {folder}: set PORTHOLE_URL and PORTHOLE_API_KEY, or use a machine that has one"
            ),
            false => format!("Porthole has not run in {folder}: start `porthole up`, or set PORTHOLE_DIR"),
        };
        let no_key = format!("{folder} has no API key: `porthole reload` or `porthole up` makes a new one");
        let (url, key) = (read(state.api_url(), no_url)?, read(state.api_key(), no_key)?);
        Self::remote(&url, Secret::new(key), &[state.api_root()])
    }

    pub fn with_key(self, key: Option<Secret>) -> Self {
        Self { key: key.unwrap_or(self.key), ..self }
    }

    /// Whether the API, and so presumably the edge, is on this machine.
    pub fn is_local(&self) -> bool {
        let url = self.url.parse::<Uri>();
        url.is_ok_and(|url| url.host().is_some_and(|host| is_this_machine(host.trim_matches(['[', ']']))))
    }

    /// Sends a request with no body. An error response becomes an error with the API's own message.
    pub async fn call<T: DeserializeOwned>(&self, method: Method, path: &str) -> Result<T> {
        parse(self.request(method, path, full_body(Vec::new())).await?).await
    }

    pub async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        parse(self.request(method, path, full_body(serde_json::to_vec(body)?)).await?).await
    }

    pub async fn add_plugin(&self, name: &Name, wasm: Vec<u8>) -> Result<Applied<PluginInfo>> {
        parse(self.request(Method::PUT, &format!("/v1/plugins/{name}"), full_body(wasm)).await?).await
    }

    /// Returns whether the backup can be restored without this installation.
    pub async fn back_up(&self, query: &BackupQuery, mut file: impl io::Write) -> Result<bool> {
        let path = format!("/v1/backup?{}", serde_urlencoded::to_string(query)?);
        let head = Request::builder().method(Method::GET);
        let (head, body) = self.exchange(head, &path, full_body(Vec::new())).await?.into_parts();
        let mut chunks = body.into_data_stream();
        while let Some(chunk) = chunks.next().await {
            file.write_all(&chunk.context("the connection to the API broke")?)?;
        }
        Ok(head.headers.get(RECOVERABLE_HEADER).is_none_or(|value| value == "true"))
    }

    pub async fn restore(
        &self,
        query: &RestoreQuery,
        file: fs::File,
        recovery_keys: &Secret,
    ) -> Result<Applied<Restored>> {
        let path = format!("/v1/backup?{}", serde_urlencoded::to_string(query)?);
        let body = streamed_body(ReaderStream::new(tokio::fs::File::from_std(file)));
        let mut head = Request::builder().method(Method::PUT);
        if !recovery_keys.expose().is_empty() {
            head = head.header(RECOVERY_KEY_HEADER, recovery_keys.expose());
        }
        parse(self.exchange(head, &path, body).await?.into_body()).await
    }

    /// Streams a response that has one JSON value on each line.
    pub async fn read_lines<T: DeserializeOwned, Q: Serialize>(
        &self,
        path: &str,
        query: &Q,
    ) -> Result<impl Stream<Item = Result<T>> + use<T, Q>> {
        let path = format!("{path}?{}", serde_urlencoded::to_string(query)?);
        let lines = JsonStream::new(self.request(Method::GET, &path, full_body(Vec::new())).await?);
        Ok(futures_util::stream::try_unfold(lines, async |mut lines| {
            let entry = lines.next().await.ok().context("the connection to the API broke")?;
            Ok(entry.map(|entry| (entry, lines)))
        }))
    }

    async fn request(&self, method: Method, path: &str, body: Body) -> Result<Incoming> {
        self.exchange(Request::builder().method(method), path, body).await.map(Response::into_body)
    }

    async fn exchange(&self, mut head: Builder, path: &str, body: Body) -> Result<Response<Incoming>> {
        if let Some(tenant) = &self.tenant {
            head = head.header(TENANT_HEADER, tenant.as_str());
        }
        let request = head
            .uri(format!("{}{path}", self.url))
            .header(AUTHORIZATION, format!("Bearer {}", self.key.expose()))
            .header(CONTENT_TYPE, "application/json")
            .body(body)?;
        let response = self.http.request(request).await.map_err(|error| {
            let error = anyhow::Error::new(error);
            let cause = error.root_cause().to_string();
            if error.chain().any(|cause| cause.downcast_ref().is_some_and(hyper::Error::is_user)) {
                return anyhow!("cannot read what was to be sent: {cause}");
            }
            let advice = if cause.contains("certificate") {
                "set PORTHOLE_CA to a file of what `porthole ca` prints there"
            } else if cause.contains("HTTP version") || cause.contains("corrupt message") {
                "the API speaks https unless it is on loopback, and then http"
            } else {
                "is `porthole up` running?"
            };
            anyhow!("no answer from {} ({cause}); {advice}", self.url)
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        match parse::<Problem>(response.into_body()).await {
            Ok(problem) if problem.code == "unauthorized" => {
                bail!("{} does not accept this API key", self.url)
            }
            Ok(problem) => bail!(ApiError(problem)),
            Err(_) => bail!("{} answered {status}; is that Porthole's API?", self.url),
        }
    }
}

fn full_body(bytes: Vec<u8>) -> Body {
    Full::from(bytes).map_err(|never| match never {}).boxed_unsync()
}

fn streamed_body(chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(chunks.map(|chunk| chunk.map(Frame::data))).boxed_unsync()
}

async fn parse<T: DeserializeOwned>(body: Incoming) -> Result<T> {
    serde_json::from_slice(&body.collect().await?.to_bytes()).context("cannot parse the API's response")
}

//! Calls a VMM's API. A guest may have taken the VMM over, so replies are bounded in size and time.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, HOST};
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::UnixStream;

const MAX_REPLY_BYTES: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(30);
const TIMEOUT_WITH_MEMORY: Duration = Duration::from_secs(600);

pub(super) struct Call {
    method: Method,
    path: &'static str,
    /// Null for none.
    body: Value,
    timeout: Duration,
}

/// The VMM's own answer, as opposed to its silence or its end.
#[derive(Debug, thiserror::Error)]
#[error("{0}: {1}")]
pub(super) struct Declined(StatusCode, String);

impl Call {
    pub(super) fn new(method: Method, path: &'static str, body: Value) -> Self {
        Self { method, path, body, timeout: TIMEOUT }
    }

    /// For one that takes as long as the VM's memory is large.
    pub(super) fn moving_memory(self) -> Self {
        Self { timeout: TIMEOUT_WITH_MEMORY, ..self }
    }

    pub(super) async fn send(self, socket: &Path) -> Result<Value> {
        let reply = tokio::time::timeout(self.timeout, self.exchange(socket))
            .await
            .unwrap_or_else(|late| Err(late.into()));
        reply.with_context(|| format!("the VMM did not carry out {} {}", self.method, self.path))
    }

    async fn exchange(&self, socket: &Path) -> Result<Value> {
        let mut request = Request::builder()
            .method(&self.method)
            .uri(self.path)
            .header(HOST, "localhost")
            .header(ACCEPT, "application/json");
        let mut body = Bytes::new();
        if !self.body.is_null() {
            (request, body) =
                (request.header(CONTENT_TYPE, "application/json"), self.body.to_string().into());
        }
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(UnixStream::connect(socket).await?)).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request.body(Full::new(body))?).await?.into_parts();
        let body = Limited::new(body, MAX_REPLY_BYTES)
            .collect()
            .await
            .map_err(anyhow::Error::from_boxed)?
            .to_bytes();
        ensure!(
            head.status.is_success(),
            Declined(head.status, porthole_wire::helper::printable(&String::from_utf8_lossy(&body)))
        );
        Ok(serde_json::from_slice(&body).unwrap_or_default())
    }
}

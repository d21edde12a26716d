//! An HTTP client for a VMM's API socket. The VMM may be compromised, so responses are bounded in size and
//! time.

use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, HOST};
use http::{Method, Request};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::UnixStream;

use crate::error::{Context, Error, ErrorKind, Result, with_timeout};

const MAX_REPLY_BYTES: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(30);
const LONG_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Call {
    method: Method,
    path: &'static str,
    /// `Null` means that the request has no body.
    body: Value,
    timeout: Duration,
}

impl Call {
    pub(super) fn new(method: Method, path: &'static str, body: Value) -> Self {
        Self { method, path, body, timeout: TIMEOUT }
    }

    pub(super) fn put(path: &'static str, body: Value) -> Self {
        Self::new(Method::PUT, path, body)
    }

    /// Extends the timeout, for a call that reads or writes the VM's whole memory.
    pub(super) fn with_long_timeout(self) -> Self {
        Self { timeout: LONG_TIMEOUT, ..self }
    }

    pub(super) async fn send(self, socket: &Path) -> Result<Value> {
        let reply = with_timeout(self.timeout, self.exchange(socket)).await;
        reply.with_context(|| format!("the VMM did not carry out {} {}", self.method, self.path))
    }

    async fn exchange(&self, socket: &Path) -> Result<Value> {
        let mut request = Request::builder().method(&self.method).uri(self.path);
        request = request.header(HOST, "localhost").header(ACCEPT, "application/json");
        let mut body = Bytes::new();
        if !self.body.is_null() {
            (request, body) =
                (request.header(CONTENT_TYPE, "application/json"), self.body.to_string().into());
        }
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(UnixStream::connect(socket).await?)).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request.body(Full::new(body))?).await?.into_parts();
        let body = Limited::new(body, MAX_REPLY_BYTES).collect().await.map_err(io::Error::other)?.to_bytes();
        if !head.status.is_success() {
            let reason = porthole_wire::helper::printable(&String::from_utf8_lossy(&body));
            return Err(Error::new(ErrorKind::VmmRejected, format!("{}: {reason}", head.status)));
        }
        Ok(serde_json::from_slice(&body).unwrap_or_default())
    }
}

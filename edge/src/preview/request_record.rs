//! Adds a request to its sandbox's recent requests, however the request ends.

use std::time::Instant;

use http::request::Parts;
use http::{Method, Response};
use jiff::Timestamp;
use porthole_config::preview::RecentRequest;

use super::access::Grant;
use super::address::PreviewAddress;
use super::directory::Directory;
use crate::proxy::Body;
use crate::proxy::failure::Failure;

const MAX_PATH_BYTES: usize = 256;
const MAX_REASON_BYTES: usize = 512;
const MAX_METHOD_BYTES: usize = 32;
/// nginx's status for a request whose client left before the response.
const CLIENT_CLOSED_REQUEST: u16 = 499;

/// Records the request when dropped.
pub(super) struct RequestRecord<'a> {
    directory: &'a Directory,
    preview: &'a PreviewAddress,
    started: Instant,
    method: Method,
    path: String,
    /// A WebSocket over HTTP/2 opens with 200, and is listed with the app's 101.
    pub(super) is_extended_connect: bool,
    status: u16,
    failure: Option<Failure>,
    /// A visitor who has no grant.
    visitor: Option<String>,
    pub(super) grant: Option<Grant>,
}

impl<'a> RequestRecord<'a> {
    pub(super) fn start(directory: &'a Directory, preview: &'a PreviewAddress, head: &Parts) -> Self {
        let (method, path) = (head.method.clone(), truncated(head.uri.path(), MAX_PATH_BYTES));
        Self {
            directory,
            preview,
            started: Instant::now(),
            method,
            path,
            is_extended_connect: false,
            status: CLIENT_CLOSED_REQUEST,
            failure: None,
            visitor: None,
            grant: None,
        }
    }

    /// Records that the sign-in host has refused `visitor` the page at `path`.
    pub(super) fn refuse_visitor(mut self, visitor: &str, path: &str, failure: Failure) {
        (self.visitor, self.path) = (Some(visitor.into()), truncated(path, MAX_PATH_BYTES));
        self.finish(&Err(failure));
    }

    pub(super) fn finish(mut self, outcome: &Result<Response<Body>, Failure>) {
        (self.status, self.failure) = match outcome {
            Ok(response) if self.is_extended_connect && response.status().is_success() => (101, None),
            Ok(response) => (response.status().as_u16(), response.extensions().get().cloned()),
            Err(failure) => (failure.code.describe().0.as_u16(), Some(failure.clone())),
        };
    }
}

impl Drop for RequestRecord<'_> {
    fn drop(&mut self) {
        let (failure, grant) = (self.failure.take(), self.grant.as_ref());
        let request = RecentRequest {
            time: Timestamp::now(),
            port: self.preview.port,
            method: truncated(self.method.as_str(), MAX_METHOD_BYTES),
            path: std::mem::take(&mut self.path),
            status: self.status,
            duration_ms: self.started.elapsed().as_millis().try_into().unwrap_or(u64::MAX),
            woke: grant.is_some_and(Grant::has_woken),
            visitor: grant
                .and_then(|grant| grant.authorization().visitor())
                .map(str::to_owned)
                .or(self.visitor.take()),
            error: failure.as_ref().map(|failure| failure.code.describe().1.into()),
            reason: failure.map(|failure| truncated(&failure.detail, MAX_REASON_BYTES)),
        };
        match grant {
            Some(grant) => grant.backend().requests.push(request),
            // A refused request loads no cold sandbox.
            None => self
                .directory
                .by_label(&self.preview.label)
                .map_or((), |backend| backend.requests.push(request)),
        }
    }
}

fn truncated(text: &str, bytes: usize) -> String {
    text[..text.floor_char_boundary(bytes)].into()
}

//! A keep-alive pool of HTTP/1.1 and HTTP/2 connections to upstream servers. No pool is shared between sandboxes.

use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};
use std::time::Duration;

use http::{Request, Response};
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use smart_default::SmartDefault;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::Instant;

use super::early_response::DeferredWriteErrors;
use super::exchange::{Exchange, Part};
use super::interrupt::{self, Executor, interruptible};
use super::protocol::{MAX_RESPONSE_HEAD_BYTES, MAX_RESPONSE_HEADERS, Protocol, STREAM_WINDOW};
use super::upload_guard::{self, UploadGuard};
use super::{Body, ReadGate, ResetHandle, Resettable};

const MAX_IDLE: usize = 256;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Servers close idle connections after as little as two seconds, and a request that races the close is lost. A
/// request that cannot be retried therefore takes only a recently used connection.
const IDLE_TIMEOUT_IF_NOT_RETRYABLE: Duration = Duration::from_secs(1);

pub(crate) struct UpstreamConnection<L = ()> {
    /// Whatever the pool's owner needs to know about the connection when reusing it.
    pub(crate) metadata: L,
    sender: Sender,
    exchange: Arc<Exchange>,
    idle_since: Option<Instant>,
    is_reserved: bool,
    is_resettable: bool,
    /// The thread whose runtime drives the connection.
    worker: ThreadId,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

pub(crate) enum SendError {
    /// A pooled connection had gone stale, and the request can safely be retried on a new connection.
    Retry(Box<Request<Body>>),
    /// The client's request body was malformed or incomplete.
    BadBody,
    Failed(hyper::Error),
}

impl<L> UpstreamConnection<L> {
    pub(crate) async fn handshake(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        reset_handle: ResetHandle,
        protocol: Protocol,
        metadata: L,
    ) -> hyper::Result<Self> {
        let sender = match protocol {
            Protocol::Http1 => {
                let (sender, connection) = http1::Builder::new()
                    .preserve_header_case(true)
                    // Browsers accept these malformed headers. hyper forwards them in the standard form, or drops them.
                    .allow_spaces_after_header_name_in_responses(true)
                    .allow_obsolete_multiline_headers_in_responses(true)
                    .ignore_invalid_headers_in_responses(true)
                    .max_headers(MAX_RESPONSE_HEADERS)
                    .max_buf_size(MAX_RESPONSE_HEAD_BYTES)
                    .handshake(TokioIo::new(DeferredWriteErrors::new(ReadGate::new(stream))))
                    .await?;
                tokio::spawn(connection.with_upgrades());
                Sender::Http1(sender)
            }
            Protocol::Http2 => {
                let mut client = http2::Builder::new(Executor);
                let (sender, connection) = client
                    .max_header_list_size(MAX_RESPONSE_HEAD_BYTES as u32)
                    // Flow control applies only to each stream, so that a client that does not read stalls no other
                    // client's stream.
                    .initial_stream_window_size(STREAM_WINDOW)
                    .initial_connection_window_size(i32::MAX.unsigned_abs())
                    .handshake(TokioIo::new(stream))
                    .await?;
                // hyper's connection task polls each upload first, and then spawns a task for the rest of the body.
                // The spawned task inherits the upload's interrupt from this wrapper.
                tokio::spawn(interruptible(connection));
                Sender::Http2(sender)
            }
        };
        let exchange = Exchange::new(reset_handle);
        Ok(Self {
            metadata,
            sender,
            exchange,
            idle_since: None,
            is_reserved: false,
            is_resettable: false,
            worker: thread::current().id(),
        })
    }

    /// A handle that resets the next request sent on this connection, and no later request. Once the response has
    /// begun, a reset also interrupts the task that sent the request.
    pub(crate) fn resettable(&mut self) -> Resettable {
        self.is_resettable = true;
        Resettable::Exchange(self.exchange())
    }

    fn exchange(&self) -> Arc<Exchange> {
        Arc::clone(&self.exchange)
    }

    pub(crate) fn protocol(&self) -> Protocol {
        match self.sender {
            Sender::Http1(_) => Protocol::Http1,
            Sender::Http2(_) => Protocol::Http2,
        }
    }

    pub(crate) fn is_reused(&self) -> bool {
        self.idle_since.is_some()
    }

    /// A second handle to the same connection. `None` for HTTP/1.1, which cannot be shared.
    fn share(&self) -> Option<Self>
    where
        L: Clone,
    {
        let Sender::Http2(sender) = &self.sender else { return None };
        let sender = Sender::Http2(sender.clone());
        Some(Self { metadata: self.metadata.clone(), sender, exchange: self.exchange(), ..*self })
    }

    fn guard_upload(&self, request: &Request<Body>) -> Option<UploadGuard> {
        (!request.body().is_end_stream()).then(|| UploadGuard {
            exchange: self.exchange(),
            is_shared: self.protocol() == Protocol::Http2 && !self.is_reserved,
            cancels_by_disconnecting: self.protocol() == Protocol::Http1,
        })
    }

    fn is_usable(&self, is_retryable: bool) -> bool {
        let (is_open, timeout) = match &self.sender {
            Sender::Http1(sender) if !is_retryable => (sender.is_ready(), IDLE_TIMEOUT_IF_NOT_RETRYABLE),
            Sender::Http1(sender) => (sender.is_ready(), IDLE_TIMEOUT),
            Sender::Http2(sender) => (!sender.is_closed(), IDLE_TIMEOUT),
        };
        is_open && self.idle_since.is_some_and(|since| since.elapsed() < timeout)
    }
}

/// Whether a request may be sent twice: its method is safe, and it has no body.
pub(crate) fn is_retryable(request: &Request<Body>) -> bool {
    request.method().is_safe() && request.body().is_end_stream()
}

#[derive(SmartDefault)]
pub(crate) struct Pool<K, L = ()>(Arc<Mutex<Idle<K, L>>>);

/// Exclusive use of an HTTP/2 connection. Returns the connection to its pool when dropped.
pub(crate) struct Reservation(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|release| release());
    }
}

#[derive(SmartDefault)]
struct Idle<K, L> {
    /// Oldest first. A sandbox has few keys, so a linear search is faster than a hash map.
    connections: Vec<(K, UpstreamConnection<L>)>,
    has_sweeper: bool,
}

impl<K: Eq + Send + 'static, L: Send + 'static> Pool<K, L> {
    /// Takes the most recently used connection for `key`, preferring those that the calling thread drives. Closed and
    /// expired connections met on the way are dropped.
    pub(crate) fn take(&self, key: &K, is_retryable: bool) -> Option<UpstreamConnection<L>> {
        let (mut idle, this_worker) = (self.0.lock(), thread::current().id());
        let mut most_recent = || {
            let connections = &mut idle.connections;
            let has_key = |(own, _): &(K, UpstreamConnection<L>)| own == key;
            let local = connections.iter().rposition(|entry| entry.1.worker == this_worker && has_key(entry));
            let position = local.or_else(|| connections.iter().rposition(has_key))?;
            Some(connections.remove(position).1)
        };
        std::iter::from_fn(&mut most_recent).find(|upstream| upstream.is_usable(is_retryable))
    }

    /// Reserves an HTTP/2 connection for one request, so that resetting the connection aborts no other request. An
    /// HTTP/1.1 connection is exclusive already.
    pub(crate) fn reserve(&self, key: K, upstream: &mut UpstreamConnection<L>) -> Reservation
    where
        K: Sync,
        L: Clone + Sync,
    {
        let Some(shared) = upstream.share() else { return Reservation(None) };
        upstream.is_reserved = true;
        let pool = Arc::downgrade(&self.0);
        Reservation(Some(Box::new(move || pool.upgrade().map_or((), |pool| Self(pool).release(key, shared)))))
    }

    /// Sends a request, and returns the connection to the pool once it is free. The upload keeps a clone of `held`,
    /// because an upload may outlast its response.
    pub(crate) async fn send(
        &self,
        key: K,
        mut upstream: UpstreamConnection<L>,
        request: Request<Body>,
        held: &Arc<impl Send + Sync + 'static>,
    ) -> Result<Response<Incoming>, SendError> {
        let (is_reused, is_resettable) = (upstream.is_reused(), upstream.is_resettable);
        let is_retryable = is_reused && is_retryable(&request);
        let (exchange, guard) = (upstream.exchange(), upstream.guard_upload(&request));
        let (head, body) = request.into_parts();
        let retry_head = is_retryable.then(|| head.clone());
        let body = if body.is_end_stream() {
            body
        } else {
            upload_guard::tracked(body, &exchange, Arc::clone(held))
        };
        let request = Request::from_parts(head, body);

        let outcome = match &mut upstream.sender {
            Sender::Http1(sender) => {
                let outcome = sender.try_send_request(request).await;
                self.release_when_ready(key, upstream);
                outcome
            }
            Sender::Http2(sender) => {
                let sending = sender.try_send_request(request);
                if !upstream.is_reserved {
                    self.put_idle(key, UpstreamConnection { exchange: exchange.sibling(), ..upstream });
                }
                sending.await
            }
        };
        let mut response = outcome.map_err(|mut error| {
            let unsent = error.take_message().filter(|_| is_reused);
            match unsent.or_else(|| retry_head.map(|head| Request::from_parts(head, super::empty()))) {
                Some(request) => SendError::Retry(Box::new(request)),
                None if error.error().is_user() => SendError::BadBody,
                None => SendError::Failed(error.into_error()),
            }
        })?;
        // Register only a resettable request: a plugin makes its own calls in the same task, and those must not
        // replace the registration of the client's request.
        if is_resettable {
            interrupt::register(&exchange, Part::Response);
        }
        if let Some(mut guard) = guard.filter(|_| exchange.has_pending_upload()) {
            guard.cancels_by_disconnecting = false;
            response.extensions_mut().insert(Arc::new(guard));
        }
        Ok(response)
    }

    fn release_when_ready(&self, key: K, mut upstream: UpstreamConnection<L>) {
        // A short response arrives together with its head, so the connection is often free already.
        if matches!(&upstream.sender, Sender::Http1(sender) if sender.is_ready()) {
            return self.release(key, upstream);
        }
        let pool = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            if let Sender::Http1(sender) = &mut upstream.sender
                && sender.ready().await.is_ok()
                && let Some(pool) = pool.upgrade()
            {
                Self(pool).release(key, upstream);
            }
        });
    }

    /// Returns a connection to the pool, under a new exchange so that its last request can no longer reset it.
    fn release(&self, key: K, upstream: UpstreamConnection<L>) {
        if let Some(exchange) = upstream.exchange.release() {
            self.put_idle(key, UpstreamConnection { exchange, ..upstream });
        }
    }

    fn put_idle(&self, key: K, upstream: UpstreamConnection<L>) {
        let mut idle = self.0.lock();
        if idle.connections.len() < MAX_IDLE {
            let idle_since = Some(Instant::now());
            let upstream =
                UpstreamConnection { idle_since, is_reserved: false, is_resettable: false, ..upstream };
            idle.connections.push((key, upstream));
        }
        if !std::mem::replace(&mut idle.has_sweeper, true) {
            tokio::spawn(Self::sweep(Arc::downgrade(&self.0)));
        }
    }

    /// Drops expired and closed connections. Ends when the pool is empty, so that an idle sandbox costs no timer.
    async fn sweep(pool: Weak<Mutex<Idle<K, L>>>) {
        loop {
            tokio::time::sleep(IDLE_TIMEOUT).await;
            let Some(pool) = pool.upgrade() else { return };
            let mut idle = pool.lock();
            idle.connections.retain(|(_, upstream)| upstream.is_usable(true));
            if idle.connections.is_empty() {
                idle.has_sweeper = false;
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests;

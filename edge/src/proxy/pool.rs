//! Connections to upstreams, kept for the next request. Each sandbox has pools of its own.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use http::header::{CONTENT_LENGTH, HOST, HeaderValue, TRANSFER_ENCODING};
use http::uri::Scheme;
use http::{Request, Response, Uri, Version};
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::early::ReadFirst;
use super::exchange::{Exchange, Part};
use super::interrupt::{self, Executor, interruptible};
use super::serve::STREAM_WINDOW;
use super::upload::{self, UploadGuard};
use super::{Body, MAX_HEAD_BYTES, ResetHandle, Resettable};
use crate::proxy::failure::{Code, Failure};

const MAX_IDLE: usize = 256;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Servers close idle connections after as little as two seconds, and a request that crosses the close is lost.
const IDLE_TIMEOUT_IF_UNREPEATABLE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Protocol {
    Http1,
    Http2,
}

impl Protocol {
    pub(crate) fn negotiated(alpn: Option<&[u8]>) -> Self {
        if alpn == Some(b"h2") { Self::Http2 } else { Self::Http1 }
    }

    /// Gives a request this protocol's form. It has had the form of HTTP/1.1, or has been here before.
    pub(crate) fn adapt_request(self, request: &mut Request<Body>, scheme: Scheme) -> Result<(), Failure> {
        if self == Self::Http1 && request.version() == Version::HTTP_11 && request.uri().authority().is_none()
        {
            return Ok(());
        }
        let mut target = std::mem::take(request.uri_mut()).into_parts();
        let (has_body, headers) = (!request.body().is_end_stream(), request.headers_mut());
        let authority = target.authority.take();
        target.scheme = None;
        if self == Self::Http2 {
            let host = headers.remove(HOST).and_then(|host| host.as_bytes().try_into().ok());
            (target.scheme, target.authority) = (Some(scheme), host.or(authority));
            headers.remove(TRANSFER_ENCODING);
        } else if let (Some(authority), false) = (authority, headers.contains_key(HOST)) {
            headers.extend(HeaderValue::from_str(authority.as_str()).ok().map(|host| (HOST, host)));
            if has_body && !headers.contains_key(CONTENT_LENGTH) {
                headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
        }
        *request.version_mut() = if self == Self::Http2 { Version::HTTP_2 } else { Version::HTTP_11 };
        *request.uri_mut() = Uri::from_parts(target)
            .map_err(|_| Code::BadRequest.because("The request's target is malformed."))?;
        Ok(())
    }
}

pub(crate) struct UpstreamConnection<L = ()> {
    /// What its owner needs to know of it when it is used again.
    pub(crate) metadata: L,
    sender: Sender,
    exchange: Arc<Exchange>,
    idle_since: Option<Instant>,
    is_reserved: bool,
    is_cuttable: bool,
    /// The thread that carries it.
    home: ThreadId,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

pub(crate) enum SendError {
    /// A kept connection had gone stale, and this request can safely go out on a new one.
    Retry(Box<Request<Body>>),
    /// The fault is the client's.
    BadBody,
    Failed(hyper::Error),
}

impl<L> UpstreamConnection<L> {
    pub(crate) async fn handshake(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        cord: ResetHandle,
        protocol: Protocol,
        metadata: L,
    ) -> hyper::Result<Self> {
        let sender = match protocol {
            Protocol::Http1 => {
                let (sender, connection) = http1::Builder::new()
                    .preserve_header_case(true)
                    // Browsers take these, and they go on in the strict form.
                    .allow_spaces_after_header_name_in_responses(true)
                    .allow_obsolete_multiline_headers_in_responses(true)
                    .max_buf_size(MAX_HEAD_BYTES)
                    .handshake(TokioIo::new(ReadFirst::new(stream)))
                    .await?;
                tokio::spawn(connection.with_upgrades());
                Sender::Http1(sender)
            }
            Protocol::Http2 => {
                let mut client = http2::Builder::new(Executor);
                let (sender, connection) = client
                    .max_header_list_size(MAX_HEAD_BYTES as u32)
                    // Only streams are held back, so that those whose clients do not read stall no others.
                    .initial_stream_window_size(STREAM_WINDOW)
                    .initial_connection_window_size(i32::MAX.unsigned_abs())
                    .handshake(TokioIo::new(stream))
                    .await?;
                // It polls each upload first, and then spawns the task that carries the rest.
                tokio::spawn(interruptible(connection));
                Sender::Http2(sender)
            }
        };
        let exchange = Exchange::on(cord);
        Ok(Self {
            metadata,
            sender,
            exchange,
            idle_since: None,
            is_reserved: false,
            is_cuttable: false,
            home: thread::current().id(),
        })
    }

    /// Cuts the next request to be sent, and no later one. Once that has its response, a cut also interrupts the
    /// task that has sent it.
    pub(crate) fn resettable(&mut self) -> Resettable {
        self.is_cuttable = true;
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

    /// A second way to the same connection, which only HTTP/2 allows.
    fn twin(&self) -> Option<Self>
    where
        L: Clone,
    {
        let Sender::Http2(sender) = &self.sender else { return None };
        Some(Self {
            metadata: self.metadata.clone(),
            sender: Sender::Http2(sender.clone()),
            exchange: self.exchange(),
            ..*self
        })
    }

    fn guard_upload(&self, request: &Request<Body>) -> Option<UploadGuard> {
        (!request.body().is_end_stream()).then(|| UploadGuard {
            exchange: self.exchange(),
            is_shared: self.protocol() == Protocol::Http2 && !self.is_reserved,
            cancels_by_disconnecting: self.protocol() == Protocol::Http1,
        })
    }

    fn is_usable(&self, is_repeatable: bool) -> bool {
        let (is_open, timeout) = match &self.sender {
            Sender::Http1(sender) if !is_repeatable => (sender.is_ready(), IDLE_TIMEOUT_IF_UNREPEATABLE),
            Sender::Http1(sender) => (sender.is_ready(), IDLE_TIMEOUT),
            Sender::Http2(sender) => (!sender.is_closed(), IDLE_TIMEOUT),
        };
        is_open && self.idle_since.is_some_and(|since| since.elapsed() < timeout)
    }
}

pub(crate) fn is_repeatable(request: &Request<Body>) -> bool {
    request.method().is_safe() && request.body().is_end_stream()
}

pub(crate) struct Pool<K, L = ()>(Arc<Mutex<Idle<K, L>>>);

/// Dropping it gives the connection back.
pub(crate) struct Reservation(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|give_back| give_back());
    }
}

struct Idle<K, L> {
    /// The latest comes last. There are few keys, so a search beats a hash.
    connections: Vec<(K, UpstreamConnection<L>)>,
    is_swept: bool,
}

impl<K, L> Default for Pool<K, L> {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Idle { connections: Vec::new(), is_swept: false })))
    }
}

impl<K: Eq + Send + 'static, L: Send + 'static> Pool<K, L> {
    pub(crate) fn take(&self, key: &K, request: &Request<Body>) -> Option<UpstreamConnection<L>> {
        self.take_for(key, is_repeatable(request))
    }

    pub(crate) fn take_for(&self, key: &K, is_repeatable: bool) -> Option<UpstreamConnection<L>> {
        let (mut idle, here) = (self.lock(), thread::current().id());
        let mut latest = || {
            let near =
                idle.connections.iter().rposition(|(own, upstream)| upstream.home == here && own == key);
            let position = near.or_else(|| idle.connections.iter().rposition(|(own, _)| own == key))?;
            Some(idle.connections.remove(position).1)
        };
        std::iter::from_fn(&mut latest).find(|upstream| upstream.is_usable(is_repeatable))
    }

    /// Keeps a connection of HTTP/2 to one request, as one of HTTP/1.1 is anyway, so that cutting it
    /// cuts no other.
    pub(crate) fn reserve(&self, key: K, upstream: &mut UpstreamConnection<L>) -> Reservation
    where
        K: Sync,
        L: Clone + Sync,
    {
        let Some(twin) = upstream.twin() else { return Reservation(None) };
        upstream.is_reserved = true;
        let pool = Arc::downgrade(&self.0);
        Reservation(Some(Box::new(move || pool.upgrade().map_or((), |pool| Self(pool).release(key, twin)))))
    }

    /// Sends a request, and keeps the connection once it is free again. An upload may outlast its answer,
    /// and so holds `held` too.
    pub(crate) async fn send(
        &self,
        key: K,
        mut upstream: UpstreamConnection<L>,
        request: Request<Body>,
        held: &Arc<impl Send + Sync + 'static>,
    ) -> Result<Response<Incoming>, SendError> {
        let (was_kept, is_cuttable) = (upstream.idle_since.is_some(), upstream.is_cuttable);
        let is_repeatable = was_kept && is_repeatable(&request);
        let (exchange, guard) = (upstream.exchange(), upstream.guard_upload(&request));
        let (head, body) = request.into_parts();
        let spare = is_repeatable.then(|| head.clone());
        let body =
            if body.is_end_stream() { body } else { upload::tracked(body, &exchange, Arc::clone(held)) };
        let request = Request::from_parts(head, body);

        let outcome = match &mut upstream.sender {
            Sender::Http1(sender) => {
                let outcome = sender.try_send_request(request).await;
                self.keep_once_free(key, upstream);
                outcome
            }
            Sender::Http2(sender) => {
                let sending = sender.try_send_request(request);
                if !upstream.is_reserved {
                    self.keep(key, UpstreamConnection { exchange: exchange.beside(), ..upstream });
                }
                sending.await
            }
        };
        let mut response = outcome.map_err(|mut error| {
            let unsent = error.take_message().filter(|_| was_kept);
            match unsent.or_else(|| spare.map(|head| Request::from_parts(head, super::empty()))) {
                Some(request) => SendError::Retry(Box::new(request)),
                None if error.error().is_user() => SendError::BadBody,
                None => SendError::Failed(error.into_error()),
            }
        })?;
        // A plugin's own call is made in the same task, and must not take the place of the client's request.
        if is_cuttable {
            interrupt::register(&exchange, Part::Response);
        }
        if let Some(mut guard) = guard.filter(|_| exchange.has_upload_left()) {
            guard.cancels_by_disconnecting = false;
            response.extensions_mut().insert(Arc::new(guard));
        }
        Ok(response)
    }

    fn keep_once_free(&self, key: K, mut upstream: UpstreamConnection<L>) {
        // A short answer has come whole with its head.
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

    /// Takes the connection from its exchange, which can then no longer cut it.
    fn release(&self, key: K, upstream: UpstreamConnection<L>) {
        if let Some(exchange) = upstream.exchange.release() {
            self.keep(key, UpstreamConnection { exchange, ..upstream });
        }
    }

    fn keep(&self, key: K, upstream: UpstreamConnection<L>) {
        let mut idle = self.lock();
        if idle.connections.len() < MAX_IDLE {
            idle.connections.push((
                key,
                UpstreamConnection {
                    idle_since: Some(Instant::now()),
                    is_reserved: false,
                    is_cuttable: false,
                    ..upstream
                },
            ));
        }
        if !std::mem::replace(&mut idle.is_swept, true) {
            tokio::spawn(Self::sweep(Arc::downgrade(&self.0)));
        }
    }

    /// Runs only while there is something to sweep, so that an idle sandbox costs no timer.
    async fn sweep(pool: Weak<Mutex<Idle<K, L>>>) {
        loop {
            tokio::time::sleep(IDLE_TIMEOUT).await;
            let Some(pool) = pool.upgrade().map(Self) else { return };
            let mut idle = pool.lock();
            idle.connections.retain(|(_, upstream)| upstream.is_usable(true));
            if idle.connections.is_empty() {
                idle.is_swept = false;
                return;
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Idle<K, L>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

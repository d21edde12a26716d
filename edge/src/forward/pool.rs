//! Connections to upstreams, kept for the next request. Each sandbox has pools of its own.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use http::{Request, Response};
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};

use super::early::ReadFirst;
use super::{Body, Cord, MAX_HEAD_BYTES};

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
}

pub(crate) struct Upstream<L = ()> {
    /// What its owner needs to know of it when it is used again.
    pub(crate) label: L,
    sender: Sender,
    cord: Cord,
    idle_since: Option<Instant>,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

pub(crate) enum Unanswered {
    /// A kept connection had gone stale, and this request can safely go out on a new one.
    Retry(Box<Request<Body>>),
    Failed(hyper::Error),
}

impl<L> Upstream<L> {
    pub(crate) async fn handshake(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        cord: Cord,
        protocol: Protocol,
        label: L,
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
                let mut client = http2::Builder::new(TokioExecutor::new());
                let (sender, connection) = client
                    .max_header_list_size(MAX_HEAD_BYTES as u32)
                    .handshake(TokioIo::new(stream))
                    .await?;
                tokio::spawn(connection);
                Sender::Http2(sender)
            }
        };
        Ok(Self { label, sender, cord, idle_since: None })
    }

    pub(crate) fn cord(&self) -> Cord {
        self.cord.clone()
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

fn is_repeatable(request: &Request<Body>) -> bool {
    request.method().is_safe() && request.body().is_end_stream()
}

pub(crate) struct Pool<K, L = ()>(Arc<Mutex<Idle<K, L>>>);

struct Idle<K, L> {
    connections: HashMap<K, Vec<Upstream<L>>>,
    is_swept: bool,
}

impl<K, L> Default for Pool<K, L> {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Idle { connections: HashMap::new(), is_swept: false })))
    }
}

impl<K: Eq + Hash + Send + 'static, L: Send + 'static> Pool<K, L> {
    pub(crate) fn take(&self, key: &K, request: &Request<Body>) -> Option<Upstream<L>> {
        let mut idle = self.lock();
        let connections = idle.connections.get_mut(key)?;
        std::iter::from_fn(|| connections.pop()).find(|upstream| upstream.is_usable(is_repeatable(request)))
    }

    /// Sends a request, and keeps the connection once it is free again. An upload may outlast its answer,
    /// and so holds `held` too.
    pub(crate) async fn send(
        &self,
        key: K,
        Upstream { label, sender, cord, idle_since }: Upstream<L>,
        request: Request<Body>,
        held: &Arc<impl Send + Sync + 'static>,
    ) -> Result<Response<Incoming>, Unanswered> {
        let was_kept = idle_since.is_some();
        let is_repeatable = was_kept && is_repeatable(&request);
        let (head, body) = request.into_parts();
        let spare = is_repeatable.then(|| head.clone());
        let body = if body.is_end_stream() { body } else { super::holding(body, Arc::clone(held)) };
        let request = Request::from_parts(head, body);

        let outcome = match sender {
            Sender::Http1(mut sender) => {
                let outcome = sender.try_send_request(request).await;
                let pool = Arc::downgrade(&self.0);
                tokio::spawn(async move {
                    if let (Ok(()), Some(pool)) = (sender.ready().await, pool.upgrade()) {
                        Self(pool).keep(key, Sender::Http1(sender), cord, label);
                    }
                });
                outcome
            }
            Sender::Http2(mut sender) => {
                self.keep(key, Sender::Http2(sender.clone()), cord, label);
                sender.try_send_request(request).await
            }
        };
        outcome.map_err(|mut error| {
            let unsent = error.take_message().filter(|_| was_kept);
            match unsent.or_else(|| spare.map(|head| Request::from_parts(head, super::empty()))) {
                Some(request) => Unanswered::Retry(Box::new(request)),
                None => Unanswered::Failed(error.into_error()),
            }
        })
    }

    fn keep(&self, key: K, sender: Sender, cord: Cord, label: L) {
        let mut idle = self.lock();
        if idle.connections.values().map(Vec::len).sum::<usize>() < MAX_IDLE {
            idle.connections.entry(key).or_default().push(Upstream {
                label,
                sender,
                cord,
                idle_since: Some(Instant::now()),
            });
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
            idle.connections.retain(|_, connections| {
                connections.retain(|upstream| upstream.is_usable(true));
                !connections.is_empty()
            });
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

//! A request's body, which is buffered only if a rule, a person or a token budget needs to read it.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body as _, Frame};
use porthole_config::policy::Cause;
use porthole_config::request::{Gap, Known};
use porthole_wire::approvals::MAX_BODY_BYTES;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::gateway::egress_attempt::EgressAttempt;
use crate::gateway::sandbox::Sandbox;
use crate::proxy::decoder::{ContentEncoding, Decoder};
use crate::proxy::failure::Failure;
use crate::proxy::{self, Body};

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Parsing more than this would delay the worker's other requests.
const MAX_INLINE_BYTES: usize = 256 << 10;

const TOO_LARGE: Gap = Gap::Unreadable("its body has more than 32 MiB");
const OUT_OF_MEMORY: Gap = Gap::Unreadable("the limit is 128 MiB of request bodies being read at once");

pub(super) struct BufferedBody {
    /// The bytes that have been read, as they came.
    buffered: Bytes,
    rest: Body,
    /// `None` until the body has been read.
    outcome: Option<Outcome>,
}

struct Outcome {
    /// An error if the body is not whole in `buffered`.
    whole: Known<()>,
    decoded: Known<Bytes>,
}

/// Bytes that count against the sandbox's limit until their last reference is dropped.
struct Counted {
    bytes: BytesMut,
    permit: Option<OwnedSemaphorePermit>,
}

impl BufferedBody {
    pub(super) fn new(body: Body) -> Self {
        Self { buffered: Bytes::new(), rest: body, outcome: None }
    }

    /// The whole body, decompressed. The outer error is the guest's, for a sandbox that is over its limit.
    pub(super) async fn decoded(
        &mut self,
        egress: &mut EgressAttempt,
        headers: &HeaderMap,
    ) -> Result<Known<Bytes>, Failure> {
        let decoded = self.read(&egress.sandbox, headers).await.decoded.clone();
        match decoded {
            Err(OUT_OF_MEMORY) => Err(egress.refuse(Cause::Limit, OUT_OF_MEMORY.reason())),
            _ if headers.contains_key(UPGRADE) => {
                Ok(Err(Gap::Unreadable("the messages after an upgrade cannot be read")))
            }
            decoded => Ok(decoded),
        }
    }

    /// The whole body as it came, and as a person should see it: decompressed, if that is possible.
    pub(super) async fn whole(
        &mut self,
        sandbox: &Arc<Sandbox>,
        headers: &HeaderMap,
    ) -> Known<(Bytes, Bytes)> {
        let Outcome { whole, decoded } = self.read(sandbox, headers).await;
        let decoded = whole.map(|()| decoded.clone().ok())?;
        Ok((self.buffered.clone(), decoded.unwrap_or(self.buffered.clone())))
    }

    /// Replaces a body that has been read whole.
    pub(super) fn replace(&mut self, sandbox: &Sandbox, headers: &mut HeaderMap, body: &[u8]) -> Known<()> {
        (self.buffered, self.outcome) = Default::default();
        let mut counted = Counted::new();
        counted.extend(&sandbox.buffered_bytes, body)?;
        self.buffered = Bytes::from_owner(counted);
        self.outcome = Some(Outcome { whole: Ok(()), decoded: Ok(self.buffered.clone()) });
        headers.remove(CONTENT_ENCODING);
        headers.remove(TRANSFER_ENCODING);
        headers.insert(CONTENT_LENGTH, body.len().into());
        Ok(())
    }

    pub(super) fn into_body(self) -> Body {
        match self.outcome {
            None => self.rest,
            Some(Outcome { whole: Ok(()), .. }) => proxy::full(self.buffered),
            Some(_) => BodyExt::boxed_unsync(StreamBody::new(
                stream::iter([Ok(Frame::data(self.buffered))]).chain(BodyStream::new(self.rest)),
            )),
        }
    }

    async fn read(&mut self, sandbox: &Arc<Sandbox>, headers: &HeaderMap) -> &Outcome {
        let outcome = match self.outcome.take() {
            Some(outcome) => outcome,
            None => {
                let mut counted = Counted::new();
                let whole = self.fill(&mut counted, &sandbox.buffered_bytes).await;
                self.buffered = Bytes::from_owner(counted);
                let decoded = async {
                    whole?;
                    decode(sandbox, headers, self.buffered.clone()).await
                };
                Outcome { whole, decoded: decoded.await }
            }
        };
        self.outcome.insert(outcome)
    }

    /// On an error, `rest` has all that `counted` lacks, so that the request can still be sent in audit mode.
    async fn fill(&mut self, counted: &mut Counted, limit: &Arc<Semaphore>) -> Known<()> {
        while !self.rest.is_end_stream() {
            let frame = timeout(IDLE_TIMEOUT, self.rest.frame())
                .await
                .map_err(|_| Gap::Unreadable("its body has stalled"))?;
            let Some(frame) = frame else { break };
            let added = match frame.as_ref().map(Frame::data_ref) {
                Ok(Some(data)) => counted.extend(limit, data),
                Ok(None) => Err(Gap::Unreadable("it has trailers")),
                Err(_) => Err(Gap::Unreadable("its body is malformed or incomplete")),
            };
            if added.is_err() {
                let rest = BodyStream::new(std::mem::take(&mut self.rest));
                self.rest = BodyExt::boxed_unsync(StreamBody::new(stream::iter([frame]).chain(rest)));
                return added;
            }
        }
        Ok(())
    }
}

impl Counted {
    fn new() -> Self {
        Self { bytes: BytesMut::new(), permit: None }
    }

    fn extend(&mut self, limit: &Arc<Semaphore>, more: &[u8]) -> Known<()> {
        if self.bytes.len() + more.len() > MAX_BODY_BYTES {
            return Err(TOO_LARGE);
        }
        let permit =
            Arc::clone(limit).try_acquire_many_owned(more.len() as u32).map_err(|_| OUT_OF_MEMORY)?;
        match &mut self.permit {
            Some(earlier) => earlier.merge(permit),
            None => self.permit = Some(permit),
        }
        self.bytes.extend_from_slice(more);
        Ok(())
    }
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

async fn decode(sandbox: &Arc<Sandbox>, headers: &HeaderMap, sent: Bytes) -> Known<Bytes> {
    const MALFORMED: Gap = Gap::Unreadable("its body is not compressed as its Content-Encoding says");
    let mut named = headers
        .get_all(CONTENT_ENCODING)
        .iter()
        .filter(|name| !name.as_bytes().eq_ignore_ascii_case(b"identity"));
    let encoding = match (named.next(), named.next()) {
        (None, _) => return Ok(sent),
        (Some(name), None) => ContentEncoding::named(name.as_bytes()),
        (Some(_), Some(_)) => None,
    };
    let encoding =
        encoding.ok_or(Gap::Unreadable("its Content-Encoding is not one of gzip, deflate, br and zstd"))?;
    // Refuse valid UTF-8, since a server that ignores the header could read it as text.
    if str::from_utf8(&sent).is_ok() {
        return Err(MALFORMED);
    }
    let limit = Arc::clone(&sandbox.buffered_bytes);
    let decode = move || {
        let (mut decoder, mut counted) = (Decoder::new(&[encoding]), Counted::new());
        decoder.feed(sent);
        while let Some(piece) = decoder.next().map_err(|_| MALFORMED)? {
            counted.extend(&limit, &piece)?;
        }
        decoder.is_complete().then(|| Bytes::from_owner(counted)).ok_or(MALFORMED)
    };
    sandbox.run_blocking(decode).await
}

/// Runs a parser on a body: at once if the body is small, and otherwise on another thread.
pub(super) async fn parse<T: Send + 'static>(
    sandbox: &Sandbox,
    bytes: usize,
    parser: impl FnOnce() -> T + Send + 'static,
) -> T {
    if bytes <= MAX_INLINE_BYTES { parser() } else { sandbox.run_blocking(parser).await }
}

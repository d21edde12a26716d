//! Masks injected secrets in a response as it streams. Each byte of a secret becomes an asterisk, so that lengths and
//! framing stay valid, unless a plugin has asked for its placeholder there.

mod compressed;
mod finder;
#[cfg(any(test, fuzzing))]
pub(crate) mod invariants;
mod message_boundaries;
mod pattern;
mod stream;

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use http::Response;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame, SizeHint};
use tokio::io::AsyncRead;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::io::{ReaderStream, StreamReader};

pub(crate) use self::finder::{SecretFinder, SecretFinderCache};
pub(crate) use self::message_boundaries::Framing;
pub(crate) use self::stream::Scrubber;
use crate::proxy::decoder::ContentEncoding;
use crate::proxy::{Body, BoxError, headers};

static RPC_ACCEPT_ENCODINGS: [HeaderName; 2] =
    [HeaderName::from_static("grpc-accept-encoding"), HeaderName::from_static("connect-accept-encoding")];
const TUNNEL_CHUNK_BYTES: usize = 32 * 1024;
/// How many of one sandbox's Brotli or Zstandard responses are decoded at once. Each decoder takes up to 16 MiB.
const MAX_LARGE_DECODERS: usize = 8;
const DECODER_TIMEOUT: Duration = Duration::from_secs(60);

/// Limits how many large decoders one sandbox uses at once.
pub(crate) struct DecoderLimit(Arc<Semaphore>);

impl Default for DecoderLimit {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_LARGE_DECODERS)))
    }
}

/// Changes a request's headers to ask for an uncompressed response, which is the easiest to scrub.
pub(crate) fn disable_compression(request: &mut HeaderMap) {
    headers::remove(request, &header::SEC_WEBSOCKET_EXTENSIONS);
    request.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    for name in &RPC_ACCEPT_ENCODINGS {
        if headers::has_any(request, [name]) {
            request.insert(name, HeaderValue::from_static("identity"));
        }
    }
}

/// Scrubs a response's headers, body and trailers. The error says why the response cannot be scrubbed.
pub(crate) async fn response(
    response: Response<Body>,
    finder: SecretFinder,
    decoders: &DecoderLimit,
) -> Result<Response<Body>, &'static str> {
    let (mut head, mut body) = response.into_parts();
    head.extensions.clear();
    let encodings = ContentEncoding::all_of(&head.headers)?;
    scrub_headers(&finder, &mut head.headers);
    let may_resize = finder.echo.is_some()
        && encodings.is_empty()
        && !body.is_end_stream()
        && is_whole_text(&head.headers);
    if may_resize {
        head.headers.remove(header::CONTENT_LENGTH);
    }
    let finder = if may_resize { finder } else { finder.with_echo(None) };
    if !encodings.is_empty() && !body.is_end_stream() {
        let permit = match encodings.iter().any(|encoding| encoding.has_large_window()) {
            true => timeout(DECODER_TIMEOUT, Arc::clone(&decoders.0).acquire_owned())
                .await
                .map_err(|_| "too many of this sandbox's Brotli or Zstandard responses are being scrubbed")?
                .ok(),
            false => None,
        };
        // Boxed, so that uncompressed responses do not pay for this future's size.
        body = Box::pin(compressed::body(&mut head, body, &encodings, finder.clone(), permit)).await?;
    }
    let scrubber = Scrubber::new(finder, Framing::of_body(&head.headers));
    Ok(Response::from_parts(head, ScrubbedBody::new(body, scrubber).boxed_unsync()))
}

impl Scrubber {
    pub(crate) fn reader(self, reader: impl AsyncRead + Send + 'static) -> impl AsyncRead + Unpin + Send {
        let frames = ReaderStream::with_capacity(reader, TUNNEL_CHUNK_BYTES).map_ok(Frame::data);
        let body = StreamBody::new(frames.map_err(BoxError::from)).boxed_unsync();
        StreamReader::new(ScrubbedBody::new(body, self).into_data_stream().map_err(io::Error::other))
    }
}

fn is_whole_text(headers: &HeaderMap) -> bool {
    let kind = headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or("text/plain");
    let is_text = ["text/", "json", "xml", "urlencoded"].iter().any(|part| kind.contains(part));
    is_text && Framing::of_body(headers) == Framing::None && !headers.contains_key(header::CONTENT_RANGE)
}

fn scrub_headers(finder: &SecretFinder, fields: &mut HeaderMap) {
    let leaking: Vec<_> = fields.keys().filter(|name| finder.is_in_name(name.as_str())).cloned().collect();
    leaking.iter().for_each(|name| drop(fields.remove(name)));
    for value in fields.values_mut() {
        if let Some(masked) = finder.masked(value.as_bytes()) {
            *value = HeaderValue::try_from(masked)
                .expect("asterisks and placeholders are valid in a header value");
        }
    }
}

struct ScrubbedBody {
    body: Body,
    scrubber: Scrubber,
    /// Trailers that have arrived, and are sent after the last held-back data.
    trailers: Option<HeaderMap>,
    has_ended: bool,
}

impl ScrubbedBody {
    fn new(body: Body, scrubber: Scrubber) -> Self {
        Self { has_ended: body.is_end_stream(), body, scrubber, trailers: None }
    }
}

impl hyper::body::Body for ScrubbedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        while !self.has_ended {
            let mut chunk = Bytes::new();
            match ready!(Pin::new(&mut self.body).poll_frame(context)).transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => (chunk, self.has_ended) = (data, self.body.is_end_stream()),
                Some(Err(last)) => (self.trailers, self.has_ended) = (last.into_trailers().ok(), true),
                None => self.has_ended = true,
            }
            let is_last = self.has_ended;
            let clean = self.scrubber.scrub_chunk(chunk, is_last)?;
            if !clean.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(clean))));
            }
        }
        let mut trailers = self.trailers.take();
        trailers.iter_mut().for_each(|trailers| scrub_headers(&self.scrubber.finder, trailers));
        Poll::Ready(trailers.map(Frame::trailers).map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.has_ended && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        if self.has_ended { SizeHint::with_exact(0) } else { SizeHint::default() }
    }
}

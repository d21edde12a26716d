//! Takes injected values out of an answer as it streams. Each becomes as many asterisks, so that lengths
//! and framing hold.

mod compressed;
mod decoder;
mod finder;
mod framing;
#[cfg(any(test, fuzzing))]
pub(crate) mod invariants;
mod stream;

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use http::Response;
use http::header::{self, HeaderMap, HeaderValue};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame, SizeHint};
use tokio::io::AsyncRead;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::io::{ReaderStream, StreamReader};

use self::decoder::Encoding;
pub(crate) use self::finder::{SecretFinder, SecretFinderCache};
pub(crate) use self::framing::Framing;
pub(crate) use self::stream::Scrubber;
use crate::proxy::{Body, BoxError};

const TUNNEL_CHUNK_BYTES: usize = 32 * 1024;
/// Of one sandbox's answers in Brotli or Zstandard, which take up to 16 MiB each to decode.
const MAX_LARGE_DECODERS: usize = 8;
const DECODER_TIMEOUT: Duration = Duration::from_secs(60);

/// One sandbox's allowance of decoders.
pub(crate) struct DecoderLimit(Arc<Semaphore>);

impl Default for DecoderLimit {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_LARGE_DECODERS)))
    }
}

/// Asks for an answer that can be read.
pub(crate) fn disable_compression(request: &mut HeaderMap) {
    request.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    for name in ["accept-encoding", "grpc-accept-encoding", "connect-accept-encoding"] {
        if name == "accept-encoding" || request.contains_key(name) {
            request.insert(name, HeaderValue::from_static("identity"));
        }
    }
}

/// The error says why an answer cannot be read.
pub(crate) async fn response(
    response: Response<Body>,
    forms: SecretFinder,
    decoders: &DecoderLimit,
) -> Result<Response<Body>, &'static str> {
    let (mut head, mut body) = response.into_parts();
    head.extensions.clear();
    let encodings = Encoding::all_of(&head.headers)?;
    if !encodings.is_empty() && !body.is_end_stream() {
        let permit = match encodings.iter().any(|encoding| encoding.has_large_window()) {
            true => timeout(DECODER_TIMEOUT, Arc::clone(&decoders.0).acquire_owned())
                .await
                .map_err(|_| "too many of this sandbox's answers in Brotli or Zstandard are being scrubbed")?
                .ok(),
            false => None,
        };
        // Boxed, for the sake of the answers that are plain.
        body = Box::pin(compressed::body(&mut head, body, &encodings, forms.clone(), permit)).await?;
    }
    let scrubber = Scrubber::new(forms, Framing::of_body(&head.headers));
    scrub_fields(scrubber.forms(), &mut head.headers);
    Ok(Response::from_parts(head, Scrubbed::new(body, scrubber).boxed_unsync()))
}

impl Scrubber {
    pub(crate) fn reader(self, reader: impl AsyncRead + Send + 'static) -> impl AsyncRead + Unpin + Send {
        StreamReader::new(Scrubbed::new(body_of(reader), self).into_data_stream().map_err(io::Error::other))
    }
}

fn body_of(reader: impl AsyncRead + Send + 'static) -> Body {
    StreamBody::new(
        ReaderStream::with_capacity(reader, TUNNEL_CHUNK_BYTES).map_ok(Frame::data).map_err(BoxError::from),
    )
    .boxed_unsync()
}

fn scrub_fields(forms: &SecretFinder, fields: &mut HeaderMap) {
    let telling: Vec<_> = fields.keys().filter(|name| forms.is_in_name(name.as_str())).cloned().collect();
    telling.iter().for_each(|name| drop(fields.remove(name)));
    for value in fields.values_mut() {
        if let Some(masked) = forms.masked(value.as_bytes()) {
            *value = HeaderValue::try_from(masked).expect("asterisks keep a value a value");
        }
    }
}

struct Scrubbed {
    body: Body,
    scrubber: Scrubber,
    /// They wait behind the last of the data.
    trailers: Option<HeaderMap>,
    has_ended: bool,
}

impl Scrubbed {
    fn new(body: Body, scrubber: Scrubber) -> Self {
        Self { has_ended: body.is_end_stream(), body, scrubber, trailers: None }
    }
}

impl hyper::body::Body for Scrubbed {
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
                last => {
                    (self.trailers, self.has_ended) =
                        (last.and_then(|last| last.err()?.into_trailers().ok()), true)
                }
            }
            let is_last = self.has_ended;
            let clean = self.scrubber.pass(chunk, is_last)?;
            if !clean.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(clean))));
            }
        }
        let mut trailers = self.trailers.take();
        trailers.iter_mut().for_each(|trailers| scrub_fields(self.scrubber.forms(), trailers));
        Poll::Ready(trailers.map(Frame::trailers).map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.has_ended && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        if self.has_ended { SizeHint::with_exact(0) } else { SizeHint::default() }
    }
}

//! Reads the part of a response in which an app writes its own URLs, and leaves the response whole.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::Response;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, LOCATION};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Frame;
use memchr::memmem;
use percent_encoding::percent_decode;
use tokio::time::{Instant, timeout_at};

use crate::preview::headers::FetchMetadata;
use crate::proxy::Body;
use crate::proxy::decoder::{ContentEncoding, Decoder};

const MAX_BYTES: usize = 1 << 20;
const MAX_FRAMES: usize = 1024;
/// How long a page is held back. A page of unknown length may be streamed on purpose.
const READ_TIMEOUT: Duration = Duration::from_millis(500);
const STREAMED_READ_TIMEOUT: Duration = Duration::from_millis(50);

/// A redirect's query, or the start of an HTML page, without percent-encoding and JSON's backslashes.
pub(super) struct PageText(Vec<u8>);

impl PageText {
    pub(super) fn can_read(response: &Response<Body>) -> bool {
        let is_html = || {
            FetchMetadata(response.headers())
                .header(&CONTENT_TYPE)
                .is_some_and(|kind| kind.starts_with("text/html"))
        };
        redirect_query(response).is_some() || (response.status().is_success() && is_html())
    }

    pub(super) async fn read(response: &mut Response<Body>) -> Self {
        let text = match redirect_query(response) {
            Some(query) => query.into(),
            None => read_start(response).await,
        };
        Self(percent_decode(&text).filter(|byte| *byte != b'\\').collect())
    }

    pub(super) fn count(&self, text: &str) -> usize {
        memmem::find_iter(&self.0, text).count()
    }

    /// The same for two renderings of a page under different hosts, even if each has nonces of its own.
    pub(super) fn length_without(&self, host: &str) -> usize {
        self.0.len() - self.count(host) * host.len() - self.count(&format!("https://{host}"))
    }
}

/// The redirect's destination is left out, since the edge rewrites that.
fn redirect_query(response: &Response<Body>) -> Option<&str> {
    let location =
        FetchMetadata(response.headers()).header(&LOCATION).filter(|_| response.status().is_redirection())?;
    Some(location.split_once('?')?.1)
}

/// Puts what it has read back in front of the rest of the body.
async fn read_start(response: &mut Response<Body>) -> Vec<u8> {
    let has_length = response.headers().contains_key(CONTENT_LENGTH);
    let deadline = Instant::now() + if has_length { READ_TIMEOUT } else { STREAMED_READ_TIMEOUT };
    let (mut frames, mut bytes) = (Vec::new(), Vec::new());
    let mut rest = std::mem::take(response.body_mut());
    while bytes.len() < MAX_BYTES
        && frames.len() < MAX_FRAMES
        && let Ok(frame) = timeout_at(deadline, rest.frame()).await
    {
        let Some(frame) = frame else {
            rest = Body::default();
            break;
        };
        bytes.extend_from_slice(frame.as_ref().ok().and_then(Frame::data_ref).map_or(&[][..], |data| data));
        frames.push(frame);
    }
    *response.body_mut() = StreamBody::new(stream::iter(frames).chain(BodyStream::new(rest))).boxed_unsync();
    match ContentEncoding::all_of(response.headers()).as_deref() {
        Ok([]) => bytes,
        Ok(&[encoding]) => decode(bytes, encoding),
        _ => Vec::new(),
    }
}

fn decode(bytes: Vec<u8>, encoding: ContentEncoding) -> Vec<u8> {
    let (mut decoder, mut text) = (Decoder::new(&[encoding]), Vec::new());
    decoder.feed(bytes.into());
    // Counted in pieces too, since a hostile body can be all empty members.
    for piece in std::iter::from_fn(|| decoder.next().ok()?).take(MAX_FRAMES) {
        text.extend_from_slice(&piece);
        if text.len() >= MAX_BYTES {
            break;
        }
    }
    text
}

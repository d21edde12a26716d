//! Rewrites a response as it streams: decompresses it, or edits its JSON messages.

use bytes::{Bytes, BytesMut};
use futures_util::{TryStreamExt, stream};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame};

use super::decoder::{ContentEncoding, Decoder};
use super::{Body, BoxError};

const MAX_MESSAGE_BYTES: usize = 16 << 20;

pub(crate) enum Edit {
    Keep,
    Replace(String),
    /// Only an event can be removed.
    Remove,
}

pub(crate) fn is_event_stream(headers: &HeaderMap) -> bool {
    has_type(headers, "text/event-stream")
}

fn has_type(headers: &HeaderMap, wanted: &str) -> bool {
    let start = headers.get(CONTENT_TYPE).and_then(|sent| sent.as_bytes().get(..wanted.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(wanted.as_bytes()))
}

/// For a server that compresses although it was asked not to.
pub(crate) fn decompress(mut response: Response<Body>) -> Response<Body> {
    let encodings = ContentEncoding::all_of(response.headers()).unwrap_or_default();
    if encodings.is_empty() || response.body().is_end_stream() {
        return response;
    }
    response.headers_mut().remove(CONTENT_ENCODING);
    with_chunks(response, Decoder::new(&encodings), |decoder, chunk| {
        chunk.into_iter().for_each(|chunk| decoder.feed(chunk));
        Ok(decoder.next()?)
    })
}

/// Edits the data of each event of an event stream, or the whole of a JSON body. Leaves any other response as it is.
pub(crate) fn json_messages(
    response: Response<Body>,
    edit: impl Fn(&[u8]) -> Edit + Send + 'static,
) -> Response<Body> {
    let is_stream = is_event_stream(response.headers());
    if response.body().is_end_stream() || !is_stream && !has_type(response.headers(), "application/json") {
        return response;
    }
    // An empty chunk marks the end of the body.
    let state = (BytesMut::new(), 0, false);
    with_chunks(response, state, move |(pending, searched, has_ended), chunk| {
        *has_ended |= chunk.as_ref().is_some_and(Bytes::is_empty);
        pending.extend_from_slice(&chunk.unwrap_or_default());
        if let Some(end) = is_stream.then(|| end_of_event(pending, *searched)).flatten() {
            *searched = 0;
            return Ok(Some(edit_event(pending.split_to(end).freeze(), &edit)));
        }
        *searched = pending.len();
        match (*has_ended, pending.len()) {
            (_, MAX_MESSAGE_BYTES..) => Err("a message of the response has more than 16 MiB".into()),
            (false, _) | (true, 0) => Ok(None),
            (true, _) if is_stream => Ok(Some(edit_event(pending.split().freeze(), &edit))),
            (true, _) => {
                let whole = pending.split().freeze();
                Ok(Some(if let Edit::Replace(text) = edit(&whole) { text.into() } else { whole }))
            }
        }
    })
}

/// Calls `next` with each chunk, and then with `None` until it has no more output. The last chunk is empty.
fn with_chunks<S: Send + 'static>(
    response: Response<Body>,
    state: S,
    next: impl Fn(&mut S, Option<Bytes>) -> Result<Option<Bytes>, BoxError> + Send + 'static,
) -> Response<Body> {
    let (mut head, body) = response.into_parts();
    head.headers.remove(CONTENT_LENGTH);
    let pieces = stream::try_unfold(
        (Some(body.into_data_stream()), state, next),
        |(mut chunks, mut state, next)| async move {
            let mut input = None;
            loop {
                match (next(&mut state, input.take())?, &mut chunks) {
                    (Some(piece), _) if piece.is_empty() => {}
                    (Some(piece), _) => return Ok(Some((Frame::data(piece), (chunks, state, next)))),
                    (None, None) => return Ok(None),
                    (None, Some(rest)) => match rest.try_next().await? {
                        Some(chunk) => input = Some(chunk).filter(|chunk| !chunk.is_empty()),
                        None => (input, chunks) = (Some(Bytes::new()), None),
                    },
                }
            }
        },
    );
    Response::from_parts(head, StreamBody::new(pieces).boxed_unsync())
}

/// The end of the first blank line. The bytes before `searched` have none.
fn end_of_event(text: &[u8], searched: usize) -> Option<usize> {
    let mut ends =
        memchr::memchr_iter(b'\n', &text[searched.min(text.len())..]).map(|position| searched + position + 1);
    ends.find(|end| text[..*end].ends_with(b"\n\n") || text[..*end].ends_with(b"\n\r\n"))
}

fn edit_event(event: Bytes, edit: &impl Fn(&[u8]) -> Edit) -> Bytes {
    let (data, others): (Vec<_>, Vec<_>) =
        event.split_inclusive(|byte| *byte == b'\n').partition(|line| line.starts_with(b"data:"));
    match edit(&Vec::from_iter(data.iter().map(|line| &line[b"data:".len()..])).concat()) {
        Edit::Keep => event,
        Edit::Remove => Bytes::new(),
        Edit::Replace(text) => {
            let data = String::from_iter(text.lines().map(|line| format!("data: {line}\n")));
            let fields = others.into_iter().filter(|line| !line.trim_ascii().is_empty());
            Vec::from_iter(fields.chain([data.as_bytes(), b"\n"])).concat().into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn edited(kind: &str, body: &'static str, chunk_bytes: usize) -> Bytes {
        let chunks = body.as_bytes().chunks(chunk_bytes).map(|chunk| Ok(Frame::data(Bytes::from(chunk))));
        let response = Response::builder()
            .header(CONTENT_TYPE, kind)
            .body(StreamBody::new(stream::iter(chunks)).boxed_unsync());
        let edit = |message: &[u8]| match serde_json::from_slice::<Vec<u8>>(message).as_deref() {
            Ok([1]) => Edit::Remove,
            Ok([2, 3]) => Edit::Replace("[4]".into()),
            _ => Edit::Keep,
        };
        json_messages(response.unwrap(), edit).into_body().collect().await.unwrap().to_bytes()
    }

    #[tokio::test]
    async fn messages_are_edited_wherever_the_chunks_end() {
        let events = ": hello\n\ndata: [1]\n\nid: 7\r\ndata: [2,\r\ndata:3]\r\n\r\ndata: [DONE]\n\ndata: [5]";
        for chunk_bytes in 1..events.len() {
            let expected = ": hello\n\nid: 7\r\ndata: [4]\n\ndata: [DONE]\n\ndata: [5]";
            assert_eq!(edited("text/event-stream", events, chunk_bytes).await, expected);
            assert_eq!(edited("application/json; charset=utf-8", "[2,\n\n3]", chunk_bytes).await, "[4]");
            assert_eq!(edited("text/plain", "[2,3]", chunk_bytes).await, "[2,3]");
        }
    }
}

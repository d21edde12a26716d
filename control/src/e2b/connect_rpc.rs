//! The Connect protocol, in JSON. A unary call is plain JSON. Each message of a stream has a prefix: a byte of flags, and
//! its length in four bytes.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use porthole_wire::host::Refusal;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::AsyncRead;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};
use tokio_util::io::StreamReader;

use crate::error::{Error, Result};
use crate::http::extract::{MAX_BODY_BYTES, bad_json, drained_on_drop};

const STREAM_TYPE: &str = "application/connect+json";
const PREFIX_BYTES: usize = 5;
const MESSAGE: u8 = 0;
const END_OF_STREAM: u8 = 2;
const MAX_UNARY_TIME: Duration = Duration::from_secs(600);
const DEFAULT_KEEPALIVE_SECONDS: u32 = 90;

/// The request of a server stream.
pub(super) struct StreamRequest<T>(pub(super) T, pub(super) Timing);

pub(super) struct Timing {
    pub(super) timeout: Option<Duration>,
    began: Instant,
    keepalive: Duration,
}

impl Timing {
    fn of(headers: &HeaderMap) -> Self {
        let number =
            |name| headers.get(name)?.to_str().ok()?.parse::<u32>().ok().filter(|number| *number > 0);
        Self {
            timeout: number("connect-timeout-ms").map(|millis| Duration::from_millis(millis.into())),
            began: Instant::now(),
            keepalive: Duration::from_secs(
                number("keepalive-ping-interval").unwrap_or(DEFAULT_KEEPALIVE_SECONDS).into(),
            ),
        }
    }
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for StreamRequest<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let timing = Timing::of(request.headers());
        let message = Messages::new(request.into_body()).next().await?;
        Ok(Self(message.ok_or_else(|| Error::Invalid("the request has no message".into()))?, timing))
    }
}

/// The messages of a request.
pub(super) struct Messages(FramedRead<BoxReader, LengthDelimitedCodec>);

type BoxReader = Box<dyn AsyncRead + Send + Unpin>;

impl Messages {
    pub(super) fn new(body: Body) -> Self {
        let reader: BoxReader =
            Box::new(StreamReader::new(drained_on_drop(body).into_data_stream().map_err(io::Error::other)));
        let mut framing = LengthDelimitedCodec::builder();
        framing.length_field_offset(1).length_adjustment(PREFIX_BYTES as isize).num_skip(0);
        Self(framing.max_frame_length(MAX_BODY_BYTES).new_read(reader))
    }

    pub(super) async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        match self.0.next().await {
            Some(Ok(frame)) if frame[0] == MESSAGE => {
                serde_json::from_slice(&frame[PREFIX_BYTES..]).map(Some).map_err(|error| bad_json(&error))
            }
            Some(_) => Err(Error::Invalid(format!(
                "send whole messages of up to {MAX_BODY_BYTES} bytes, uncompressed, as {STREAM_TYPE}"
            ))),
            None => Ok(None),
        }
    }
}

/// Ends a unary call at its timeout. Otherwise a call to a guest that does not answer would wait for ever, since a call
/// outlives its client.
pub(super) async fn limit_time(request: Request, next: Next) -> Result<Response> {
    let limit =
        Timing::of(request.headers()).timeout.map_or(MAX_UNARY_TIME, |limit| limit.min(MAX_UNARY_TIME));
    Ok(timeout(limit, next.run(request)).await.map_err(|_| Refusal::Timeout)?)
}

pub(super) fn error(code: &str, message: &str) -> Value {
    json!({ "code": code, "message": message })
}

pub(super) fn failed_stream(error: Value) -> Response {
    ([(CONTENT_TYPE, STREAM_TYPE)], frame(END_OF_STREAM, &json!({ "error": error }))).into_response()
}

/// The response to a client's stream.
pub(super) fn empty_reply() -> Response {
    let frames = [frame(MESSAGE, &json!({})), frame(END_OF_STREAM, &json!({}))];
    ([(CONTENT_TYPE, STREAM_TYPE)], frames.concat()).into_response()
}

/// Sends `keepalive` whenever `messages` is quiet, and fails the stream at the caller's timeout.
pub(super) fn respond(
    messages: impl Stream<Item = Result<Value>> + Send + 'static,
    keepalive: Value,
    timing: Timing,
) -> Response {
    let deadline = timing.timeout.map(|timeout| timing.began + timeout);
    let frames = stream::unfold(Some(messages.boxed()), move |messages| {
        let keepalive = keepalive.clone();
        async move {
            let mut messages = messages?;
            let expired = async {
                match deadline {
                    Some(time) => sleep_until(time).await,
                    None => pending().await,
                }
            };
            let next = tokio::select! {
                biased;
                () = expired => Err(error("deadline_exceeded", "the call's timeout has passed")),
                message = messages.next() => message.transpose().map_err(interruption),
                () = sleep(timing.keepalive) => Ok(Some(keepalive)),
            };
            Some(match next {
                Ok(Some(message)) => (frame(MESSAGE, &message), Some(messages)),
                Ok(None) => (frame(END_OF_STREAM, &json!({})), None),
                Err(error) => (frame(END_OF_STREAM, &json!({ "error": error })), None),
            })
        }
    });
    ([(CONTENT_TYPE, STREAM_TYPE)], Body::from_stream(frames.map(Ok::<_, Infallible>))).into_response()
}

/// After `unavailable`, the SDKs ask whether the sandbox still runs, and say so.
fn interruption(cause: Error) -> Value {
    error(if matches!(cause, Error::Host(_)) { "unavailable" } else { "aborted" }, &cause.to_string())
}

fn frame(flags: u8, message: &Value) -> Vec<u8> {
    let json = message.to_string();
    [&[flags][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat()
}

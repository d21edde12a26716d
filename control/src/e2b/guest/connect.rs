//! Server streams of the Connect protocol, in JSON. Each message has a prefix: a byte of flags, and its length in four
//! bytes. A unary call is plain JSON, and needs nothing from here.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use crate::error::{Error, Result};
use crate::http::extract::{bad_json, whole_body};

const STREAM_TYPE: &str = "application/connect+json";
const MESSAGE: u8 = 0;
const END_OF_STREAM: u8 = 2;
const DEFAULT_KEEPALIVE_SECONDS: u32 = 90;

/// The request of a server stream.
pub(in crate::e2b) struct StreamRequest<T>(pub(super) T, pub(super) Timing);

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
        match whole_body(request).await?.split_first_chunk() {
            Some((&[MESSAGE, a, b, c, d], json))
                if u32::from_be_bytes([a, b, c, d]) as usize == json.len() =>
            {
                Ok(Self(serde_json::from_slice(json).map_err(|error| bad_json(&error))?, timing))
            }
            _ => Err(Error::Invalid(format!("send one message, uncompressed, as {STREAM_TYPE}"))),
        }
    }
}

pub(in crate::e2b) fn error(code: &str, message: &str) -> Value {
    json!({ "code": code, "message": message })
}

pub(in crate::e2b) fn failed_stream(error: Value) -> Response {
    ([(CONTENT_TYPE, STREAM_TYPE)], frame(END_OF_STREAM, &json!({ "error": error }))).into_response()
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

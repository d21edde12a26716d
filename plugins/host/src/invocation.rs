//! Runs one plugin on one request: on the request's head and body, its response, and its WebSocket's messages.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::{Buf, Bytes};
use futures_util::{FutureExt, stream};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use porthole_config::{Name, Secret};
use wasmtime::component::{ComponentNamedList, Lift, Lower, Resource};

use crate::body_buffer::BodyBuffer;
use crate::imports::{Call, ExportResult, HttpMessage, wit};
use crate::request_state::{Edit, RequestState, Watches};
use crate::{Body, BoxError, Error, Grant, Plugin};

/// How often `on-request` may be called for one request, as the plugin asks for more of the body.
const MAX_ON_REQUEST_CALLS: usize = 8;
const MAX_RESPONSE_BYTES: usize = 1 << 20;

/// One plugin's handling of one request and its response.
pub struct Invocation {
    plugin: Plugin,
    state: Arc<RequestState>,
    has_failed: AtomicBool,
}

/// What a plugin has decided to do with a request.
pub enum Outcome {
    Forward(Request<Body>),
    /// The plugin responds itself, and the request is not forwarded.
    Answer(Response<Body>),
    /// The request is denied. `answer` replaces the default 403 response.
    Refuse {
        reason: String,
        answer: Option<Response<Body>>,
    },
}

impl Invocation {
    /// For a request's first or only plugin. Only this plugin's own secrets are masked in its log lines and errors, so
    /// use [`Self::after`] wherever another plugin may already have put a secret in the request.
    pub fn new(plugin: Plugin, grant: Grant) -> Arc<Self> {
        Self::after(&[], plugin, grant)
    }

    /// For a plugin that runs after the plugins in `earlier`. It may see their secrets in the request, so those secrets
    /// are masked in its log lines and errors too, which [`Self::new`] does not do.
    pub fn after(earlier: &[Arc<Self>], plugin: Plugin, grant: Grant) -> Arc<Self> {
        let earlier = earlier.iter().map(|invocation| Arc::clone(&invocation.state)).collect();
        let state = Arc::new(RequestState::new(grant, earlier));
        Arc::new(Self { plugin, state, has_failed: false.into() })
    }

    pub fn name(&self) -> &Name {
        &self.state.grant.plugin
    }

    /// The values to scrub from the response: the plugin's secrets, and the tokens that it derived for this request or
    /// recent requests.
    pub fn secrets_to_scrub(&self) -> Vec<Secret> {
        self.state.values_to_scrub()
    }

    /// Whether the plugin has added anything to the request, other than the edits in `undone`.
    pub fn has_edits_besides(&self, undone: &[Edit]) -> bool {
        self.state.effects.lock().edits.iter().any(|edit| !undone.contains(edit))
    }

    /// Whether a call has failed. This is the only way to attribute a failure while the body was being streamed to the
    /// plugin.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    /// Calls the plugin's `check`, which validates its settings.
    pub async fn check(self: &Arc<Self>) -> Result<(), Error> {
        self.call("check", HttpMessage::default(), ()).await.map(|(_, ())| ())
    }

    pub async fn on_request(self: &Arc<Self>, request: Request<Body>) -> Result<Outcome, Error> {
        self.handle(request).await.inspect_err(|error| self.record_failure(error))
    }

    /// Repeats the edits that the plugin has cached, if they apply. The request then needs no [`Self::on_request`].
    pub fn apply_cached_edits<B>(&self, request: &mut Request<B>) -> bool {
        self.plugin.cached_edits(&self.state.grant).is_some_and(|edits| edits.apply(request, &self.state))
    }

    /// Whether the plugin has asked for [`Self::on_response`] to be called with such a response.
    pub fn watches<B>(&self, response: &Response<B>) -> bool {
        let Watches { response: always, response_header, response_body, messages: _ } =
            &self.state.effects.lock().watches;
        *always
            || *response_body
            || response_header.as_ref().is_some_and(|name| response.headers().contains_key(name))
    }

    pub async fn on_response(self: &Arc<Self>, response: &mut Response<Body>) -> Result<(), Error> {
        if self.watches(response) {
            let reads_body = self.state.effects.lock().watches.response_body && is_document(response);
            self.edit_response(response, reads_body).await.inspect_err(|error| self.record_failure(error))?;
        }
        Ok(())
    }

    /// Whether the plugin reads the response's body or a WebSocket's messages, which then must not be compressed.
    pub fn reads_body_or_messages(&self) -> bool {
        let watches = &self.state.effects.lock().watches;
        watches.response_body || watches.messages
    }

    pub fn filters_messages(&self) -> bool {
        self.state.effects.lock().watches.messages
    }

    /// Passes a WebSocket client's text message through the plugin.
    pub async fn on_message(self: &Arc<Self>, text: String) -> Result<String, Error> {
        let called = self.call("on-message", HttpMessage::default(), (text,)).await;
        called.map(|(_, text)| text).inspect_err(|error| self.record_failure(error))
    }

    /// A secret, and the placeholder that the guest is to see in its place.
    pub fn echo(&self) -> Option<(Secret, String)> {
        self.state.effects.lock().echo.clone()
    }

    async fn edit_response(
        self: &Arc<Self>,
        response: &mut Response<Body>,
        reads_body: bool,
    ) -> Result<(), Error> {
        let mut buffer = BodyBuffer::new(std::mem::take(response.body_mut()), &self.state.grant.share);
        if reads_body {
            buffer.fill(MAX_RESPONSE_BYTES).await?;
        }
        let (status, headers, body) =
            (response.status(), std::mem::take(response.headers_mut()), buffer.buffered.clone());
        let message =
            HttpMessage { status, headers, body, is_body_whole: buffer.is_whole, ..HttpMessage::default() };
        let (message, ()) =
            self.call("on-response", message, (Resource::<wit::Response>::new_borrow(0),)).await?;
        (*response.headers_mut(), *response.body_mut()) =
            (message.headers, buffer.into_body_or(message.new_body));
        Ok(())
    }

    async fn handle(self: &Arc<Self>, request: Request<Body>) -> Result<Outcome, Error> {
        let (mut head, body) = request.into_parts();
        let mut buffer = BodyBuffer::new(body, &self.state.grant.share);
        let (method, headers) = (head.method.clone(), std::mem::take(&mut head.headers));
        let mut message = HttpMessage { method, uri: head.uri, headers, ..HttpMessage::default() };
        for earlier_calls in 0..MAX_ON_REQUEST_CALLS {
            message.is_first_call = earlier_calls == 0;
            (message.body, message.is_body_whole) = (buffer.buffered.clone(), buffer.is_whole);
            let outcome;
            (message, outcome) =
                self.call("on-request", message, (Resource::<wit::Request>::new_borrow(0),)).await?;
            message.body = Bytes::new();
            let not_forwarded = match outcome {
                wit::Outcome::NeedBody(wanted) => {
                    buffer.fill(wanted as usize).await?;
                    continue;
                }
                wit::Outcome::Forward => {
                    (head.uri, head.headers) = (message.uri, message.headers);
                    let length = head.headers.get(CONTENT_LENGTH);
                    let length = length.and_then(|length| length.to_str().ok()?.parse().ok());
                    let body = match message.new_body {
                        None if message.filters_body => self.filter(buffer, length),
                        new_body => buffer.into_body_or(new_body),
                    };
                    return Ok(Outcome::Forward(Request::from_parts(head, body)));
                }
                wit::Outcome::Answer(reply) => Outcome::Answer(into_response(reply)?),
                wit::Outcome::Refuse(wit::Refusal { reason, answer }) => Outcome::Refuse {
                    reason: self.state.sanitize(&reason),
                    answer: answer.map(into_response).transpose()?,
                },
            };
            buffer.discard().await;
            return Ok(not_forwarded);
        }
        Err(Error::Body("it asked for more of the body too many times"))
    }

    fn filter(self: &Arc<Self>, buffer: BodyBuffer, length: Option<u64>) -> Body {
        let filter =
            BodyFilter { invocation: Arc::clone(self), buffer, wanted: 1, remaining: length, is_done: false };
        StreamBody::new(stream::try_unfold(filter, async |mut filter| {
            let frame = filter.next().await.inspect_err(|error| filter.invocation.record_failure(error))?;
            Ok::<_, BoxError>(frame.map(|frame| (frame, filter)))
        }))
        .boxed_unsync()
    }

    async fn call<P, R>(
        self: &Arc<Self>,
        export: &'static str,
        message: HttpMessage,
        parameters: P,
    ) -> Result<(HttpMessage, R), Error>
    where
        P: ComponentNamedList + Lower + Send + 'static,
        R: ExportResult,
        (Result<R, String>,): ComponentNamedList + Lift,
    {
        let sandbox_permit = self.state.grant.share.call_permits(self.name()).acquire_owned().await;
        let injection_permit = Arc::clone(&self.state.grant.memory.calls).acquire_owned().await;
        let (plugin, call) = (self.plugin.clone(), Call::new(Arc::clone(&self.state), message));
        let mut running = Box::pin(async move {
            let (call, outcome) = plugin.call(export, call, parameters).await;
            drop((sandbox_permit, injection_permit));
            outcome.map(|result| (call.message, result))
        });
        // A call that has to wait runs in its own task, so that it is not cancelled if the guest disconnects. Otherwise
        // a plugin could use up a refresh token and never store its replacement.
        let outcome = match (&mut running).now_or_never() {
            Some(outcome) => outcome,
            None => {
                tokio::spawn(running).await.unwrap_or_else(|panic| Err(Error::Crashed(panic.to_string())))
            }
        };
        outcome.map_err(|error| match error {
            Error::Failed(message) => Error::Failed(self.state.sanitize(&message)),
            Error::Crashed(message) => Error::Crashed(self.state.sanitize(&message)),
            error => error,
        })
    }

    fn record_failure(&self, error: &Error) {
        self.has_failed.store(true, Ordering::Relaxed);
        tracing::warn!(sandbox = %self.state.grant.sandbox, plugin = %self.name(), %error, "a plugin failed");
    }
}

/// Streams a request body through the plugin's `on-body`.
struct BodyFilter {
    invocation: Arc<Invocation>,
    buffer: BodyBuffer,
    wanted: usize,
    /// The bytes that must still be sent to match the request's `Content-Length`, if it has one.
    remaining: Option<u64>,
    is_done: bool,
}

impl BodyFilter {
    async fn next(&mut self) -> Result<Option<Frame<Bytes>>, Error> {
        while !self.is_done {
            self.buffer.fill(self.wanted).await?;
            let (offered, is_last) = (self.buffer.buffered.to_vec(), self.buffer.is_whole);
            let length = offered.len();
            let (_, wit::Step { consumed, output, wanted }) =
                self.invocation.call("on-body", HttpMessage::default(), (offered, is_last)).await?;
            let left = length.checked_sub(consumed as usize).filter(|left| *left == 0 || !is_last);
            let left = left.ok_or(Error::Body(
                "it left part of the body unconsumed, or consumed more than it was given",
            ))?;
            self.buffer.buffered.advance(consumed as usize);
            (self.wanted, self.is_done) = ((wanted as usize).max(left + 1), is_last);
            if let Some(remaining) = &mut self.remaining {
                let rest = remaining.checked_sub(output.len() as u64).filter(|rest| *rest == 0 || !is_last);
                *remaining = rest.ok_or(Error::Body("it changed the length of a body"))?;
            }
            if !output.is_empty() {
                return Ok(Some(Frame::data(output.into())));
            }
        }
        Ok(self.buffer.trailers.take().map(Frame::trailers))
    }
}

/// Whether a response's body is meant to end, so that it can be buffered.
fn is_document(response: &Response<Body>) -> bool {
    let kind = response.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    !kind.is_some_and(|kind| kind.to_ascii_lowercase().contains("event-stream"))
        && !response.status().is_informational()
}

fn into_response(reply: wit::Message) -> Result<Response<Body>, Error> {
    let response = Response::try_from(reply).map_err(Error::Failed)?;
    Ok(response.map(|body: Bytes| Full::new(body).map_err(BoxError::from).boxed_unsync()))
}

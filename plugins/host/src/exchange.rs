//! One plugin's part in one request: its head, its body, and the head of its answer.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::header::{CONTENT_LENGTH, HeaderName};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use porthole_config::{Name, Secret};
use wasmtime::component::{ComponentNamedList, Lift, Lower, Resource};

use crate::buffer::Buffer;
use crate::imports::{Call, Subject, wit};
use crate::{Body, BoxError, Error, Grant, Plugin, lock, spellings};

const MAX_MESSAGE_CHARS: usize = 500;
const MAX_LOOKS_AT_BODY: usize = 8;

pub struct Exchange {
    plugin: Plugin,
    pub(crate) grant: Grant,
    pub(crate) note: Mutex<Vec<u8>>,
    pub(crate) concealed: Mutex<Vec<Secret>>,
    pub(crate) edits: Mutex<Vec<Edit>>,
    pub(crate) watches_response: AtomicBool,
    has_failed: AtomicBool,
}

/// A part of the request that a plugin has put something into.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Edit {
    Header(HeaderName),
    Query,
    Body,
}

pub enum Outcome {
    Forward(Request<Body>),
    Answer(Response<Body>),
    Refuse { reason: String, answer: Option<Response<Body>> },
}

impl Exchange {
    pub fn new(plugin: Plugin, grant: Grant) -> Arc<Self> {
        let concealed = Mutex::new(grant.secret_names.iter().filter_map(|name| grant.secret(name)).collect());
        let [watches_response, has_failed] = [false; 2].map(AtomicBool::new);
        let (note, edits) = Default::default();
        Arc::new(Self { plugin, grant, note, concealed, edits, watches_response, has_failed })
    }

    pub fn name(&self) -> &Name {
        &self.grant.plugin
    }

    /// Its secrets, and what it has derived from them: for this request, and lately for others.
    pub fn concealed(&self) -> Vec<Secret> {
        [lock(&self.concealed).clone(), self.grant.memory.concealed()].concat()
    }

    /// Whether it has put anything into the request, other than in these parts.
    pub fn has_edits_besides(&self, undone: &[Edit]) -> bool {
        lock(&self.edits).iter().any(|edit| !undone.contains(edit))
    }

    /// This tells of a failure in the middle of a body, which has nowhere else to show.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    /// Asks the plugin whether it can work as it is set up.
    pub async fn check(self: &Arc<Self>) -> Result<(), Error> {
        self.call("check", Subject::default(), ()).await.map(|(_, ())| ())
    }

    pub async fn on_request(self: &Arc<Self>, request: Request<Body>) -> Result<Outcome, Error> {
        self.handle(request).await.inspect_err(|error| self.report(error))
    }

    pub async fn on_response<B>(self: &Arc<Self>, response: &mut Response<B>) -> Result<(), Error> {
        if self.watches_response.load(Ordering::Relaxed) {
            let subject = Subject {
                status: response.status(),
                headers: std::mem::take(response.headers_mut()),
                ..Subject::default()
            };
            let called = self.call("on-response", subject, (Resource::<wit::Response>::new_own(0),)).await;
            let (subject, ()) = called.inspect_err(|error| self.report(error))?;
            *response.headers_mut() = subject.headers;
        }
        Ok(())
    }

    /// A plugin's words as one short line, with secrets blanked out.
    pub(crate) fn fit_for_log(&self, message: &str) -> String {
        let secrets =
            self.grant.earlier.iter().map(|earlier| &**earlier).chain([self]).flat_map(Self::concealed);
        let mut forms: Vec<_> =
            secrets.flat_map(|secret| [spellings(&secret), vec![secret.expose().into()]].concat()).collect();
        forms.sort_by_key(|form| std::cmp::Reverse(form.len()));
        let blanked = forms.iter().fold(message.to_owned(), |text, form| text.replace(form, "***"));
        blanked
            .chars()
            .take(MAX_MESSAGE_CHARS)
            .map(|char| if char.is_control() { ' ' } else { char })
            .collect()
    }

    async fn handle(self: &Arc<Self>, request: Request<Body>) -> Result<Outcome, Error> {
        let (mut head, body) = request.into_parts();
        let mut buffer = Buffer::new(body, &self.grant.share);
        let mut subject = Subject {
            method: head.method.clone(),
            uri: head.uri,
            headers: std::mem::take(&mut head.headers),
            ..Subject::default()
        };
        for _ in 0..MAX_LOOKS_AT_BODY {
            (subject.body, subject.is_body_whole) = (buffer.bytes().clone(), buffer.is_whole());
            let outcome;
            (subject, outcome) =
                self.call("on-request", subject, (Resource::<wit::Request>::new_own(0),)).await?;
            subject.body = Bytes::new();
            let own_answer = match outcome {
                wit::Outcome::NeedBody(wanted) => {
                    buffer.fill(wanted as usize).await?;
                    continue;
                }
                wit::Outcome::Forward => {
                    (head.uri, head.headers) = (subject.uri, subject.headers);
                    let length = head
                        .headers
                        .get(CONTENT_LENGTH)
                        .and_then(|length| length.to_str().ok()?.parse().ok());
                    let body =
                        if subject.filters_body { self.filter(buffer, length) } else { buffer.release() };
                    return Ok(Outcome::Forward(Request::from_parts(head, body)));
                }
                wit::Outcome::Answer(message) => Outcome::Answer(answer(message)?),
                wit::Outcome::Refuse(wit::Refusal { reason, answer: message }) => Outcome::Refuse {
                    reason: self.fit_for_log(&reason),
                    answer: message.map(answer).transpose()?,
                },
            };
            buffer.discard().await;
            return Ok(own_answer);
        }
        Err(Error::Body("it asked for the body again and again"))
    }

    fn filter(self: &Arc<Self>, buffer: Buffer, length: Option<u64>) -> Body {
        let filter = Filter { exchange: Arc::clone(self), buffer, wanted: 1, owed: length, is_done: false };
        StreamBody::new(stream::try_unfold(filter, async |mut filter| {
            let frame = filter.next().await.inspect_err(|error| filter.exchange.report(error))?;
            Ok::<_, BoxError>(frame.map(|frame| (frame, filter)))
        }))
        .boxed_unsync()
    }

    async fn call<P, R>(
        self: &Arc<Self>,
        export: &'static str,
        subject: Subject,
        parameters: P,
    ) -> Result<(Subject, R), Error>
    where
        P: ComponentNamedList + Lower + Send + 'static,
        R: Send + 'static,
        (Result<R, String>,): ComponentNamedList + Lift,
    {
        let turn = self.grant.share.turns_of(self.name()).acquire_owned().await;
        let place = Arc::clone(&self.grant.memory.calls).acquire_owned().await;
        let (plugin, call) = (self.plugin.clone(), Call::new(Arc::clone(self), subject));
        let mut running = Box::pin(async move {
            let (call, outcome) = plugin.call(export, call, parameters).await;
            drop((turn, place));
            outcome.map(|result| (call.subject, result))
        });
        // One that waits gets a task of its own: were it dropped when a guest hangs up, a token could be spent
        // and never stored.
        let outcome = match (&mut running).now_or_never() {
            Some(outcome) => outcome,
            None => {
                tokio::spawn(running).await.unwrap_or_else(|panic| Err(Error::Crashed(panic.to_string())))
            }
        };
        outcome.map_err(|error| match error {
            Error::Failed(words) => Error::Failed(self.fit_for_log(&words)),
            Error::Crashed(words) => Error::Crashed(self.fit_for_log(&words)),
            error => error,
        })
    }

    fn report(&self, error: &Error) {
        self.has_failed.store(true, Ordering::Relaxed);
        tracing::warn!(sandbox = %self.grant.sandbox, plugin = %self.name(), %error, "a plugin failed");
    }
}

/// Passes a body through `on-body`.
struct Filter {
    exchange: Arc<Exchange>,
    buffer: Buffer,
    wanted: usize,
    /// What is left of a declared length.
    owed: Option<u64>,
    is_done: bool,
}

impl Filter {
    async fn next(&mut self) -> Result<Option<Frame<Bytes>>, Error> {
        while !self.is_done {
            self.buffer.fill(self.wanted).await?;
            let (offered, is_last) = (self.buffer.bytes().to_vec(), self.buffer.is_whole());
            let length = offered.len();
            let (_, wit::Step { consumed, output, wanted }) =
                self.exchange.call("on-body", Subject::default(), (offered, is_last)).await?;
            let left = length.checked_sub(consumed as usize).filter(|left| *left == 0 || !is_last);
            let left = left.ok_or(Error::Body("it did not use the body up, or used more than there was"))?;
            self.buffer.consume(consumed as usize);
            (self.wanted, self.is_done) = ((wanted as usize).max(left + 1), is_last);
            if let Some(owed) = &mut self.owed {
                let rest = owed.checked_sub(output.len() as u64).filter(|rest| *rest == 0 || !is_last);
                *owed = rest.ok_or(Error::Body("it changed the length of a body"))?;
            }
            if !output.is_empty() {
                return Ok(Some(Frame::data(output.into())));
            }
        }
        Ok(self.buffer.trailers.take().map(Frame::trailers))
    }
}

fn answer(message: wit::Message) -> Result<Response<Body>, Error> {
    let response = Response::try_from(message).map_err(Error::Failed)?;
    Ok(response.map(|body: Bytes| Full::new(body).map_err(BoxError::from).boxed_unsync()))
}

//! Counts the tokens of a call to a model API, and charges them to the sandbox's budgets.
//!
//! An API reports a call's tokens at the end of its response, and bills them whether or not anyone reads that far. So
//! when the guest hangs up, the gateway keeps reading.

mod usage;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::Response;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, SizeHint};
use porthole_config::log::ModelUsage;
use porthole_config::policy::Cause;
use porthole_config::request::ModelCall;
use porthole_runtime::drain;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::time::timeout;

use self::usage::{Tokens, UsageScanner};
use super::egress_attempt::EgressAttempt;
use super::sandbox::LogBuffer;
use super::token_ledger::{TokenBudget, TokenReservation};
use crate::proxy::failure::Failure;
use crate::proxy::limits::Permit;
use crate::proxy::rewrite::{self, Edit};
use crate::proxy::{self, Body, BoxError};

/// How long the gateway keeps reading after the guest has hung up.
const ABANDONED_CALL_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const BYTES_PER_TOKEN: u64 = 4;
/// Above any model's limit on output.
const MAX_EXPECTED_OUTPUT: u64 = 400_000;

pub(super) struct MeteredCall {
    pub(super) model: Option<String>,
    pub(super) request_bytes: usize,
    pub(super) output_tokens: u64,
    /// Whether only the gateway has asked for the stream's usage. The guest's client may fail on that event.
    pub(super) hides_usage: bool,
}

/// Settles the call's count when dropped.
pub(super) struct Meter {
    call: MeteredCall,
    log: Arc<LogBuffer>,
    reservation: TokenReservation,
    is_sent: Arc<AtomicBool>,
    /// `None` until a successful response has begun.
    scanner: Option<Box<UsageScanner>>,
    is_complete: bool,
    charged: u64,
    _permit: Permit,
}

impl Meter {
    /// Fails if a budget is spent.
    pub(super) async fn admit(egress: &mut EgressAttempt, call: MeteredCall) -> Result<Self, Failure> {
        let (sandbox, rules) = (Arc::clone(&egress.sandbox), Arc::clone(&egress.rules));
        let permit = sandbox.admit_model_call().map_err(|limit| egress.refuse(Cause::Limit, limit))?;
        let budgets = egress.running_injections(&rules).into_iter().filter_map(|injection| {
            let budget = injection.budget?;
            Some(TokenBudget {
                key: injection.token_budget_key.clone(),
                tokens: budget.tokens?,
                per: budget.per,
            })
        });
        let mut budgets = Vec::from_iter(budgets);
        // Of two budgets with one key, the lower decides.
        budgets.sort_by(|one, other| (&one.key, one.tokens).cmp(&(&other.key, other.tokens)));
        budgets.dedup_by(|later, earlier| later.key == earlier.key);
        let admitted = sandbox.token_budgets.admit(budgets, call.expected().total()).await;
        let reservation = admitted
            .map_err(|(limit, retry_after)| Failure { retry_after, ..egress.refuse(Cause::Limit, limit) })?;
        let log = Arc::clone(&sandbox.log);
        Ok(Self {
            call,
            log,
            reservation,
            is_sent: Arc::default(),
            scanner: None,
            is_complete: false,
            charged: 0,
            _permit: permit,
        })
    }

    /// A call that fails before its body is sent costs nothing.
    pub(super) fn watch_request(&self, body: Body) -> Body {
        let is_sent = Arc::clone(&self.is_sent);
        proxy::body_with_progress(body, move || is_sent.store(true, Ordering::Relaxed))
    }

    /// Passes each chunk on as soon as it has been scanned.
    pub(super) fn watch_response(mut self, response: Response<Body>) -> Response<Body> {
        if !response.status().is_success() {
            self.is_sent.store(false, Ordering::Relaxed);
            return response;
        }
        let (response, hides_usage) = (rewrite::decompress(response), self.call.hides_usage);
        let is_stream = rewrite::is_event_stream(response.headers());
        (self.scanner, self.is_complete) =
            (Some(Box::new(UsageScanner::new(is_stream))), response.body().is_end_stream());
        let response =
            response.map(|body| MeteredBody { body, meter: Some(self), is_abandoned: false }.boxed_unsync());
        if hides_usage && is_stream { rewrite::json_messages(response, remove_usage_event) } else { response }
    }

    /// Charges what has been reported so far, so that the guest's next call already finds it spent.
    fn scan(&mut self, chunk: &[u8]) {
        let Some(scanner) = &mut self.scanner else { return };
        scanner.scan(chunk);
        let reported = scanner.reported();
        self.charge(reported);
    }

    fn charge(&mut self, so_far: Tokens) {
        let more = so_far.total().saturating_sub(self.charged);
        self.charged += more;
        self.reservation.spend(more);
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let reported = self.scanner.as_ref().map(|scanner| scanner.reported()).unwrap_or_default();
        let output_seen =
            self.scanner.as_ref().map_or(0, |scanner| scanner.text_bytes.div_ceil(BYTES_PER_TOKEN));
        let tokens = match &self.scanner {
            None if !self.is_sent.load(Ordering::Relaxed) => return,
            Some(scanner) if self.is_complete && scanner.has_usage => reported,
            Some(scanner) if self.is_complete => {
                let input =
                    Some(reported.input).filter(|input| *input > 0).unwrap_or(self.call.expected().input);
                reported.max(Tokens { input, output: output_seen })
            }
            // The call was interrupted, and may have spent all that it asked for.
            Some(_) | None => {
                reported.max(self.call.expected()).max(Tokens { input: 0, output: output_seen })
            }
        };
        self.charge(tokens);
        let named = self
            .scanner
            .as_ref()
            .and_then(|scanner| scanner.model.as_deref())
            .filter(|name| !name.is_empty());
        let model = named.map(ModelCall::model_name).or(self.call.model.take()).unwrap_or("unknown".into());
        let estimated = tokens.total() - reported.total();
        self.log.count_tokens(ModelUsage {
            model,
            calls: 1,
            input: tokens.input,
            output: tokens.output,
            estimated,
        });
    }
}

impl MeteredCall {
    fn expected(&self) -> Tokens {
        Tokens {
            input: (self.request_bytes as u64).div_ceil(BYTES_PER_TOKEN),
            output: self.output_tokens.min(MAX_EXPECTED_OUTPUT),
        }
    }
}

fn remove_usage_event(data: &[u8]) -> Edit {
    #[derive(Deserialize)]
    struct Chunk {
        choices: Vec<IgnoredAny>,
        usage: Option<IgnoredAny>,
    }

    let is_usage = serde_json::from_slice(data)
        .is_ok_and(|Chunk { choices, usage }| choices.is_empty() && usage.is_some());
    if is_usage { Edit::Remove } else { Edit::Keep }
}

struct MeteredBody {
    body: Body,
    /// `None` once the body has ended.
    meter: Option<Meter>,
    is_abandoned: bool,
}

impl hyper::body::Body for MeteredBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        let is_complete = frame.is_none() || matches!(frame, Some(Ok(_))) && self.body.is_end_stream();
        if let Some(meter) = &mut self.meter {
            frame.iter().flatten().filter_map(Frame::data_ref).for_each(|chunk| meter.scan(chunk));
            meter.is_complete = is_complete;
        }
        self.meter.take_if(|_| is_complete || matches!(frame, Some(Err(_))));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for MeteredBody {
    fn drop(&mut self) {
        if self.meter.is_some() && !self.is_abandoned {
            let mut rest =
                Self { body: std::mem::take(&mut self.body), meter: self.meter.take(), is_abandoned: true };
            finish_in_background(async move { while let Some(Ok(_)) = rest.frame().await {} }.boxed());
        }
    }
}

/// Runs `call`, and goes on running it in the background if the returned future is dropped.
pub(super) async fn run_to_completion<T: Send + 'static>(call: BoxFuture<'static, T>) -> T {
    struct Unfinished<T: Send + 'static>(Option<BoxFuture<'static, T>>);

    impl<T: Send> Drop for Unfinished<T> {
        fn drop(&mut self) {
            self.0.take().into_iter().for_each(finish_in_background);
        }
    }

    let mut unfinished = Unfinished(None);
    let output = unfinished.0.insert(call).await;
    unfinished.0 = None;
    output
}

fn finish_in_background<T: Send + 'static>(call: BoxFuture<'static, T>) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(drain::as_work(timeout(ABANDONED_CALL_TIMEOUT, call).map(drop)));
    }
}

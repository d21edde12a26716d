//! Gets a request its verdict: reads what the rules need, and holds the request if the policy asks a person.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use porthole_config::policy::{Cause, Content, Outcome};
use porthole_config::request::{Details, Gap, Head, ModelCall, ModelEndpoint, Reads};

use super::buffered_body::{self, BufferedBody};
use crate::gateway::approvals::{self, WholeRequest};
use crate::gateway::egress_attempt::EgressAttempt;
use crate::gateway::injection::github_lookup;
use crate::gateway::shared::SharedState;
use crate::gateway::tokens::MeteredCall;
use crate::proxy::failure::Failure;

/// What the later phases need to know of a request that may pass.
#[derive(Default)]
pub(super) struct Passed {
    /// Whether a rule names MCP tools, so that a list of tools in the response must be filtered.
    pub(super) filters_tools: bool,
    pub(super) model_call: Option<MeteredCall>,
    /// The body that the attempt's details were read from. It counts against the sandbox's limit in their place.
    pub(super) read_body: Option<Bytes>,
}

pub(super) async fn evaluate(
    shared: &Arc<SharedState>,
    egress: &mut EgressAttempt,
    head: &mut Parts,
    body: &mut BufferedBody,
) -> Result<Passed, Failure> {
    let (mut passed, reads) = (Passed::default(), egress.rules.evaluator.reads(&egress.attempt));
    // Each step is boxed, so that a request which needs none of them does not pay for its size.
    if let Some(reads) = &reads {
        Box::pin(read_details(shared, egress, reads.clone(), head, body, &mut passed)).await?;
        passed.filters_tools =
            reads.mcp && egress.attempt.details.as_ref().is_some_and(|details| details.may_list_tools());
    }
    if approvals::check(shared, egress).await? == Outcome::Asked {
        let held = async {
            // The person must see the body as it will be sent.
            read_model_call(egress, head, body, &mut passed).await?;
            read_details(shared, egress, reads.unwrap_or_default().with_calls(), head, body, &mut passed)
                .await?;
            hold(shared, egress, head, body).await
        };
        Box::pin(held).await?;
    }
    if egress.rules.evaluator.policy.as_ref().is_some_and(|policy| policy.counts_tokens()) {
        Box::pin(read_model_call(egress, head, body, &mut passed)).await?;
    }
    Ok(passed)
}

async fn read_details(
    shared: &Arc<SharedState>,
    egress: &mut EgressAttempt,
    reads: Reads,
    head: &Parts,
    body: &mut BufferedBody,
    passed: &mut Passed,
) -> Result<(), Failure> {
    let decoded = match reads.needs_body(&head.headers) {
        true => body.decoded(egress, &head.headers).await?,
        false => Err(Gap::NotRead),
    };
    passed.read_body = decoded.clone().ok();
    let (uri, headers) = (head.uri.clone(), head.headers.clone());
    let bytes = decoded.as_ref().map_or(0, Bytes::len);
    let read = move || {
        Details::read(&reads, Head { uri: &uri, headers: &headers }, decoded.as_deref().map_err(|gap| *gap))
    };
    let mut details = buffered_body::parse(&egress.sandbox, bytes, read).await;
    details.github_owners = match egress.attempt.details.take() {
        Some(earlier) => earlier.github_owners.clone(),
        None => github_lookup::owners(shared, egress, &details).await,
    };
    egress.event.set_calls(&details);
    egress.attempt.details = Some(Arc::new(details));
    Ok(())
}

async fn hold(
    shared: &Arc<SharedState>,
    egress: &mut EgressAttempt,
    head: &mut Parts,
    body: &mut BufferedBody,
) -> Result<(), Failure> {
    if egress.apply_grants()?.outcome != Outcome::Asked {
        return Ok(());
    }
    let whole = body.whole(&egress.sandbox, &head.headers).await;
    let (sent, shown) = whole.map_err(|gap| {
        egress.refuse(Cause::Unreadable, format!("it needs approval, but {}", gap.reason()))
    })?;
    approvals::hold(shared, egress, Some(WholeRequest { head, sent, shown })).await
}

/// Under a token budget, refuses a request whose tokens could not be counted.
async fn read_model_call(
    egress: &mut EgressAttempt,
    head: &mut Parts,
    body: &mut BufferedBody,
    passed: &mut Passed,
) -> Result<(), Failure> {
    let rules = Arc::clone(&egress.rules);
    let mut injections = egress.running_injections(&rules);
    injections.retain(|injection| injection.counts_tokens());
    let (Content::Request(line), false) = (&egress.attempt.content, injections.is_empty()) else {
        return Ok(());
    };
    let has_budget =
        injections.iter().any(|injection| injection.budget.is_some_and(|budget| budget.tokens.is_some()));
    let call = match ModelEndpoint::of(
        &line.method,
        !line.overrides.is_empty(),
        Head { uri: &head.uri, headers: &head.headers },
    ) {
        Ok(ModelEndpoint::Free) => return Ok(()),
        Ok(endpoint) => {
            let (decoded, uri, headers) =
                (body.decoded(egress, &head.headers).await?, head.uri.clone(), head.headers.clone());
            let bytes = decoded.as_ref().map_or(0, Bytes::len);
            let read = move || ModelCall::read(endpoint, Head { uri: &uri, headers: &headers }, &decoded?);
            buffered_body::parse(&egress.sandbox, bytes, read).await.map(|call| (call, bytes))
        }
        Err(gap) => Err(gap),
    };
    match call {
        Ok((ModelCall { model, output_tokens, body_with_usage }, request_bytes)) => {
            let hides_usage =
                body_with_usage.is_some() || passed.model_call.as_ref().is_some_and(|call| call.hides_usage);
            if let Some(Err(gap)) =
                body_with_usage.map(|text| body.replace(&egress.sandbox, &mut head.headers, text.as_bytes()))
            {
                return Err(egress.refuse(Cause::Limit, gap.reason()));
            }
            passed.model_call = Some(MeteredCall { model, request_bytes, output_tokens, hides_usage });
            Ok(())
        }
        Err(gap) if has_budget => {
            Err(egress.refuse(Cause::Unreadable, format!("it is under a token budget, but {}", gap.reason())))
        }
        Err(_) => Ok(()),
    }
}

//! Gets a request its verdict: reads what the rules need, and holds the request if the policy asks a person.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::request::Parts;
use porthole_config::policy::{Cause, Outcome};
use porthole_config::request::{Details, Gap, Head, Reads};

use super::buffered_body::{self, BufferedBody};
use super::model_calls;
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
    /// Kept so that the details parsed from it stay counted against the sandbox's limit on buffers.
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
            model_calls::read(egress, head, body, &mut passed.model_call).await?;
            read_details(shared, egress, reads.unwrap_or_default().with_calls(), head, body, &mut passed)
                .await?;
            hold(shared, egress, head, body).await
        };
        Box::pin(held).await?;
    }
    if egress.rules.evaluator.policy.as_ref().is_some_and(|policy| policy.counts_tokens()) {
        Box::pin(model_calls::read(egress, head, body, &mut passed.model_call)).await?;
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
    // Compressed data can carry bytes that decompression drops, so the person must see its size.
    if head.headers.contains_key(CONTENT_ENCODING) {
        head.headers.remove(TRANSFER_ENCODING);
        head.headers.insert(CONTENT_LENGTH, sent.len().into());
    }
    approvals::hold(shared, egress, Some(WholeRequest { head, sent, shown })).await
}

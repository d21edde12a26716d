//! Holds the requests and connections that a policy asks a person about.
//!
//! Nothing of a held attempt leaves the gateway, not even a DNS query. The attempt does not keep its sandbox awake, and
//! the end of the wait wakes the sandbox.

mod display;

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use http::request::Parts;
use porthole_config::Name;
use porthole_config::approval::Scope;
use porthole_config::lifecycle::ActivityKind;
use porthole_config::log::Event;
use porthole_config::policy::{Attempt, Cause, Outcome, Verdict};

use super::approval_queue::{Fingerprint, NewApproval, WaitResult};
use super::egress_attempt::EgressAttempt;
use super::shared::SharedState;
use crate::proxy::failure::Failure;

/// The headers that clients change when they retry. Requests that differ only in these share an approval.
const RETRY_HEADERS: [&str; 7] = [
    "amz-sdk-request",
    "sentry-trace",
    "traceparent",
    "tracestate",
    "x-amzn-trace-id",
    "x-request-id",
    "x-stainless-retry-count",
];

pub(super) struct WholeRequest<'a> {
    pub(super) head: &'a mut Parts,
    pub(super) sent: Bytes,
    /// The body, decompressed.
    pub(super) shown: Bytes,
}

/// Evaluates an attempt, and fails if it is denied. If the outcome is [`Outcome::Asked`], call [`hold`].
pub(super) async fn check(shared: &SharedState, egress: &mut EgressAttempt) -> Result<Outcome, Failure> {
    let verdict = egress.evaluate_or_ask()?;
    let evaluator = &egress.rules.evaluator;
    if verdict.outcome == Outcome::Asked
        || !evaluator.asks_about_addresses()
        || shared.dialer.is_resolved_by_proxy(&egress.attempt.host)
    {
        return Ok(verdict.outcome);
    }
    // The name is allowed, but it may resolve into a range that a rule asks about.
    let peers =
        Box::pin(shared.dialer.peers(&egress.attempt.host, egress.attempt.port)).await.unwrap_or_default();
    let is_asked = |peer: &_| {
        evaluator.evaluate(&Attempt { peer: Some(*peer), ..egress.attempt.clone() }).outcome == Outcome::Asked
    };
    egress.attempt.peer = peers.into_iter().find(is_asked);
    Ok(egress.evaluate_or_ask()?.outcome)
}

/// Returns once the attempt may pass. If a change of policy outdates what is shown, asks again. `request` is `None` for a connection that the gateway does not read.
pub(super) async fn hold(
    shared: &Arc<SharedState>,
    egress: &mut EgressAttempt,
    request: Option<WholeRequest<'_>>,
) -> Result<(), Failure> {
    let mut rule_changes = egress.sandbox.rule_changes();
    let verdict = egress.apply_grants()?;
    if verdict.outcome != Outcome::Asked {
        return Ok(());
    }
    let (scope, secrets) = (Scope::of(&egress.attempt, &verdict), display::secrets_to_add(egress));
    let fingerprint = fingerprint(egress, &scope, &secrets, request.as_ref());
    let shown = request
        .as_ref()
        .map(|request| display::show(shared, egress, request.head, &request.shown))
        .transpose();
    let (shown, body) = shown.map_err(|reason| egress.refuse(Cause::Unreadable, reason))?.unzip();
    let new = NewApproval {
        sandbox: egress.rules.config.id.clone(),
        timeout: Duration::from_secs(egress.rules.evaluator.limits().approval_seconds),
        event: Event { secrets: secrets.clone(), ..egress.event.clone() },
        scope: scope.clone(),
        request: shown,
        headers: request.as_ref().map(|request| request.head.headers.clone()).unwrap_or_default(),
        body: body.unwrap_or_default(),
    };
    let mut waiter =
        shared.approvals.join(fingerprint, new).map_err(|limit| egress.refuse(Cause::Limit, limit))?;
    egress.event.approval = Some(waiter.id().clone());
    egress.sandbox.record(egress.event.clone(), 1);
    // This stays the log's entry if the guest leaves.
    egress.event.set_denied(Cause::Unanswered, "the guest stopped waiting for approval".into());

    let is_as_shown = |egress: &EgressAttempt, verdict: &Verdict| {
        Scope::of(&egress.attempt, verdict) == scope && display::secrets_to_add(egress) == secrets
    };
    let (ending, verdict) = loop {
        let ending = tokio::select! {
            ending = waiter.ending() => Some(ending),
            _ = rule_changes.changed() => None,
        };
        let waiting = egress.event.clone();
        match (ending, egress.apply_grants()) {
            (None, Ok(verdict)) if verdict.outcome == Outcome::Asked && is_as_shown(egress, &verdict) => {
                egress.event = waiting
            }
            ended => break ended,
        }
    };
    egress.sandbox.activity.mark_and_wake(ActivityKind::Outbound);
    let headers = waiter.finish();
    let verdict = verdict?;
    match ending {
        Some(WaitResult::Rejected { by }) => {
            Err(egress.refuse(Cause::Rejected, format!("it was rejected by `{by}`")))
        }
        _ if verdict.outcome != Outcome::Asked => Ok(()),
        _ if !is_as_shown(egress, &verdict) => Box::pin(hold(shared, egress, request)).await,
        Some(WaitResult::Approved) => {
            // The person saw the headers of the first of the identical requests.
            request.into_iter().for_each(|request| request.head.headers.clone_from(&headers));
            egress.attempt.approved_by = Some(scope.approver());
            egress.evaluate()
        }
        Some(WaitResult::ApprovedAnother) => Err(egress
            .refuse(Cause::Rejected, "an identical request was approved once, and has been sent instead")),
        Some(WaitResult::Expired | WaitResult::Withdrawn) | None => {
            Err(egress.refuse(Cause::Unanswered, "nobody approved it in time"))
        }
    }
}

fn fingerprint(
    egress: &EgressAttempt,
    scope: &Scope,
    secrets: &[Name],
    request: Option<&WholeRequest<'_>>,
) -> Fingerprint {
    let head = request.map(|WholeRequest { head, .. }| {
        let mut headers =
            Vec::from_iter(head.headers.iter().filter(|(name, _)| !RETRY_HEADERS.contains(&name.as_str())));
        headers.sort_by_key(|(name, _)| name.as_str());
        (&head.uri, headers)
    });
    let mut digest = Context::new(&SHA256);
    // Debug text quotes and escapes each part, so different requests never have the same text.
    digest.update(
        format!("{:?}\n", (&egress.rules.config.id, egress.event.protocol, scope, secrets, head)).as_bytes(),
    );
    request.iter().for_each(|request| digest.update(&request.sent));
    digest.finish().as_ref().into()
}

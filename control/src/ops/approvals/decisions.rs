//! Approves and rejects held requests.

use std::net::IpAddr;

use porthole_api::model::{Applied, Approve, Decided, NewRules, SuggestedRule};
use porthole_config::Period;
use porthole_wire::approvals::{ApprovalCommand, Decision};
use porthole_wire::host::Refusal;
use porthole_wire::watch::GatewayChange;

use super::grants;
use crate::auth::rights::Right;
use crate::error::{Error, Result};
use crate::held_requests::{Held, not_waiting};
use crate::leader::Leader;
use crate::ops::policies;
use crate::ops::rule_suggestions;
use crate::store::ApiKeyRow;

pub(crate) async fn approve(
    leader: &Leader,
    key: ApiKeyRow,
    held: &Held,
    how: Approve,
) -> Result<Applied<Decided>> {
    let (Approve { period, add_rule, whole_host }, asked) = (how, &held.request.scope);
    if asked.by_ceiling {
        Right::Operate.require(&key, "approving what the ceiling asks about")?;
    }
    let scope = if whole_host { asked.whole_host() } else { Some(asked.clone()) };
    let scope = scope.ok_or_else(|| {
        Error::Conflict(format!(
            "the rule at {} asks about this kind of request, so the whole host cannot be allowed",
            held.request.event.rule
        ))
    })?;
    let _exchange = held.exchange.lock().await;
    if held.ended.is_cancelled() {
        return Err(not_waiting());
    }
    let (unconfirmed, summary) = match (period, add_rule) {
        (Some(_), true) => return Err(Error::Invalid("give either `for` or `add_rule`".into())),
        (Some(Period::Never), false) => {
            return Err(Error::Invalid("`for` must be a duration, such as 15m".into()));
        }
        (None, false) if whole_host => {
            return Err(Error::Invalid("`whole_host` goes with `for` or `add_rule`".into()));
        }
        (None, false) => {
            if !decide(leader, held, &key, true).await? {
                let has_left = !held.ended.is_cancelled() && *held.waiting.lock() == 0;
                let reason =
                    "its client has left, so nothing can be sent; approve it with --for to let a retry pass";
                return Err(if has_left { Error::Conflict(reason.into()) } else { not_waiting() });
            }
            return Ok(Applied::everywhere(decided(held, format!("approved once: {}", scope.describe()))));
        }
        (Some(period @ Period::Seconds(seconds)), false) => {
            let summary = format!("approved for {period}: {}", scope.describe());
            (grants::add(&leader.queue, held, scope, seconds).await?.unconfirmed, summary)
        }
        (None, true)
            if !whole_host && held.request.request.is_some() && asked.host.parse::<IpAddr>().is_ok() =>
        {
            return Err(Error::Conflict(
                "a rule for an address covers its whole port; add --whole-host if you mean that".into(),
            ));
        }
        (None, true) => {
            let SuggestedRule { policy, rule, reason, .. } =
                rule_suggestions::for_held(leader, key.clone(), held, whole_host).await?;
            let (policy, text) =
                policy.zip(rule).ok_or_else(|| Error::Conflict(reason.unwrap_or_default()))?;
            let rule = Vec::from_iter(text.lines().skip(1).map(str::trim)).join(", ");
            let added = policies::add_rules(
                &leader.plugins,
                key.clone(),
                held.sandbox.sibling(&policy),
                NewRules { text },
            )
            .await?;
            let revision = added.result.revision.revision;
            (added.unconfirmed, format!("allowed by revision {revision} of the policy {policy}: {rule}"))
        }
    };
    // The grant or rule has released the requests, or is about to. This also ends the approval at once.
    if unconfirmed.is_empty() {
        let _ = decide(leader, held, &key, true).await;
        held.ended.cancel();
    }
    Ok(Applied { result: decided(held, summary), unconfirmed })
}

pub(crate) async fn reject(leader: &Leader, key: ApiKeyRow, held: &Held) -> Result<Applied<Decided>> {
    let _exchange = held.exchange.lock().await;
    match !held.ended.is_cancelled() && decide(leader, held, &key, false).await? {
        true => {
            Ok(Applied::everywhere(decided(held, format!("rejected: {}", held.request.scope.describe()))))
        }
        false => Err(not_waiting()),
    }
}

/// Returns whether the decision took effect.
async fn decide(leader: &Leader, held: &Held, key: &ApiKeyRow, is_approved: bool) -> Result<bool> {
    let decision = Decision { is_approved, by: key.name.clone() };
    let sent = send(leader, held, ApprovalCommand::Decide { id: held.request.id.clone(), decision }).await;
    if held.decided.is_cancelled() { Ok(true) } else { sent.map(|()| false) }
}

/// The gateway reports its answer before it acknowledges the order, so the answer has arrived when this returns.
pub(super) async fn send(leader: &Leader, held: &Held, order: ApprovalCommand) -> Result<()> {
    let pending = leader.queue.watchers().send(&held.machine, &[GatewayChange::Approval(order)]);
    let is_confirmed = pending.ok_or_else(not_waiting)?.confirmed().await;
    is_confirmed.then_some(()).ok_or(Refusal::HostUnavailable.into())
}

fn decided(held: &Held, summary: String) -> Decided {
    let (tenant, sandbox) = (held.sandbox.tenant.clone(), held.sandbox.name.clone());
    Decided { id: held.request.id.to_string(), tenant, sandbox, summary }
}

//! Handles what a gateway reports of its held requests.

use std::sync::Arc;

use porthole_config::Name;
use porthole_wire::approvals::{ApprovalReport, HeldRequest, MAX_BODY_BYTES};

use super::{audit, webhook};
use crate::error::Result;
use crate::held_requests::{Held, Reported};
use crate::leader::Leader;

/// Above the size of any head and start of a body that a gateway shows, even with every byte escaped.
const MAX_REPORT_BYTES: usize = 512 << 10;

pub(crate) async fn handle(
    leader: &Arc<Leader>,
    machine: &Name,
    reported: &mut Reported,
    report: ApprovalReport,
) -> Result<()> {
    match report {
        ApprovalReport::Held(request) if !is_plausible(&request) => {
            tracing::warn!(%machine, "ignored a gateway's malformed report of a held request")
        }
        ApprovalReport::Held(request) => {
            let (host, sandbox) = (machine.clone(), request.sandbox.clone());
            let Some(row) = leader.queue.transact(move |tx| tx.sandbox_on(&host, &sandbox)).await? else {
                return Ok(());
            };
            let held = Held::new(*request, row.name, row.settings.policy, machine.clone());
            if reported.insert(&held) && leader.installation.approval_webhook.is_some() {
                tokio::spawn(webhook::ask(Arc::clone(leader), held));
            }
        }
        ApprovalReport::Waiting { id, count } => {
            reported.get(&id).into_iter().for_each(|held| *held.waiting.lock() = count)
        }
        ApprovalReport::Decided(id) => {
            reported.get(&id).into_iter().for_each(|held| held.decided.cancel());
            reported.remove(&id);
        }
        ApprovalReport::Ended { id, has_expired } => {
            if let Some(held) = reported.remove(&id).filter(|_| has_expired) {
                let summary =
                    format!("refused, since nobody decided in time: {}", held.request.scope.describe());
                audit::record(&leader.queue, &audit::internal_key("timeout"), &held, "reject", 200, summary)
                    .await?;
            }
        }
        ApprovalReport::Body { id, offset, part } => reported
            .get(&id)
            .into_iter()
            .for_each(|held| _ = held.body_parts.try_send((offset, part.0.clone()))),
    }
    Ok(())
}

/// A person sees the scope, and an added rule is made from the event, so a compromised gateway must not set them apart.
fn is_plausible(held @ HeldRequest { event, scope, request, .. }: &HeldRequest) -> bool {
    event.host.as_ref() == Some(&scope.host)
        && event.port == Some(scope.port)
        && request.as_ref().is_none_or(|request| request.body_bytes <= MAX_BODY_BYTES as u64)
        && serde_json::to_vec(held).is_ok_and(|json| json.len() <= MAX_REPORT_BYTES)
}

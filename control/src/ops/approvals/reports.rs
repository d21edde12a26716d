//! Handles what a gateway reports of its held requests.

use std::sync::Arc;

use porthole_config::Name;
use porthole_wire::approvals::ApprovalReport;

use super::{audit, webhook};
use crate::error::Result;
use crate::held_requests::{Held, Reported};
use crate::leader::Leader;

pub(crate) async fn handle(
    leader: &Arc<Leader>,
    machine: &Name,
    reported: &mut Reported,
    report: ApprovalReport,
) -> Result<()> {
    match report {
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
                audit::record(&leader.queue, &audit::own_key("timeout"), &held, "reject", 200, summary)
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

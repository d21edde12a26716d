//! Stores what gateways have spent of token budgets, and tells the other gateways that share each budget.

use std::sync::Arc;

use porthole_wire::token_budgets::Share;
use porthole_wire::watch::GatewayChange;

use crate::error::Result;
use crate::store::Durability;
use crate::write_queue::WriteQueue;

/// The reporting gateway need not have the sandbox any more, since a call can outlast its sandbox's deletion or
/// migration. An owner's id is secret enough: only the gateways that have had one of its sandboxes know it.
pub(crate) async fn record(queue: &Arc<WriteQueue>, shares: Vec<Share>) -> Result<()> {
    let recorded = queue.commit_as(Durability::Deferred, move |tx, changes| {
        for share in shares {
            let hosts = tx.hosts_sharing_budgets(&share.owner)?;
            if !hosts.is_empty() {
                tx.put_token_share(&share)?;
            }
            // The sender's own host is told too, since two gateways run there during a reload.
            hosts.iter().flatten().for_each(|host| {
                changes.on(host).gateway.push(GatewayChange::TokensSpent(vec![share.clone()]))
            });
        }
        Ok(())
    });
    recorded.await
}

//! Stores what gateways have spent of token budgets, and tells the other gateways that share each budget.

use std::collections::HashSet;
use std::sync::Arc;

use porthole_config::Name;
use porthole_wire::token_budgets::Share;
use porthole_wire::watch::GatewayChange;

use crate::error::Result;
use crate::store::Durability;
use crate::write_queue::WriteQueue;

const MAX_KEY_BYTES: usize = 4096;

/// A machine may report for the budgets of its own sandboxes. A call is settled only after its sandbox's deletion or
/// migration, so the machine may also report for a tenant whose sandbox has just left it.
pub(crate) async fn record(queue: &Arc<WriteQueue>, machine: Name, shares: Vec<Share>) -> Result<()> {
    let departures = queue.publisher.departures.of(&machine);
    let recent_tenants =
        HashSet::<Name>::from_iter(departures.lock().values().map(|(name, _)| name.tenant.clone()));
    let recorded = queue.commit_as(Durability::Deferred, move |tx, changes| {
        for share in shares.into_iter().filter(|share| share.budget.len() <= MAX_KEY_BYTES) {
            let places = tx.places_sharing_budgets(&share.owner)?;
            if places
                .iter()
                .any(|(tenant, host)| host.as_ref() == Some(&machine) || recent_tenants.contains(tenant))
            {
                tx.put_token_share(&share)?;
                // The sender's own host is told too, since two gateways run there during a reload.
                for host in places.iter().filter_map(|(_, host)| host.as_ref()) {
                    changes.on(host).gateway.push(GatewayChange::TokensSpent(vec![share.clone()]));
                }
            }
        }
        Ok(())
    });
    recorded.await
}

//! The hub for everything that follows a commit: applies the change set to control's own in-memory state, and sends it
//! to the roles. That state (placement, departures, aborted migrations) lives here, so that it changes in commit order.

use std::sync::Arc;

use porthole_cluster::Membership;
use porthole_wire::cluster::{ClusterMembers, MembershipUpdate};
use porthole_wire::host::Refusal;
use porthole_wire::migration::MigrationId;
use tokio::sync::broadcast;

use super::departures::RecentDepartures;
use crate::auth::revocation;
use crate::placement::Placement;
use crate::store::MachineRow;
use crate::watch::{ChangeSet, PendingAck, Watchers};

const MAX_QUEUED_ABORTS: usize = 1024;

pub(crate) struct Publisher {
    pub(crate) watchers: Arc<Watchers>,
    pub(crate) placement: Arc<Placement>,
    pub(crate) departures: Arc<RecentDepartures>,
    /// Each aborted migration with its reason, for the API call that waits for that migration.
    pub(crate) aborted_migrations: broadcast::Sender<(MigrationId, Refusal)>,
    membership: Option<Arc<Membership>>,
}

impl Publisher {
    pub(crate) fn new(watchers: Arc<Watchers>, membership: Option<Arc<Membership>>) -> Self {
        Self {
            placement: Arc::new(Placement::new(Arc::clone(&watchers))),
            watchers,
            departures: Arc::default(),
            aborted_migrations: broadcast::Sender::new(MAX_QUEUED_ABORTS),
            membership,
        }
    }

    /// Call this after the commit, and before the next transaction begins.
    pub(super) fn publish(&self, mut changes: ChangeSet) -> Vec<PendingAck> {
        let mut pending =
            changes.machines.take().map(|machines| self.set_machines(machines)).unwrap_or_default();
        changes.aborted_migrations.drain(..).for_each(|abort| _ = self.aborted_migrations.send(abort));
        changes.departed.drain(..).for_each(|row| self.departures.record(row));
        if let Some(valid) = changes.api_keys.take() {
            pending.extend(revocation::announce(&self.watchers, valid));
        }
        pending.extend(self.watchers.publish(changes));
        pending
    }

    /// Applies a new list of machines. A removed machine gets the list as its last update.
    pub(crate) fn set_machines(&self, machines: Vec<MachineRow>) -> Vec<PendingAck> {
        let (members, mut pending) = (members_of(&machines), Vec::new());
        if let Some(membership) = self.membership.as_ref().filter(|known| known.members() != members) {
            let update = MembershipUpdate { identity: None, members: Some(members.clone()) };
            pending.extend(self.watchers.all().iter().map(|stream| stream.announce(update.clone())));
            pending.retain(|ack| {
                members.iter().any(|member| ack.role_instance.host.as_ref() == Some(&member.name))
            });
            if let Err(error) = membership.adopt(update) {
                tracing::warn!(%error, "cannot save the list of machines");
            }
        }
        self.watchers.set_members(&members);
        self.placement.set_machines(machines);
        pending
    }
}

pub(crate) fn members_of(machines: &[MachineRow]) -> ClusterMembers {
    machines.iter().map(|row| row.member.clone()).collect()
}

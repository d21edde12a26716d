//! The watch streams of all roles on all machines. Routes each change to the streams that need it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use porthole_api::model::RoleInstance;
use porthole_config::{Name, ScopedName};
use porthole_wire::Role;
use porthole_wire::cluster::Member;
use porthole_wire::watch::{EdgeChange, Update};
use tokio::time::timeout;

use super::change_set::{ChangeSet, MachineChanges};
use super::encoding::{Change, EncodedChange, encode};
use super::grants::{Grant, Grants};
use super::messages;
use super::stream::{PendingAck, WatchStream};

const STATUS_TIMEOUT: Duration = Duration::from_secs(1);

/// One role on one machine, at the other end of a watch stream.
#[derive(Clone)]
pub(crate) struct Watcher {
    pub(crate) machine: Name,
    pub(crate) role: Role,
}

pub(crate) struct Watchers {
    pub(crate) is_cluster: bool,
    /// The machine of this control. It has no stream for a standby.
    pub(crate) own_machine: Name,
    streams: Mutex<BTreeMap<Role, BTreeMap<Name, Arc<WatchStream>>>>,
    /// For the controls on this machine that a reload has replaced, and that still serve API calls.
    pub(crate) draining_controls: Arc<WatchStream>,
    grants: Mutex<HashMap<Name, Grants>>,
}

impl Watchers {
    pub(crate) fn new(own_machine: Name, is_cluster: bool) -> Self {
        let instance = RoleInstance { role: Role::Control, host: is_cluster.then(|| own_machine.clone()) };
        let draining_controls = Arc::new(WatchStream::for_predecessors(instance));
        let (streams, grants) = Default::default();
        Self { is_cluster, own_machine, draining_controls, streams, grants }
    }

    /// Opens streams for new members. A removed member's streams deliver what has been published, and then close.
    pub(crate) fn set_members(&self, members: &[Member]) {
        let mut streams = self.streams.lock();
        for role in Role::ALL.into_iter().filter(|role| self.is_cluster || *role != Role::Tunnel) {
            let runs_role = |member: &&Member| {
                member.roles.contains(&role.machine_role())
                    && (role, &member.name) != (Role::Control, &self.own_machine)
            };
            let mut former = streams.remove(&role).unwrap_or_default();
            let mut stream_of = |name: &Name| {
                let instance = RoleInstance { role, host: self.is_cluster.then(|| name.clone()) };
                (name.clone(), former.remove(name).unwrap_or_else(|| Arc::new(WatchStream::new(instance))))
            };
            let current = members.iter().filter(runs_role).map(|member| stream_of(&member.name));
            streams.insert(role, current.collect());
            former.values().for_each(|stream| stream.close());
        }
    }

    pub(crate) fn of(&self, machine: &Name, role: Role) -> Option<Arc<WatchStream>> {
        self.streams.lock().get(&role)?.get(machine).cloned()
    }

    pub(crate) fn with_role(&self, role: Role) -> Vec<(Name, Arc<WatchStream>)> {
        self.streams.lock().get(&role).cloned().into_iter().flatten().collect()
    }

    pub(crate) fn all(&self) -> Vec<Arc<WatchStream>> {
        self.streams.lock().values().flat_map(BTreeMap::values).cloned().collect()
    }

    pub(crate) fn all_with_draining_controls(&self) -> Vec<Arc<WatchStream>> {
        self.all().into_iter().chain([Arc::clone(&self.draining_controls)]).collect()
    }

    /// Makes every role reconnect, and so catch up with the store.
    pub(crate) fn disconnect_all(&self) {
        self.all_with_draining_controls().iter().for_each(|stream| stream.disconnect());
    }

    /// Waits briefly until the store has every status that these hosts have reported so far.
    pub(crate) async fn await_statuses(&self, hosts: impl IntoIterator<Item = Name>) {
        let streams = BTreeSet::from_iter(hosts).into_iter().filter_map(|host| self.of(&host, Role::Host));
        // A host's reports are stored before its acknowledgement of a later update is read.
        let ready = streams.filter(|stream| stream.is_ready());
        let pending = Vec::from_iter(ready.map(|stream| stream.publish(Vec::new())));
        let _ = timeout(STATUS_TIMEOUT, unconfirmed(pending)).await;
    }

    /// Does not wait in a cluster, where a list may lag by a moment rather than wait for the slowest host.
    pub(crate) async fn await_statuses_unless_cluster(&self) {
        self.await_statuses((!self.is_cluster).then(Name::first_machine)).await;
    }

    /// Whether each role of a machine is running and up to date.
    pub(crate) fn is_ready(&self, machine: &Name, roles: impl IntoIterator<Item = Role>) -> bool {
        let streams = self.streams.lock();
        roles.into_iter().filter_map(|role| streams.get(&role)?.get(machine)).all(|stream| stream.is_ready())
    }

    pub(crate) fn send<C: Change>(&self, machine: &Name, changes: &[C]) -> Option<PendingAck> {
        Some(self.of(machine, C::ROLE)?.publish(encode(changes)))
    }

    pub(crate) fn broadcast<C: Change>(&self, changes: &[C]) -> Vec<PendingAck> {
        let changes = encode(changes);
        self.with_role(C::ROLE).iter().map(|(_, stream)| stream.publish(changes.clone())).collect()
    }

    pub(crate) fn publish(&self, changes: ChangeSet) -> Vec<PendingAck> {
        let ChangeSet { edge, requested_route, gateway, granted, policies, mut hosts, position, .. } =
            changes;
        let send = |stream: &WatchStream, changes| stream.send(Update { position, ..Update::of(changes) });
        let (edges, edge) =
            (if edge.is_empty() { Vec::new() } else { self.with_role(Role::Edge) }, encode(&edge));
        let mut pending = Vec::from_iter(edges.iter().map(|(_, stream)| send(stream, edge.clone())));
        if let Some((machine, route)) = requested_route {
            self.send(&machine, &[EdgeChange::RequestedRoute(route)]);
        }
        if !gateway.is_empty() || !granted.is_empty() {
            self.with_role(Role::Gateway)
                .into_iter()
                .for_each(|(machine, _)| _ = hosts.entry(machine).or_default());
        }
        let for_all_gateways = encode(&gateway);
        let granted = Vec::from_iter(granted.into_iter().map(|(grant, change)| (grant, change.encode())));
        let withdraw = |grant| messages::withdraw(grant).as_ref().map(Change::encode);
        for (machine, MachineChanges { gateway, host, needs, mut provisions }) in hosts {
            let mut grants = self.grants.lock();
            let grants = grants.entry(machine.clone()).or_default();
            let has_changed = |grant: &Grant| matches!(grant, Grant::Policy(name) if policies.contains(name));
            provisions.retain(|grant, _| !grants.include(grant) || has_changed(grant));
            let withdrawn = grants.update(needs);
            // A gateway without the grant must confirm too, since it may have missed the withdrawal.
            let provide_or_withdraw = |(grant, change): &(Grant, EncodedChange)| {
                if grants.include(grant) { Some(change.clone()) } else { withdraw(grant.clone()) }
            };
            let mut for_gateway = for_all_gateways.clone();
            for_gateway.extend(granted.iter().filter_map(provide_or_withdraw));
            for_gateway.extend(provisions.values().flatten().chain(&gateway).map(Change::encode));
            for_gateway.extend(withdrawn.into_iter().filter_map(withdraw));
            for (role, changes) in [(Role::Gateway, for_gateway), (Role::Host, encode(&host))] {
                let stream = self.of(&machine, role).filter(|_| !changes.is_empty());
                pending.extend(stream.map(|stream| send(&stream, changes)));
            }
        }
        pending
    }

    pub(crate) fn may_replace(&self, machine: &Name, secret: &ScopedName) -> bool {
        self.grants.lock().get(machine).is_some_and(|grants| grants.include(&Grant::Rotation(secret.clone())))
    }

    /// Replaces a gateway's grants with those of its new stream.
    pub(crate) fn set_grants(&self, machine: Name, grants: Grants) {
        self.grants.lock().insert(machine, grants);
    }
}

/// Waits for the acknowledgements, and returns the roles that did not confirm in time.
pub(crate) async fn unconfirmed(updates: impl IntoIterator<Item = PendingAck>) -> Vec<RoleInstance> {
    let outcomes = updates.into_iter().map(|pending| async move {
        let instance = pending.role_instance.clone();
        (!pending.confirmed().await).then_some(instance)
    });
    let mut missing = Vec::from_iter(futures_util::future::join_all(outcomes).await.into_iter().flatten());
    missing.sort();
    missing.dedup();
    missing
}

//! Subscribes a role to its watch stream.
//!
//! After a change of leader every role does this at once. So in a cluster a reader prepares the first update, and the
//! writer only checks that it is still current. A role that has missed nothing resumes without a snapshot.

use std::sync::Arc;

use porthole_runtime::channel::Sender;
use porthole_runtime::metrics;
use porthole_wire::Role;
use porthole_wire::cluster::MembershipUpdate;
use porthole_wire::watch::{Hello, StandbyChange, Update};

use crate::cluster::identities;
use crate::credentials::provisioning;
use crate::error::Result;
use crate::leader::Leader;
use crate::store::{Store, Tx};
use crate::watch::snapshots::StreamStart;
use crate::watch::{EncodedChange, WatchStream, Watcher, encode};

struct Subscriber {
    leader: Arc<Leader>,
    watcher: Watcher,
    hello: Hello,
}

/// Sends the first update, and returns the subscription's id.
pub(super) async fn subscribe(
    leader: &Arc<Leader>,
    watcher: Watcher,
    hello: Hello,
    updates: Sender<Update<EncodedChange>>,
    stream: Arc<WatchStream>,
) -> Result<u64> {
    let (queue, subscriber) =
        (&leader.queue, Arc::new(Subscriber { leader: Arc::clone(leader), watcher, hello }));
    let subscribe = async {
        let (mut prepared, generation) = (None, queue.shared.generation());
        if leader.membership.is_some() {
            let subscriber = Arc::clone(&subscriber);
            // This fails if it would have to generate a key, which the writer then does.
            prepared = queue.read(move |tx| subscriber.read_start(tx)).await.ok();
        }
        let subscribed = queue.with_store(move |store| {
            // The reader may have combined new rows with a cached policy that was out of date.
            let prepared = prepared.filter(|_| store.shared.generation() == generation);
            let first = subscriber.first_update(store, prepared)?;
            Ok(stream.subscribe(subscriber.hello.pid, updates, first))
        });
        subscribed.await
    };
    queue.lanes.for_subscriptions().run(subscribe).await
}

impl Subscriber {
    fn read_start(&self, tx: &Tx<'_>) -> Result<StreamStart> {
        let Self { leader, watcher, hello } = self;
        let mut start = StreamStart::read(tx, watcher, leader.membership.as_ref().map(|_| hello))?;
        if let Some(membership) = &leader.membership {
            let identity = Some(identities::issue_to(tx, membership, watcher)?);
            start.update.membership_update = Some(MembershipUpdate { identity, members: None });
        }
        Ok(start)
    }

    fn first_update(
        &self,
        store: &mut Store,
        prepared: Option<StreamStart>,
    ) -> Result<Update<EncodedChange>> {
        let Self { leader, watcher: Watcher { machine, role }, hello } = self;
        let has_position =
            leader.membership.is_some() && matches!(role, Role::Edge | Role::Gateway | Role::Host);
        let StreamStart { mut update, grants } = store.transact(|tx| match prepared {
            // The machine may have been removed meanwhile.
            Some(start) if !has_position => tx.machine(machine).map(|_| start),
            Some(start)
                if start.update.position.is_some()
                    && start.update.position == tx.position(*role, machine)? =>
            {
                Ok(start)
            }
            _ if has_position => tx.add_position(*role, machine).and_then(|()| self.read_start(tx)),
            _ => self.read_start(tx),
        })?;
        if let Some(grants) = grants {
            leader.queue.watchers().set_grants(machine.clone(), grants);
        }
        if let Some((membership, first)) = leader.membership.as_ref().zip(update.membership_update.as_mut()) {
            first.members = (hello.members != membership.members_digest()).then(|| membership.members());
        }
        if has_position {
            metrics::WATCH_STARTS.add(update.is_resumed.into(), 1);
        }
        if *role == Role::Control {
            update.changes = encode(&self.standby_snapshot(store)?);
        }
        Ok(update)
    }

    fn standby_snapshot(&self, store: &mut Store) -> Result<Vec<StandbyChange>> {
        let valid = StandbyChange::ValidApiKeys(store.transact(|tx| tx.api_key_fingerprints())?);
        let keys = (self.watcher.machine != self.leader.queue.watchers().own_machine)
            .then(|| provisioning::standby_keys(&self.leader.installation, store))
            .transpose()?;
        Ok(keys.into_iter().chain([valid]).collect())
    }
}

//! The feeds of all roles on all machines, and which of them is told what.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use porthole_api::model::Post;
use porthole_config::{Name, ScopedName};
use porthole_wire::Role;
use porthole_wire::cluster::Member;
use porthole_wire::plugins::PluginChange;
use porthole_wire::watch::GatewayChange;

use crate::change::{Change, Encoded, encode};
use crate::feed::{Feed, Pending};
use crate::news::{HostNews, News};
use crate::rations::Rations;

pub(crate) struct Feeds {
    is_cluster: bool,
    /// This control's machine, which has no deputy.
    own: Name,
    feeds: Mutex<BTreeMap<Role, BTreeMap<Name, Arc<Feed>>>>,
    /// For the controls that reloads have replaced on this machine, and that still serve calls.
    pub(crate) replaced_controls: Arc<Feed>,
    rations: Mutex<HashMap<Name, Rations>>,
}

impl Feeds {
    pub(crate) fn new(own: Name, is_cluster: bool) -> Self {
        let post = Post { role: Role::Control, host: is_cluster.then(|| own.clone()) };
        let replaced_controls = Arc::new(Feed::for_predecessors(post));
        Self { is_cluster, own, replaced_controls, feeds: Mutex::default(), rations: Mutex::default() }
    }

    /// A role that is left out gets what has been published so far, and is then hung up on.
    pub(crate) fn enrol(&self, members: &[Member]) {
        let mut feeds = lock(&self.feeds);
        for role in Role::ALL.into_iter().filter(|role| self.is_cluster || *role != Role::Tunnel) {
            let has_it = |member: &&Member| {
                member.duties.contains(&role.machine_role())
                    && (role, &member.name) != (Role::Control, &self.own)
            };
            let mut former = feeds.remove(&role).unwrap_or_default();
            let mut feed_of = |name: &Name| {
                let new = || Arc::new(Feed::new(Post { role, host: self.is_cluster.then(|| name.clone()) }));
                former.remove(name).unwrap_or_else(new)
            };
            feeds.insert(
                role,
                members
                    .iter()
                    .filter(has_it)
                    .map(|member| (member.name.clone(), feed_of(&member.name)))
                    .collect(),
            );
            former.values().for_each(|feed| feed.close());
        }
    }

    pub(crate) fn of(&self, machine: &Name, role: Role) -> Option<Arc<Feed>> {
        lock(&self.feeds).get(&role)?.get(machine).cloned()
    }

    pub(crate) fn with_role(&self, role: Role) -> Vec<(Name, Arc<Feed>)> {
        lock(&self.feeds).get(&role).cloned().into_iter().flatten().collect()
    }

    pub(crate) fn all(&self) -> Vec<Arc<Feed>> {
        lock(&self.feeds).values().flat_map(BTreeMap::values).cloned().collect()
    }

    pub(crate) fn all_with_replaced_controls(&self) -> Vec<Arc<Feed>> {
        self.all().into_iter().chain([Arc::clone(&self.replaced_controls)]).collect()
    }

    /// Whether each role of a machine is running and up to date.
    pub(crate) fn is_ready(&self, machine: &Name, roles: impl IntoIterator<Item = Role>) -> bool {
        let feeds = lock(&self.feeds);
        roles.into_iter().filter_map(|role| feeds.get(&role)?.get(machine)).all(|feed| feed.is_ready())
    }

    pub(crate) fn tell<C: Change>(&self, machine: &Name, changes: &[C]) -> Option<Pending> {
        Some(self.of(machine, C::ROLE)?.publish(encode(changes)))
    }

    pub(crate) fn tell_all<C: Change>(&self, changes: &[C]) -> Vec<Pending> {
        let changes = encode(changes);
        self.with_role(C::ROLE).iter().map(|(_, feed)| feed.publish(changes.clone())).collect()
    }

    pub(crate) fn publish(&self, news: News) -> Vec<Pending> {
        let News { edge, gateway, secrets, mut hosts, .. } = news;
        let mut pending = if edge.is_empty() { Vec::new() } else { self.tell_all(&edge) };
        if !gateway.is_empty() || !secrets.is_empty() {
            self.with_role(Role::Gateway)
                .into_iter()
                .for_each(|(machine, _)| _ = hosts.entry(machine).or_default());
        }
        let common = encode(&gateway);
        for (machine, HostNews { gateway, host, needs, .. }) in hosts {
            let mut rations = lock(&self.rations);
            let rations = rations.entry(machine.clone()).or_default();
            let withdrawn = rations.revise(needs);
            let share = |(name, change): &(ScopedName, GatewayChange)| {
                if rations.include(name) { change.encode() } else { withdraw(name) }
            };
            let for_gateway = common.iter().cloned().chain(secrets.iter().map(share)).chain(encode(&gateway));
            let for_gateway = Vec::from_iter(for_gateway.chain(withdrawn.iter().map(withdraw)));
            for (role, changes) in [(Role::Gateway, for_gateway), (Role::Host, encode(&host))] {
                pending.extend(
                    self.of(&machine, role).filter(|_| !changes.is_empty()).map(|feed| feed.publish(changes)),
                );
            }
        }
        pending
    }

    pub(crate) fn may_replace(&self, machine: &Name, secret: &ScopedName) -> bool {
        lock(&self.rations).get(machine).is_some_and(|rations| rations.may_replace(secret))
    }

    /// For a gateway that is being given a snapshot.
    pub(crate) fn set_rations(&self, machine: Name, rations: Rations) {
        lock(&self.rations).insert(machine, rations);
    }
}

/// The roles that do not confirm these in time.
pub(crate) async fn unconfirmed(updates: impl IntoIterator<Item = Pending>) -> Vec<Post> {
    let silences = updates.into_iter().map(|pending| async move {
        let post = pending.post.clone();
        (!pending.confirmed().await).then_some(post)
    });
    let mut silent = Vec::from_iter(futures_util::future::join_all(silences).await.into_iter().flatten());
    silent.sort();
    silent.dedup();
    silent
}

fn withdraw(secret: &ScopedName) -> Encoded {
    GatewayChange::Kit(PluginChange::SecretDeleted(secret.clone())).encode()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

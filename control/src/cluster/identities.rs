//! Issues and renews the roles' identities: the certificates and keys for mutual TLS inside a cluster.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use porthole_cluster::Membership;
use porthole_config::Name;
use porthole_wire::Role;
use porthole_wire::cluster::{MembershipUpdate, RoleIdentity};
use tokio::time::sleep;

use crate::error::Result;
use crate::store::{Purpose, Tx};
use crate::watch::Watcher;
use crate::write_queue::WriteQueue;

pub(crate) fn issue(
    tx: &Tx<'_>,
    membership: &Membership,
    machine: &Name,
    role: Role,
) -> Result<RoleIdentity> {
    let lifetime = membership.settings.certificate_lifetime.duration().unwrap_or_default();
    let identity =
        porthole_cluster::issue_identity(&tx.authority(Purpose::Cluster)?, machine, role, lifetime);
    Ok(identity.map_err(anyhow::Error::new)?)
}

pub(crate) fn issue_to(tx: &Tx<'_>, membership: &Membership, watcher: &Watcher) -> Result<RoleIdentity> {
    issue(tx, membership, &tx.machine(&watcher.machine)?.member.id, watcher.role)
}

/// Renews a role's identity after a third of its lifetime, so that a machine can be down for the other two thirds.
/// Does nothing outside a cluster.
pub(crate) async fn keep_renewing(
    queue: &Arc<WriteQueue>,
    membership: Option<&Arc<Membership>>,
    watcher: &Watcher,
) -> ! {
    let Some(membership) = membership else { match std::future::pending::<Infallible>().await {} };
    let lifetime = membership.settings.certificate_lifetime.duration();
    loop {
        sleep(lifetime.unwrap_or(Duration::MAX) / 3).await;
        let (watcher, membership, watchers) =
            (watcher.clone(), Arc::clone(membership), Arc::clone(queue.watchers()));
        let renewed = queue.with_store(move |store| {
            let identity = store.transact(|tx| issue_to(tx, &membership, &watcher))?;
            let update = MembershipUpdate { identity: Some(identity), members: None };
            match watchers.of(&watcher.machine, watcher.role) {
                Some(stream) => _ = stream.announce(update),
                None if watcher.machine == watchers.own_machine => membership.adopt(update)?,
                None => {}
            }
            Ok(())
        });
        if let Err(error) = renewed.await {
            tracing::warn!(%error, "cannot renew a role's certificate");
        }
    }
}

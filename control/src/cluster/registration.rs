//! Keeps the rows of machines up to date: the leader's own row, and the addresses that other machines report.

use std::net::SocketAddr;
use std::sync::Arc;

use porthole_cluster::Membership;
use porthole_config::Name;
use porthole_config::settings::MachineRole;
use porthole_runtime::StateDir;
use porthole_wire::Role;
use porthole_wire::cluster::MembershipUpdate;

use super::identities;
use crate::error::{Error, Result};
use crate::store::files::MOVED_DATABASE;
use crate::store::{Labels, MachineRow, Tx};
use crate::watch::Watcher;
use crate::write_queue::{WriteQueue, members_of};

/// Finds and updates the row of this control's machine, and returns the machine's name. The first control founds the
/// cluster.
pub(crate) fn register_self(tx: &Tx<'_>, membership: Option<&Membership>, state: &StateDir) -> Result<Name> {
    let (machines, first) = (tx.machines()?, Name::first_machine());
    let with_name = |name: &Name| machines.iter().find(|row| row.member.name == *name).cloned();
    let founder = || {
        with_name(&first)
            .unwrap_or_else(|| MachineRow::new(first.clone(), MachineRole::ALL.into(), Labels::new()))
    };
    let refuse = |reason: &str| Err(Error::Conflict(reason.into()));
    let Some(membership) = membership else {
        let mut own = founder();
        own.member.roles = MachineRole::ALL.into();
        return match machines.iter().all(|row| row.member.name == first) {
            // Skips a needless write, so that control can start on a full disk.
            true if with_name(&first).is_some_and(|before| before.member == own.member) => Ok(first),
            true => tx.put_machine(&own).map(|()| first),
            false => refuse("this store is that of a cluster, so the settings need [cluster]"),
        };
    };
    // A machine with no identity may claim to be `first` only if the store was moved from its folder. Two machines
    // with one name would run the same sandboxes.
    let has_had_the_store = state.of(Role::Control).join(MOVED_DATABASE).exists();
    let registered =
        membership.identity().map(|identity| machines.iter().find(|row| row.member.id == identity.machine));
    let mut own = match registered {
        Some(Some(own)) => own.clone(),
        _ if membership.name() == first && !tx.has_founded_cluster()? => founder(),
        None if has_had_the_store => founder(),
        None => {
            return refuse(
                "this store is that of a cluster which this machine has not joined; run `porthole join`",
            );
        }
        Some(None) => {
            return refuse(
                "this machine has been removed from its cluster, or [store] url names another's database",
            );
        }
    };
    let settings = &membership.settings;
    if !settings.roles.contains(&MachineRole::Host) && !tx.sandboxes_on(&own.member.name)?.is_empty() {
        return refuse(
            "this machine has sandboxes, so [cluster] roles must name `host` until it has been drained",
        );
    }
    (own.member.roles, own.member.control, own.member.tunnel) =
        (settings.roles.clone(), settings.control(), settings.tunnel());
    // Write even if nothing has changed. The commit waits for PostgreSQL's synchronous standby, which then has
    // everything that this leader will read.
    tx.put_machine(&own)?;
    let identity = identities::issue(tx, membership, &own.member.id, Role::Control)?;
    membership
        .adopt(MembershipUpdate { identity: Some(identity), members: Some(members_of(&tx.machines()?)) })?;
    Ok(own.member.name)
}

/// Stores the address that a role reports, because a machine's settings may have changed since it joined.
pub(crate) async fn update_address(
    queue: &Arc<WriteQueue>,
    watcher: Watcher,
    address: Option<SocketAddr>,
) -> Result<()> {
    let Some(address) = address else { return Ok(()) };
    let updated = queue.commit(move |tx, changes| {
        let mut row = tx.machine(&watcher.machine)?;
        let known = match watcher.role {
            Role::Control => &mut row.member.control,
            Role::Tunnel => &mut row.member.tunnel,
            _ => return Ok(()),
        };
        if known.replace(address) != Some(address) {
            tx.put_machine(&row)?;
            changes.update_machines(tx)?;
        }
        Ok(())
    });
    updated.await
}

//! Invites, changes, drains and removes the machines of a cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use porthole_api::model::{Applied, Drained, JoinToken, Machine, MachineChange, Named, NewMachine};
use porthole_cluster::join::Token;
use porthole_config::lifecycle::{Cause, State, Status};
use porthole_config::sandbox::Driver;
use porthole_config::settings::MachineRole;
use porthole_config::{Name, Period, Secret};
use porthole_wire::Role;
use porthole_wire::host::Refusal;

use super::migration::{self, Destination};
use super::{labels, snapshot_archive};
use crate::error::{Error, Result};
use crate::host_calls::Hosts;
use crate::images::collector;
use crate::leader::Leader;
use crate::random;
use crate::store::{Invitation, MachineRow, Purpose, SandboxRow, Tx, Upload};
use crate::watch::ChangeSet;
use crate::write_queue::WriteQueue;

const TOKEN_LIFETIME: Period = Period::Seconds(3600);
const MOVES_AT_ONCE: usize = 2;

pub(crate) async fn list(hosts: &Hosts) -> Result<Vec<Machine>> {
    let machines = hosts.queue.read(|tx| tx.machines()).await?;
    Ok(machines.into_iter().map(|row| to_api(hosts, row)).collect())
}

pub(crate) async fn invite(leader: &Leader, new: NewMachine) -> Result<JoinToken> {
    let NewMachine { name, roles, labels, ttl } = new;
    let members = leader.membership.as_ref().ok_or_else(no_cluster)?.members();
    let controls = members.iter().filter_map(|member| member.control).collect();
    labels::check(&labels)?;
    let ttl =
        ttl.unwrap_or(TOKEN_LIFETIME).duration().ok_or(Error::Invalid("a join token must expire".into()))?;
    let expires_at =
        Timestamp::from_second((Timestamp::now() + ttl).as_second()).map_err(anyhow::Error::new)?;
    let roles = if roles.is_empty() { [MachineRole::Host].into() } else { roles };
    let invitation = Invitation { name, roles, labels, expires_at };
    let invited = leader.queue.transact(move |tx| {
        let secret = Secret::new(random::text::<48>());
        tx.invite(&invitation, &secret)?;
        let token = Token { controls, root: tx.authority(Purpose::Cluster)?.certificate, secret }.encode();
        Ok(JoinToken { name: invitation.name, token: token.expose().into(), expires_at })
    });
    invited.await
}

pub(crate) async fn change(hosts: &Hosts, name: Name, change: MachineChange) -> Result<Machine> {
    update(&hosts.queue, name, change).await.map(|row| to_api(hosts, row))
}

pub(crate) async fn drain(leader: &Leader, name: Name) -> Result<Drained> {
    let hosts = &*leader.hosts;
    if !hosts.watchers.is_cluster {
        return Err(no_cluster());
    }
    let queue = &hosts.queue;

    let host =
        update(queue, name, MachineChange { draining: Some(true), ..MachineChange::default() }).await?;
    let host = &host.member.name;
    let found = queue.commit({
        let host = host.clone();
        move |tx, changes| {
            migration::abort_arrivals(tx, changes, &host)?;
            tx.sandboxes_on(&host)
        }
    });
    let rows = found.await?;
    let count = rows.len();
    let send = |row: SandboxRow| async move {
        let name = format!("{}/{}", row.name.tenant, row.name.name);
        match move_off(hosts, row, host).await {
            Ok(()) | Err(Error::Host(Refusal::NoSandbox)) => None,
            Err(error) => Some((name, error.to_string())),
        }
    };
    let outcomes: Vec<_> = stream::iter(rows).map(send).buffer_unordered(MOVES_AT_ONCE).collect().await;
    let mut left = BTreeMap::from_iter(outcomes.into_iter().flatten());
    let moved = (count - left.len()) as u64;
    left.extend(snapshot_archive::evacuate(hosts, host).await?);
    if let Err(error) = collector::collect(hosts, leader.settings().images.keep_unused).await {
        tracing::warn!(%error, "cannot collect a drained host's images");
    }
    Ok(Drained { moved, left })
}

/// Moves a sandbox off `host`. Another call may be moving the sandbox, or may have moved it since the drain began.
async fn move_off(hosts: &Hosts, row: SandboxRow, host: &Name) -> Result<()> {
    let row = hosts.reload(row.id).await?;
    match migration::await_finished(hosts, row).await? {
        row if row.host.as_ref() != Some(host) => Ok(()),
        // A move would take the slot to another host, and leave the guest behind with no network.
        row if row.settings.spec.driver == Driver::External => Err(Error::Conflict(format!(
            "it is external: have its platform move the guest, and run `porthole sandbox move {} HOST`",
            row.name.name
        ))),
        row => migration::migrate(hosts, row, Destination::Host(None)).await,
    }
}

pub(crate) async fn remove(queue: &Arc<WriteQueue>, name: Name, force: bool) -> Result<Applied<Named>> {
    let other_host = queue.publisher.placement.any_host_but(Some(&name));
    if name == queue.watchers().own_machine {
        return Err(Error::Conflict(format!(
            "the leader is on `{name}`; stop that first, so that a standby takes over"
        )));
    }
    let removed = queue.apply(move |tx, changes| {
        if !tx.is_invited(&name)? {
            tx.machine(&name)?;
        }
        for row in tx.sandboxes_in_migration()?.into_iter().filter(|row| [row.host.as_ref(), row.destination()].contains(&Some(&name))) {
            migration::abort(tx, changes, row, Refusal::Failed(format!("the host `{name}` has been removed")))?;
        }
        let (rows, snapshots) = (tx.sandboxes_on(&name)?, tx.snapshots_on(&name)?.iter().filter(|row| !row.is_archived()).count());
        if !force && rows.len() + snapshots > 0 {
            return Err(Error::Conflict(format!(
                "`{name}` still has sandboxes ({}) or snapshots ({snapshots}): drain it, or give up their disks with --force",
                rows.len()
            )));
        }
        rows.into_iter().try_for_each(|row| orphan(tx, changes, row, &name))?;
        other_host.iter().try_for_each(|other| reassign_archive_cleanups(tx, changes, &name, other))?;
        tx.delete_machine(&name)?;
        changes.update_machines(tx)?;
        Ok(Named { name })
    });
    removed.await
}

/// Has `to` delete the objects in the archive that the removed host `from` no longer can.
fn reassign_archive_cleanups(tx: &Tx<'_>, changes: &mut ChangeSet, from: &Name, to: &Name) -> Result<()> {
    for (id, archived) in tx.pending_cleanups(from)? {
        // The order also deletes the sandbox's files, and a sandbox that has moved may be on `to`.
        if archived.is_some() && tx.sandbox_with_id(&id)?.is_none() {
            changes.order_cleanup(tx, &id, to, archived)?;
        }
    }
    let mut unfinished = tx.snapshots_on(from)?.into_iter().filter(|row| row.upload == Some(Upload::Begun));
    unfinished.try_for_each(|row| changes.order_object_deletion(tx, &row.id, to))
}

/// Detaches a sandbox from a host that has been removed.
fn orphan(tx: &Tx<'_>, changes: &mut ChangeSet, mut row: SandboxRow, host: &Name) -> Result<()> {
    (row.host, row.origin) = (None, None);
    tx.set_location(&row)?;
    let (state, failure) = match row.archive_record {
        Some(_) => (State::Archived, None),
        None => (State::Failed, Some(format!("its host `{host}` was removed, with its memory and its disk"))),
    };
    let status = Status { state, cause: Cause::ApiCall, failure, ..row.status.clone() };
    tx.set_status(&mut row, status, Timestamp::now())?;
    changes.update_route(tx, &row)
}

async fn update(queue: &Arc<WriteQueue>, name: Name, change: MachineChange) -> Result<MachineRow> {
    let changed = queue.commit(move |tx, changes| {
        let mut row = tx.machine(&name)?;
        if change.draining.is_some() && !row.member.roles.contains(&MachineRole::Host) {
            return Err(Error::Conflict(format!("`{name}` runs no sandboxes")));
        }
        row.is_draining = change.draining.unwrap_or(row.is_draining);
        labels::merge(&mut row.labels, change.labels);
        labels::check(&row.labels)?;
        tx.put_machine(&row)?;
        changes.update_machines(tx)?;
        Ok(row)
    });
    changed.await
}

fn to_api(hosts: &Hosts, MachineRow { member, labels, is_draining }: MachineRow) -> Machine {
    let load = hosts.placement.load_of(&member.name);
    Machine {
        ready: hosts.watchers.is_ready(&member.name, Role::ALL),
        is_leader: member.name == hosts.watchers.own_machine,
        address: member.tunnel.or(member.control).map(|address| address.ip()),
        sandboxes: load.map(|load| load.sandboxes),
        memory_bytes: load.map(|load| load.memory),
        memory_bytes_used: load.map(|load| load.reserved),
        name: member.name,
        roles: member.roles,
        draining: is_draining,
        labels,
    }
}

fn no_cluster() -> Error {
    Error::Conflict("this installation is not a cluster: the settings need [store] url and [cluster]".into())
}

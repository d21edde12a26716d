//! What the control in office does for a cluster. Its office is a lock in PostgreSQL, and the others are deputies.

pub(crate) mod port;
pub(crate) mod standby;

mod admission;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use porthole_api::model::Labels;
use porthole_cluster::Membership;
use porthole_config::Name;
use porthole_config::settings::MachineRole;
use porthole_runtime::StateDir;
use porthole_wire::Role;
use porthole_wire::cluster::{ClusterMembers, MembershipUpdate, RoleIdentity};
use porthole_wire::watch::{BackupKeyFile, MasterKey, StandbyChange};
use tokio::time::sleep;

use crate::error::{Error, Result};
use crate::roles::Subscriber;
use crate::service::Service;
use crate::store::{MOVED, MachineRow, Purpose, Store, Tx};
use crate::{backup_key_file, first_key, migration, roots};

const HEARTBEAT_PAUSE: Duration = Duration::from_secs(2);

/// Finds out which machine this control is on, and returns its name. The first one founds the cluster.
pub(crate) fn take_seat(tx: &Tx<'_>, membership: Option<&Membership>, state: &StateDir) -> Result<Name> {
    let (machines, first) = (tx.machines()?, Name::first_machine());
    let with_name = |name: &Name| machines.iter().find(|row| row.member.name == *name).cloned();
    let founder = || {
        with_name(&first)
            .unwrap_or_else(|| MachineRow::new(first.clone(), MachineRole::ALL.into(), Labels::new()))
    };
    let refuse = |reason: &str| Err(Error::Conflict(reason.into()));
    let Some(membership) = membership else {
        let mut own = founder();
        own.member.duties = MachineRole::ALL.into();
        return match machines.iter().all(|row| row.member.name == first) {
            true => put_if_changed(tx, with_name(&first), &own).map(|()| first),
            false => refuse("this store is that of a cluster, so the settings need [cluster]"),
        };
    };
    // Two machines of one name would run the same sandboxes.
    let has_had_the_store = state.of(Role::Control).join(MOVED).exists();
    let held =
        membership.identity().map(|identity| machines.iter().find(|row| row.member.id == identity.machine));
    let mut own = match held {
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
    (own.member.duties, own.member.control, own.member.tunnel) =
        (settings.roles.clone(), settings.control(), settings.tunnel());
    // Always written: a commit waits for a synchronous standby, which then has all that this control will read.
    tx.put_machine(&own)?;
    let identity = issue(tx, membership, &own.member.id, Role::Control)?;
    membership
        .adopt(MembershipUpdate { identity: Some(identity), members: Some(members_of(&tx.machines()?)) })?;
    Ok(own.member.name)
}

pub(crate) fn members_of(machines: &[MachineRow]) -> ClusterMembers {
    machines.iter().map(|row| row.member.clone()).collect()
}

/// Tells every role that this control still has the store, and returns when it has not.
pub(crate) async fn keep_office(service: &Arc<Service>) -> Error {
    let beat = async {
        loop {
            let shared = Arc::clone(service);
            match service.commit(move |tx, news| migration::call_off_stalled(&shared, tx, news)).await {
                Ok(_) => service
                    .feeds
                    .all_with_replaced_controls()
                    .iter()
                    .for_each(|feed| drop(feed.publish(Vec::new()))),
                Err(error @ Error::StoreUnavailable(_)) => return error,
                Err(error) => tracing::warn!(%error, "cannot look after moves"),
            }
            sleep(HEARTBEAT_PAUSE).await;
        }
    };
    let own = Subscriber { machine: service.own_name(), role: Role::Control };
    tokio::select! {
        lost = beat => lost,
        never = keep_renewing(service, &own) => never,
    }
}

/// With a new certificate.
pub(crate) fn standing_of(
    service: &Service,
    tx: &Tx<'_>,
    Subscriber { machine, role }: &Subscriber,
) -> Result<MembershipUpdate> {
    let membership = require(service)?;
    let identity = issue(tx, membership, &tx.machine(machine)?.member.id, *role)?;
    Ok(MembershipUpdate { identity: Some(identity), members: Some(membership.members()) })
}

/// After a third of a certificate's life, so that a machine can be away for the rest.
pub(crate) async fn keep_renewing(service: &Arc<Service>, subscriber: &Subscriber) -> ! {
    let lifetime = service
        .membership
        .as_ref()
        .and_then(|membership| membership.settings.certificate_lifetime.duration());
    loop {
        sleep(lifetime.unwrap_or(Duration::MAX) / 3).await;
        let subscriber = subscriber.clone();
        let renew = move |service: &Service, store: &mut Store| {
            let membership_update = store.transact(|tx| standing_of(service, tx, &subscriber))?;
            match service.feeds.of(&subscriber.machine, subscriber.role) {
                Some(feed) => _ = feed.announce(membership_update),
                None if subscriber.machine == service.own_name() => {
                    require(service)?.adopt(membership_update)?
                }
                None => {}
            }
            Ok(())
        };
        if let Err(error) = service.with_store(renew).await {
            tracing::warn!(%error, "cannot renew a role's certificate");
        }
    }
}

/// A machine's settings may have changed since it joined.
pub(crate) async fn note_address(
    service: &Arc<Service>,
    subscriber: Subscriber,
    address: Option<SocketAddr>,
) -> Result<()> {
    let Some(address) = address else { return Ok(()) };
    let noted = service.commit(move |tx, news| {
        let mut row = tx.machine(&subscriber.machine)?;
        let known = match subscriber.role {
            Role::Control => &mut row.member.control,
            Role::Tunnel => &mut row.member.tunnel,
            _ => return Ok(()),
        };
        if known.replace(address) == Some(address) {
            Ok(())
        } else {
            tx.put_machine(&row).and_then(|()| news.machines(tx))
        }
    });
    noted.await.map(drop)
}

/// What a deputy needs to take over.
pub(crate) fn keys(service: &Service, store: &mut Store) -> Result<StandbyChange> {
    Ok(StandbyChange::Keys {
        master: MasterKey(store.master_key()?),
        api: first_key::read(&service.state),
        authority: store.transact(|tx| roots::for_api(tx, &service.settings))?.into(),
        backup: Some(BackupKeyFile(
            backup_key_file::load_or_create(&service.state.of(Role::Control))?.join("\n"),
        )),
    })
}

pub(crate) fn require(service: &Service) -> Result<&Membership> {
    let refuse =
        || Error::Conflict("this is no cluster yet: the settings need [store] url and [cluster]".into());
    service.membership.as_deref().ok_or_else(refuse)
}

fn issue(tx: &Tx<'_>, membership: &Membership, machine: &Name, role: Role) -> Result<RoleIdentity> {
    let lifetime = membership.settings.certificate_lifetime.duration().unwrap_or_default();
    Ok(porthole_cluster::issue_identity(&tx.authority(Purpose::Cluster)?, machine, role, lifetime)
        .map_err(anyhow::Error::new)?)
}

/// So that control can start on a full disk.
fn put_if_changed(tx: &Tx<'_>, before: Option<MachineRow>, row: &MachineRow) -> Result<()> {
    if before.is_some_and(|before| before.member == row.member) { Ok(()) } else { tx.put_machine(row) }
}

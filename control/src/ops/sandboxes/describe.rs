//! Reads sandboxes as the API shows them: the store's row, plus live state from the host and traffic from the log.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use porthole_api::model::Sandbox;
use porthole_config::lifecycle::IdleStatus;
use porthole_config::link::SlotInfo;
use porthole_config::sandbox::{Driver, RefusedChange};
use porthole_config::{Name, ScopedName};
use porthole_wire::Role;
use porthole_wire::host::{Answer, Refusal, Request};

use crate::error::{Error, Result};
use crate::host_calls::Hosts;
use crate::leader::Leader;
use crate::ops::labels;
use crate::store::{SandboxRow, Search, Tx};

const INSPECTION_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Detail {
    /// For listing sandboxes: leaves out the CA bundles of `external` sandboxes, and never loads a cold sandbox.
    List,
    Full,
    /// Like `Full`, but skips the log, which has no traffic for a new sandbox yet.
    Creation,
}

pub(crate) async fn list(leader: &Leader, tenant: Name, search: Search) -> Result<Vec<Sandbox>> {
    leader.hosts.watchers.await_statuses_unless_cluster().await;
    let rows = leader.queue.read(move |tx| labels::search(tx, &tenant, &search)).await?;
    describe(leader, rows, Detail::List).await
}

pub(crate) async fn get(leader: &Leader, name: ScopedName) -> Result<Sandbox> {
    let Leader { queue, hosts, collector, .. } = leader;
    let mut row = queue.read(move |tx| tx.sandbox(&name)).await?;
    if let Some(host) = row.host.clone().filter(|_| !row.is_cold) {
        tokio::join!(collector.catch_up_with(&host), hosts.watchers.await_statuses([host.clone()]));
        row = queue.read(move |tx| tx.sandbox(&row.name)).await?;
    }
    Ok(describe(leader, vec![row], Detail::Full).await?.remove(0))
}

pub(crate) async fn slot(leader: &Leader, name: ScopedName) -> Result<SlotInfo> {
    let row = leader.created_sandbox(name).await?;
    require_external(&row)?;
    slot_of(&leader.hosts, &row, true).await.ok_or(Refusal::HostUnavailable.into())
}

pub(crate) async fn refused_changes(leader: &Leader, name: ScopedName) -> Result<Vec<RefusedChange>> {
    match leader.hosts.call(&leader.created_sandbox(name).await?, Request::ListRefusedChanges).await? {
        Answer::RefusedChanges(changes) => Ok(changes),
        _ => Err(Refusal::HostUnavailable.into()),
    }
}

pub(crate) fn require_external(row: &SandboxRow) -> Result<()> {
    let name = &row.name.name;
    match row.settings.spec.driver {
        Driver::External => Ok(()),
        driver => Err(Error::Conflict(format!("this is for the external driver, and `{name}` has {driver}"))),
    }
}

/// Describes a sandbox after a change, once its host's latest status is stored.
pub(super) async fn current(leader: &Leader, name: ScopedName) -> Result<Sandbox> {
    Ok(current_of(leader, vec![name]).await?.remove(0))
}

pub(super) async fn current_of(leader: &Leader, names: Vec<ScopedName>) -> Result<Vec<Sandbox>> {
    let read = |names: Vec<ScopedName>| {
        let read_all = move |tx: &Tx<'_>| names.iter().map(|name| tx.sandbox(name)).collect();
        leader.queue.read::<Vec<_>>(read_all)
    };
    let hosts = read(names.clone()).await?.into_iter().filter_map(|row| row.host);
    leader.hosts.watchers.await_statuses(hosts).await;
    describe(leader, read(names).await?, Detail::Full).await
}

pub(super) async fn describe(leader: &Leader, rows: Vec<SandboxRow>, detail: Detail) -> Result<Vec<Sandbox>> {
    let with_bundles = detail != Detail::List;
    // Asking the host about a cold sandbox would load the sandbox, which a list must not do.
    let ask = async |row: &SandboxRow| match row.is_cold && !with_bundles {
        true => Default::default(),
        false => tokio::join!(inspect(&leader.hosts, row), slot_of(&leader.hosts, row, with_bundles)),
    };
    let inspected = join_all(rows.iter().map(ask)).await;
    let ids = Vec::from_iter(rows.iter().map(|row| row.id.clone()));
    let traffic = match detail {
        Detail::Creation => Default::default(),
        _ => leader.collector.log.read(move |log| log.traffic_of(&ids)).await?,
    };
    let to_api = |(mut row, (idle_status, slot)): (SandboxRow, _)| {
        let (limits, resources) =
            (row.status.limits.take().unwrap_or_default(), &mut row.settings.spec.resources);
        // Shows the limits in effect. A process sandbox's home stays larger than requested until its next start, and
        // for as long as it holds more.
        (resources.memory, resources.disk) =
            (resources.memory.or(limits.memory), resources.disk.max(limits.disk));
        Sandbox {
            traffic: traffic.get(&row.id).copied().unwrap_or_default(),
            id: row.id,
            name: row.name.name,
            status: row.status,
            idle_status,
            spec: row.settings.spec,
            sleep: row.settings.sleep,
            host: row.host,
            host_labels: row.settings.host_labels,
            slot,
            policy: row.settings.policy,
            restriction: row.settings.restriction.map(Arc::unwrap_or_clone),
            public: row.is_public,
            secrets: row.settings.bindings,
            quarantined: row.is_quarantined,
            labels: row.settings.labels,
            created_at: row.created_at,
        }
    };
    Ok(rows.into_iter().zip(inspected).map(to_api).collect())
}

async fn inspect(hosts: &Hosts, row: &SandboxRow) -> IdleStatus {
    if row.is_cold {
        return IdleStatus::default();
    }
    match ask_host(hosts, row, Request::Inspect).await {
        Some(Answer::IdleStatus(idle_status)) => idle_status,
        _ => IdleStatus::default(),
    }
}

async fn slot_of(hosts: &Hosts, row: &SandboxRow, with_bundle: bool) -> Option<SlotInfo> {
    if row.settings.spec.driver != Driver::External {
        return None;
    }
    let Answer::Slot(slot) = ask_host(hosts, row, Request::DescribeSlot { with_bundle }).await? else {
        return None;
    };
    Some(*slot)
}

/// `None` if the host is unavailable, so that the API can still show what the store knows.
async fn ask_host(hosts: &Hosts, row: &SandboxRow, request: Request) -> Option<Answer> {
    let host = row.host.as_ref()?;
    let client =
        hosts.watchers.of(host, Role::Host)?.becomes_ready().await.then(|| hosts.clients.link(host))?;
    tokio::time::timeout(INSPECTION_TIMEOUT, client.call(&row.id, request)).await.ok()?.ok()
}

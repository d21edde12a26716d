//! Reads sandboxes as the API shows them: the store's row, plus live state from the host and traffic from the log.

use std::time::Duration;

use futures_util::future::join_all;
use porthole_api::model::Sandbox;
use porthole_config::lifecycle::Wakefulness;
use porthole_config::link::SlotInfo;
use porthole_config::sandbox::Driver;
use porthole_config::{Name, ScopedName};
use porthole_wire::Role;
use porthole_wire::host::{Answer, Refusal, Request};

use super::context::Sandboxes;
use crate::error::{Error, Result};
use crate::hosts::Hosts;
use crate::ops::labels;
use crate::store::{self, SandboxRow, Search};

const INSPECTION_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Detail {
    /// Leaves out the bundles of external sandboxes, and never loads a cold sandbox.
    List,
    Full,
    /// Like `Full`, but skips the log, which has no traffic for a new sandbox yet.
    Creation,
}

pub(crate) async fn list(sandboxes: &Sandboxes, tenant: Name, search: Search) -> Result<Vec<Sandbox>> {
    sandboxes.hosts.watchers.await_statuses_unless_cluster().await;
    let rows = sandboxes.queue.commit(move |tx, _| labels::search(tx, &tenant, &search)).await?;
    describe(sandboxes, rows, Detail::List).await
}

pub(crate) async fn get(sandboxes: &Sandboxes, name: ScopedName) -> Result<Sandbox> {
    let Sandboxes { queue, hosts, collector, .. } = sandboxes;
    let mut row = queue.transact(move |tx| tx.sandbox(&name)).await?;
    if let Some(host) = row.host.clone().filter(|_| !row.is_cold) {
        tokio::join!(collector.catch_up_with(&host), hosts.watchers.await_statuses([host.clone()]));
        row = queue.transact(move |tx| tx.sandbox(&row.name)).await?;
    }
    Ok(describe(sandboxes, vec![row], Detail::Full).await?.remove(0))
}

pub(crate) async fn slot(sandboxes: &Sandboxes, name: ScopedName) -> Result<SlotInfo> {
    let row = sandboxes.created(name).await?;
    require_external(&row)?;
    slot_of(&sandboxes.hosts, &row, true).await.ok_or(Refusal::HostUnavailable.into())
}

pub(crate) fn require_external(row: &SandboxRow) -> Result<()> {
    match row.spec.driver {
        Driver::External => Ok(()),
        driver => Err(Error::Conflict(format!(
            "this is for the external driver, and `{}` has {driver}",
            row.name.name
        ))),
    }
}

/// Describes a sandbox after a change, once its host's latest status is stored.
pub(super) async fn current(sandboxes: &Sandboxes, name: ScopedName) -> Result<Sandbox> {
    Ok(current_of(sandboxes, vec![name]).await?.remove(0))
}

pub(super) async fn current_of(sandboxes: &Sandboxes, names: Vec<ScopedName>) -> Result<Vec<Sandbox>> {
    let read = |names: Vec<ScopedName>| {
        sandboxes
            .queue
            .transact(move |tx| names.iter().map(|name| tx.sandbox(name)).collect::<store::Result<Vec<_>>>())
    };
    sandboxes
        .hosts
        .watchers
        .await_statuses(read(names.clone()).await?.into_iter().filter_map(|row| row.host))
        .await;
    describe(sandboxes, read(names).await?, Detail::Full).await
}

pub(super) async fn describe(
    sandboxes: &Sandboxes,
    rows: Vec<SandboxRow>,
    detail: Detail,
) -> Result<Vec<Sandbox>> {
    let with_bundles = detail != Detail::List;
    // Asking the host about a cold sandbox would load the sandbox, which a list must not do.
    let ask = async |row: &SandboxRow| match row.is_cold && !with_bundles {
        true => Default::default(),
        false => tokio::join!(inspect(&sandboxes.hosts, row), slot_of(&sandboxes.hosts, row, with_bundles)),
    };
    let inspected = join_all(rows.iter().map(ask)).await;
    let ids = Vec::from_iter(rows.iter().map(|row| row.id.clone()));
    let traffic = match detail {
        Detail::Creation => Default::default(),
        _ => sandboxes.collector.log.read(move |log| log.traffic_of(&ids)).await?,
    };
    let to_api = |(row, (wakefulness, slot))| {
        let SandboxRow {
            id,
            name,
            mut status,
            mut spec,
            sleep,
            policy,
            labels,
            created_at,
            is_quarantined,
            bindings,
            host,
            host_labels,
            ..
        } = row;
        let (limits, resources) = (status.limits.take().unwrap_or_default(), &mut spec.resources);
        // Shows the limits in effect. A process sandbox's home stays larger than requested until its next start, and
        // for as long as it holds more.
        (resources.memory, resources.disk) =
            (resources.memory.or(limits.memory), resources.disk.max(limits.disk));
        let (name, traffic, secrets, quarantined) =
            (name.name, traffic.get(&id).copied().unwrap_or_default(), bindings, is_quarantined);
        Sandbox {
            id,
            name,
            status,
            wakefulness,
            spec,
            sleep,
            host,
            host_labels,
            slot,
            policy,
            secrets,
            quarantined,
            traffic,
            labels,
            created_at,
        }
    };
    Ok(rows.into_iter().zip(inspected).map(to_api).collect())
}

async fn inspect(hosts: &Hosts, row: &SandboxRow) -> Wakefulness {
    if row.is_cold {
        return Wakefulness::default();
    }
    match ask_host(hosts, row, Request::Inspect).await {
        Some(Answer::Wakefulness(wakefulness)) => wakefulness,
        _ => Wakefulness::default(),
    }
}

async fn slot_of(hosts: &Hosts, row: &SandboxRow, with_bundle: bool) -> Option<SlotInfo> {
    if row.spec.driver != Driver::External {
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

//! Shows sandboxes as the API does: what the store knows, with what their hosts and the log add.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use porthole_api::model::Sandbox;
use porthole_config::ScopedName;
use porthole_config::lifecycle::Wakefulness;
use porthole_config::link::SlotInfo;
use porthole_config::sandbox::Driver;
use porthole_wire::Role;
use porthole_wire::host::{Answer, Request};

use crate::error::Result;
use crate::service::Service;
use crate::store::SandboxRow;

const INSPECTION_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) async fn current(service: &Arc<Service>, name: ScopedName) -> Result<Sandbox> {
    Ok(current_of(service, vec![name]).await?.remove(0))
}

pub(super) async fn current_of(service: &Arc<Service>, names: Vec<ScopedName>) -> Result<Vec<Sandbox>> {
    let read = |names: Vec<ScopedName>| {
        service.transact(move |tx| names.iter().map(|name| tx.sandbox(name)).collect::<Result<Vec<_>>>())
    };
    service.catch_up_with(read(names.clone()).await?.into_iter().filter_map(|row| row.host)).await;
    present(service, read(names).await?, Occasion::Visit).await
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    List,
    Visit,
    /// The log has had no time to hear of any traffic.
    Creation,
}

pub(super) async fn present(
    service: &Arc<Service>,
    rows: Vec<SandboxRow>,
    occasion: Occasion,
) -> Result<Vec<Sandbox>> {
    let with_bundles = occasion != Occasion::List;
    // To ask the host about one that is on the shelf takes it off, which a list must not do.
    let ask = async |row: &SandboxRow| match row.is_shelved && !with_bundles {
        true => Default::default(),
        false => tokio::join!(inspect(service, row), slot_of(service, row, with_bundles)),
    };
    let inspected = join_all(rows.iter().map(ask)).await;
    let ids = Vec::from_iter(rows.iter().map(|row| row.id.clone()));
    let traffic = match occasion {
        Occasion::Creation => Default::default(),
        _ => service.log.read(move |log| log.traffic_of(&ids)).await?,
    };
    let present = |(row, (wakefulness, slot))| {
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
        // A home is larger than was asked until its next start, and for as long as it holds more.
        (resources.memory, resources.disk) =
            (resources.memory.or(limits.memory), resources.disk.max(limits.disk));
        let (name, traffic, secrets, quarantined) =
            (name.name, traffic.get(&id).copied().unwrap_or_default(), bindings, is_quarantined);
        Ok(Sandbox {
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
        })
    };
    rows.into_iter().zip(inspected).map(present).collect()
}

async fn inspect(service: &Service, row: &SandboxRow) -> Wakefulness {
    if row.is_shelved {
        return Wakefulness::default();
    }
    match ask_host(service, row, Request::Inspect).await {
        Some(Answer::Wakefulness(wakefulness)) => wakefulness,
        _ => Wakefulness::default(),
    }
}

pub(super) async fn slot_of(service: &Service, row: &SandboxRow, with_bundle: bool) -> Option<SlotInfo> {
    if row.spec.driver != Driver::External {
        return None;
    }
    let Answer::Slot(slot) = ask_host(service, row, Request::DescribeSlot { with_bundle }).await? else {
        return None;
    };
    Some(*slot)
}

/// `None` while the host is away: what the store knows is worth showing without it.
async fn ask_host(service: &Service, row: &SandboxRow, request: Request) -> Option<Answer> {
    let host = row.host.as_ref()?;
    let link = service.feeds.of(host, Role::Host)?.is_soon_ready().await.then(|| service.hosts.link(host))?;
    tokio::time::timeout(INSPECTION_TIMEOUT, link.call(&row.id, request)).await.ok()?.ok()
}

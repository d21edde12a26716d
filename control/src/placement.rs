//! Chooses a sandbox's host, and finds it again.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;
use porthole_cluster::HostClient;
use porthole_config::lifecycle::{State, Status};
use porthole_config::sandbox::Driver;
use porthole_config::settings::MachineRole;
use porthole_config::{Name, SandboxId};
use porthole_wire::Role;
use porthole_wire::host::{Answer, Refusal, Request};
use porthole_wire::watch::Load;

use crate::error::{Error, Result};
use crate::news::News;
use crate::service::Service;
use crate::store::{MachineRow, SandboxRow, Tx};

/// What any sandbox is taken to cost beside its memory, so that those with none are spread too.
const OVERHEAD_BYTES: u64 = 32 << 20;

#[derive(Default)]
pub(crate) struct Placement(Mutex<Hosts>);

#[derive(Default)]
struct Hosts {
    machines: Vec<MachineRow>,
    /// As each has last reported, with what it has been given since.
    loads: HashMap<Name, Load>,
}

impl Placement {
    pub(crate) fn set_machines(&self, machines: Vec<MachineRow>) {
        self.lock().machines = machines;
    }

    pub(crate) fn note_load(&self, host: Name, load: Load) {
        self.lock().loads.insert(host, load);
    }

    pub(crate) fn load_of(&self, host: &Name) -> Option<Load> {
        self.lock().loads.get(host).copied()
    }

    fn lock(&self) -> MutexGuard<'_, Hosts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The host that is named, or else the least full of those that fit. Call it while holding the store.
pub(crate) fn choose(
    service: &Service,
    row: &SandboxRow,
    named: Option<&Name>,
    barred: &[Name],
) -> Result<Name> {
    let Hosts { machines, loads } = &mut *service.placement.lock();
    let is_in_memory =
        !matches!(row.status.state, State::Stopped | State::Failed | State::Hibernated) || row.host.is_none();
    let needed = if is_in_memory { row.spec.memory_to_start() } else { 0 };
    let uses_memory = is_in_memory && row.spec.driver != Driver::External;
    let is_archived = row.host.is_none() && row.archive_record.is_some();
    let flaw_of = |MachineRow { member, labels, is_draining }: &MachineRow| {
        let has_label = |(key, value)| labels.get(key) == Some(value);
        // One that reserves nothing still needs some.
        let is_full = |load: &Load| uses_memory && load.promised.saturating_add(needed.max(1)) > load.memory;
        [
            (!member.duties.contains(&MachineRole::Host), "runs no sandboxes"),
            (*is_draining, "is draining"),
            (!row.host_labels.iter().all(has_label), "lacks a label that the sandbox asks for"),
            (barred.contains(&member.name), "has the sandbox, or has yet to clear it away"),
            (
                is_archived && loads.get(&member.name).is_some_and(|load| !load.has_archive),
                "has no [archive]",
            ),
            (loads.get(&member.name).is_some_and(is_full), "has too little memory free"),
        ]
        .into_iter()
        .find_map(|(is_so, flaw)| is_so.then_some(flaw))
        .or_else(|| (!is_up(service, &member.name)).then_some("is away"))
    };
    let chosen = match named {
        Some(name) => {
            let host = machines
                .iter()
                .find(|host| host.member.name == *name)
                .ok_or_else(|| Error::missing("host", name))?;
            flaw_of(host)
                .map_or(Ok(name), |flaw| Err(Error::Conflict(format!("the host `{name}` {flaw}"))))?
        }
        None => {
            let mut best = None;
            for host in machines.iter() {
                let fullness = loads.get(&host.member.name).map_or(u128::MAX, fullness);
                // To ask for flaws takes locks, so only those are asked that would win.
                if best.is_none_or(|(least, _)| fullness < least) && flaw_of(host).is_none() {
                    best = Some((fullness, &host.member.name));
                }
            }
            best.ok_or_else(|| no_room(machines.iter().filter_map(flaw_of)))?.1
        }
    };
    if let Some(load) = loads.get_mut(chosen) {
        (load.promised, load.sandboxes) =
            (load.promised.saturating_add(needed), load.sandboxes.saturating_add(1));
    }
    Ok(chosen.clone())
}

/// Outside a cluster there is no other to choose, so a host that is away is waited for.
pub(crate) fn is_up(service: &Service, host: &Name) -> bool {
    !service.is_cluster() || service.feeds.is_ready(host, [Role::Host, Role::Gateway, Role::Tunnel])
}

/// Gives a sandbox a host if it has none.
pub(crate) async fn house(service: &Arc<Service>, row: SandboxRow, named: Option<Name>) -> Result<Name> {
    if let Some(host) = row.host {
        return Ok(host);
    }
    service.await_clearing(&row.id).await?;
    let shared = Arc::clone(service);
    let give = move |tx: &Tx<'_>, news: &mut News| {
        let mut row = tx.sandbox_with_id(&row.id)?.ok_or(Refusal::NoSandbox)?;
        if let Some(host) = row.host {
            return Ok(host);
        }
        let host = choose(&shared, &row, named.as_ref(), &tx.hosts_clearing(&row.id)?)?;
        row.host = Some(host.clone());
        tx.set_whereabouts(&row)?;
        if row.archive_record.is_some() {
            let status = Status { state: State::Hibernated, ..row.status.clone() };
            tx.set_status(&mut row, status, Timestamp::now())?;
        }
        news.govern(tx, &row).map(|()| host)
    };
    service.commit(give).await.map(|(host, _)| host)
}

pub(crate) async fn ask(service: &Arc<Service>, row: &SandboxRow, request: Request) -> Result<Answer> {
    at_its_host(service, row, |link, id| {
        let request = request.clone();
        async move { link.call(&id, request).await }
    })
    .await
}

/// Makes a call of a sandbox's host, and again wherever the sandbox has gone meanwhile.
pub(crate) async fn at_its_host<T, F: Future<Output = Result<T, Refusal>>>(
    service: &Arc<Service>,
    row: &SandboxRow,
    call: impl Fn(HostClient, SandboxId) -> F,
) -> Result<T> {
    let mut row = row.clone();
    loop {
        let (id, host) = (row.id.clone(), house(service, row, None).await?);
        match call(service.hosts.link(&host), id.clone()).await {
            Err(Refusal::NoSandbox) => {}
            answered => return Ok(answered?),
        }
        let now = service.transact(move |tx| tx.sandbox_with_id(&id)).await?;
        row = now.filter(|now| now.host != Some(host)).ok_or(Refusal::NoSandbox)?;
    }
}

/// In millionths.
fn fullness(Load { memory, promised, sandboxes, .. }: &Load) -> u128 {
    (u128::from(*promised) + u128::from(*sandboxes) * u128::from(OVERHEAD_BYTES)) * 1_000_000
        / u128::from(*memory).max(1)
}

fn no_room(flaws: impl Iterator<Item = &'static str>) -> Refusal {
    let mut counts = std::collections::BTreeMap::<_, usize>::new();
    flaws.for_each(|flaw| *counts.entry(flaw).or_default() += 1);
    let counts = Vec::from_iter(counts.iter().map(|(flaw, count)| format!("{flaw} ({count})")));
    Refusal::NoRoom(format!("no host can take the sandbox: each {}", counts.join(", or ")))
}

//! Chooses the host for a sandbox.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use porthole_config::Name;
use porthole_config::lifecycle::State;
use porthole_config::sandbox::Driver;
use porthole_config::settings::MachineRole;
use porthole_wire::host::Refusal;
use porthole_wire::watch::Load;
use porthole_wire::{Role, Version};

use crate::error::{Error, Result};
use crate::store::{MachineRow, SandboxRow};
use crate::watch::Watchers;

/// The assumed cost of any sandbox beside its memory, so that sandboxes which reserve no memory are spread too.
const OVERHEAD_BYTES: u64 = 32 << 20;

pub(crate) struct Placement {
    watchers: Arc<Watchers>,
    state: Mutex<PlacementState>,
}

#[derive(Default)]
struct PlacementState {
    machines: Vec<MachineRow>,
    /// Each host's last reported load, plus the sandboxes placed on the host since.
    loads: HashMap<Name, Load>,
}

impl Placement {
    pub(crate) fn new(watchers: Arc<Watchers>) -> Self {
        Self { watchers, state: Mutex::default() }
    }

    pub(crate) fn set_machines(&self, machines: Vec<MachineRow>) {
        self.state.lock().machines = machines;
    }

    pub(crate) fn set_load(&self, host: Name, load: Load) {
        self.state.lock().loads.insert(host, load);
    }

    pub(crate) fn load_of(&self, host: &Name) -> Option<Load> {
        self.state.lock().loads.get(host).copied()
    }

    /// Outside a cluster the only host always counts as up, and calls wait for it to return.
    pub(crate) fn is_up(&self, host: &Name) -> bool {
        !self.watchers.is_cluster || self.watchers.is_ready(host, [Role::Host, Role::Gateway, Role::Tunnel])
    }

    fn speaks_version_1(&self, host: &Name) -> bool {
        self.watchers.of(host, Role::Host).is_some_and(|stream| stream.version() == Some(Version::V1))
    }

    /// Whether the host shares snapshots and images through the archive. Only a host of a cluster does.
    pub(crate) fn has_archive(&self, host: &Name) -> bool {
        self.load_of(host).is_some_and(|load| load.has_archive) && !self.speaks_version_1(host)
    }

    /// Any host. Prefers a host that is ready, and then a host that has the archive.
    pub(crate) fn any_host(&self) -> Option<Name> {
        self.any_host_but(None)
    }

    pub(crate) fn any_host_but(&self, excluded: Option<&Name>) -> Option<Name> {
        let hosts =
            self.watchers.with_role(Role::Host).into_iter().filter(|(name, _)| Some(name) != excluded);
        hosts.max_by_key(|(name, stream)| (stream.is_ready(), self.has_archive(name))).map(|(name, _)| name)
    }

    /// The `named` host, or else the least loaded host that fits. Call this from the write queue's thread.
    pub(crate) fn choose(&self, row: &SandboxRow, named: Option<&Name>, excluded: &[Name]) -> Result<Name> {
        let PlacementState { machines, loads } = &mut *self.state.lock();
        let is_in_memory = !matches!(row.status.state, State::Stopped | State::Failed | State::Hibernated)
            || row.host.is_none();
        let needed = if is_in_memory { row.settings.spec.memory_to_start() } else { 0 };
        let uses_memory = is_in_memory && row.settings.spec.driver != Driver::External;
        let needs_archive = row.host.is_none() && (row.archive_record.is_some() || row.origin.is_some());
        let needs_version_2 =
            row.settings.spec.needs_version_2() || (needs_archive && row.archive_record.is_none());
        let rejection_of = |MachineRow { member, labels, is_draining }: &MachineRow| {
            let has_label = |(key, value)| labels.get(key) == Some(value);
            // A sandbox that reserves no memory still uses some.
            let is_full =
                |load: &Load| uses_memory && load.reserved.saturating_add(needed.max(1)) > load.memory;
            let load = loads.get(&member.name);
            [
                (!member.roles.contains(&MachineRole::Host), "runs no sandboxes"),
                (*is_draining, "is draining"),
                (!row.settings.host_labels.iter().all(has_label), "lacks a label that the sandbox asks for"),
                (excluded.contains(&member.name), "has the sandbox, or is still deleting its files"),
                (needs_archive && load.is_some_and(|load| !load.has_archive), "has no [archive]"),
                (load.is_some_and(is_full), "has too little memory free"),
            ]
            .into_iter()
            .find_map(|(applies, reason)| applies.then_some(reason))
            .or_else(|| (!self.is_up(&member.name)).then_some("is unavailable"))
            .or_else(|| {
                (needs_version_2 && self.speaks_version_1(&member.name))
                    .then_some("runs a release that is too old")
            })
        };
        let chosen = match named {
            Some(name) => {
                let host = machines.iter().find(|host| host.member.name == *name);
                match rejection_of(host.ok_or_else(|| Error::missing("host", name))?) {
                    Some(reason) => return Err(Error::Conflict(format!("the host `{name}` {reason}"))),
                    None => name,
                }
            }
            None => {
                let mut best = None;
                for host in machines.iter() {
                    let utilisation = loads.get(&host.member.name).map_or(u128::MAX, utilisation);
                    // Checking a host takes locks, so check only a host that would be the best so far.
                    if best.is_none_or(|(least, _)| utilisation < least) && rejection_of(host).is_none() {
                        best = Some((utilisation, &host.member.name));
                    }
                }
                best.ok_or_else(|| no_room(machines.iter().filter_map(rejection_of)))?.1
            }
        };
        if let Some(load) = loads.get_mut(chosen) {
            (load.reserved, load.sandboxes) =
                (load.reserved.saturating_add(needed), load.sandboxes.saturating_add(1));
        }
        Ok(chosen.clone())
    }
}

/// The share of a host's memory that is promised to sandboxes, in millionths.
fn utilisation(Load { memory, reserved, sandboxes, .. }: &Load) -> u128 {
    (u128::from(*reserved) + u128::from(*sandboxes) * u128::from(OVERHEAD_BYTES)) * 1_000_000
        / u128::from(*memory).max(1)
}

fn no_room(reasons: impl Iterator<Item = &'static str>) -> Refusal {
    let mut counts = std::collections::BTreeMap::<_, usize>::new();
    reasons.for_each(|reason| *counts.entry(reason).or_default() += 1);
    let counts = Vec::from_iter(counts.iter().map(|(reason, count)| format!("{reason} ({count})")));
    Refusal::OutOfMemory(format!("no host can take the sandbox: each {}", counts.join(", or ")))
}

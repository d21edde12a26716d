//! The host role: it wires slots, takes sandboxes through their lives, and dials into them. It is the
//! one role that keeps its privileges, and it holds no sandbox's secret.

mod audience;
mod callers;
mod cgroup;
mod cpu;
mod dial;
mod drivers;
mod fleet;
mod guest;
mod helper;
mod lifecycle;
mod limits;
mod memory;
mod owner;
mod record;
mod requirements;
mod shelf;
mod site;
mod trust;

use std::sync::Arc;

use porthole_config::settings::Settings;
use porthole_wire::channel::Listener;
use porthole_wire::{Role, StateDir, watch};

pub use crate::requirements::{Requirement, requirements};
pub use crate::site::HELPER;

use crate::fleet::Fleet;
use crate::site::Site;

pub struct Host {
    site: Arc<Site>,
    listener: Listener,
}

impl Host {
    pub fn prepare(settings: &Settings, state: &StateDir) -> anyhow::Result<Self> {
        requirements::require_basics()?;
        let site = Site::open(state, settings)?;
        site.install_helper()?;
        Ok(Self { site: Arc::new(site), listener: Listener::bind(Role::Host, settings.host.first_uid)? })
    }

    /// Adopts the sandboxes that are there, and serves until the process ends.
    pub async fn run(self, ready: impl FnOnce()) -> anyhow::Result<()> {
        let fleet = Fleet::adopt(self.site).await?;
        tokio::spawn(fleet.clone().keep_offering_for_shelf());
        tokio::select! {
            failure = self.listener.serve(|caller| drop(tokio::spawn(callers::serve(caller, fleet.clone())))) => {
                Ok(failure?)
            }
            never = watch::follow(fleet.clone(), ready) => never,
        }
    }
}

/// The ids of a sandbox's processes on this machine. For a VM, that is its VMM.
pub fn processes_of(sandbox: &porthole_config::SandboxId) -> anyhow::Result<Vec<u32>> {
    cgroup::Cgroup::of(&cgroup::hierarchy()?, sandbox.as_str()).processes()
}

/// Stops every sandbox of a state folder and removes its slot and cgroup. Disks stay, and so does
/// what has hibernated. The host role must not be running. Returns how many were running or paused.
pub async fn stop_all(state: &StateDir) -> anyhow::Result<usize> {
    Fleet::stop_all(Arc::new(Site::open(state, &Settings::default())?)).await
}

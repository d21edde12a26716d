//! The host role: it wires slots, takes sandboxes through their lives, and dials into them. It is the
//! one role that keeps its privileges, and it holds no sandbox's secret.

mod archive;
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
mod parcel;
mod record;
mod requirements;
mod shelf;
mod site;
mod storage;
mod trust;

use std::sync::Arc;

use porthole_cluster::{Membership, watch_client};
use porthole_config::settings::Settings;
use porthole_runtime::channel::Listener;
use porthole_runtime::drain::RoleProcess;
use porthole_runtime::{StateDir, drain};
use porthole_wire::Role;

use crate::fleet::Fleet;
pub use crate::requirements::{Requirement, requirements, requirements_of_limits};
pub use crate::site::HELPER;
use crate::site::Site;

pub struct Host {
    site: Arc<Site>,
}

impl Host {
    pub fn prepare(settings: &Settings, state: &StateDir) -> anyhow::Result<Self> {
        requirements::require_basics()?;
        Ok(Self {
            site: Arc::new(Site::open(state, settings, Membership::open(settings, state, Role::Host)?)?),
        })
    }

    /// Adopts the sandboxes that are there, and serves until it has retired. The process must then end, since
    /// a sandbox can have only one owner.
    pub async fn run(self, listener: Listener, process: &RoleProcess) -> anyhow::Result<()> {
        self.site.install_helper()?;
        let fleet = Fleet::adopt(self.site).await?;
        let begin = async {
            drain::draining().await;
            fleet.site.audience.dismiss().await;
        };
        tokio::spawn(fleet.clone().keep_offering_for_shelf());
        tokio::spawn(fleet.clone().keep_offering_for_archive());
        tokio::select! {
            failure = listener.serve(|caller| drop(tokio::spawn(callers::serve(caller, fleet.clone())))) => {
                Ok(failure?)
            }
            never = watch_client::follow(fleet.clone(), fleet.site.membership.as_deref(), || process.ready()) => never,
            () = begin => Ok(()),
        }
    }
}

/// The ids of a sandbox's processes on the first machine. For a VM, that is its VMM.
pub fn processes_of(sandbox: &porthole_config::SandboxId) -> anyhow::Result<Vec<u32>> {
    cgroup::Cgroup::of(&cgroup::hierarchy()?, sandbox.as_str()).processes()
}

/// Stops every sandbox of a state folder and removes its slot and cgroup. Disks stay, and so does
/// what has hibernated. The host role must not be running. Returns how many were running or paused.
pub async fn stop_all(state: &StateDir) -> anyhow::Result<usize> {
    Fleet::stop_all(Arc::new(Site::open(state, &Settings::default(), None)?)).await
}

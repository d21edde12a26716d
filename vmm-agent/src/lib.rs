//! The host role: it sets up slots, runs each sandbox's lifecycle, and dials into guests. It is the only role
//! that stays root, and it holds none of the sandboxes' secrets.
//!
//! A call arrives in `ipc`, which finds the sandbox's `actor` in the `registry`. The actor asks `lifecycle` what
//! to do, and has `sandbox` or `migration` do it. Those two use the `drivers`.

mod actor;
mod archive;
mod cold_store;
mod drivers;
mod error;
pub mod file_server;
mod helper;
mod host_state;
mod images;
mod ipc;
mod lifecycle;
mod migration;
mod notifier;
mod paths;
mod record;
mod registry;
mod requirements;
mod resources;
mod sandbox;
mod snapshot_transfers;
mod trust;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use futures_util::future::LocalBoxFuture;
use porthole_cluster::{Membership, watch_client};
use porthole_config::settings::Settings;
use porthole_runtime::channel::Listener;
use porthole_runtime::drain::RoleProcess;
use porthole_runtime::{StateDir, drain, write_atomically};
use porthole_wire::Role;

use crate::drivers::vm::shape::Shape;
pub use crate::helper::HELPER;
use crate::host_state::HostState;
use crate::registry::Registry;
pub use crate::requirements::{Requirement, optional_requirements, require_qemu, requirements};
use crate::resources::cgroup::{self, Cgroup};

pub struct Host(Arc<HostState>);

impl Host {
    pub fn prepare(settings: &Settings, state: &StateDir) -> anyhow::Result<Self> {
        requirements::require_basics()?;
        let membership = Membership::open(settings, state, Role::Host)?;
        Ok(Self(Arc::new(HostState::open(state, settings, membership, cgroup::hierarchy()?)?)))
    }

    /// Adopts the existing sandboxes, and serves until drained. The process must then exit, so that no sandbox
    /// has an actor in two processes.
    pub fn run(self, listener: Listener, process: &RoleProcess) -> LocalBoxFuture<'_, anyhow::Result<()>> {
        Box::pin(self.serve(listener, process))
    }

    async fn serve(self, listener: Listener, process: &RoleProcess) -> anyhow::Result<()> {
        let Self(host) = self;
        write_atomically(&host.paths().helper, HELPER)?;
        fs::set_permissions(&host.paths().helper, Permissions::from_mode(0o755))?;
        [&host.paths().sandboxes, &host.paths().snapshots]
            .into_iter()
            .for_each(|folder| Shape::complete_all(folder));
        host.resources.images.clear_scratch().await?;
        host.resources.boot_snapshots.clear().await?;
        let registry = Registry::adopt(Arc::clone(&host)).await?;
        let drained = async {
            drain::draining().await;
            host.notifier.drain().await;
        };
        tokio::spawn(registry.clone().report_evictable());
        tokio::spawn(registry.clone().report_archivable());
        let serve = |caller| drop(tokio::spawn(ipc::server::serve(caller, registry.clone())));
        tokio::select! {
            failure = listener.serve(serve) => Ok(failure?),
            never = watch_client::follow(registry.clone(), host.membership.as_deref(), || process.ready()) => never,
            () = drained => Ok(()),
        }
    }
}

/// The pids of a sandbox's processes, which for a VM is its VMM. Works only on a cluster's first machine.
pub fn processes_of(sandbox: &porthole_config::SandboxId) -> anyhow::Result<Vec<u32>> {
    Ok(Cgroup::of(&cgroup::hierarchy()?, sandbox.as_str()).processes()?)
}

/// Stops every sandbox in a state folder, and removes its slot and cgroup. Disks and saved memory are kept.
/// The host role must not be running. Returns the number of sandboxes that were running or paused.
pub async fn stop_all(state: &StateDir) -> anyhow::Result<usize> {
    let host = HostState::open(state, &Settings::default(), None, cgroup::hierarchy()?)?;
    host.resources.boot_snapshots.clear().await?;
    Ok(Registry::stop_all(Arc::new(host)).await?)
}

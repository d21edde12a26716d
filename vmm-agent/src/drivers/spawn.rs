//! Spawns a guest's first process in its cgroup, network namespace and own session, detached from the host
//! role so that the guest outlives it.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::Stdio;

use porthole_config::sandbox::Resources;
use porthole_netd::Namespace;
use porthole_runtime::users;
use rustix::io::FdFlags;
use rustix::thread::{Gid, LinkNameSpaceType};
use tokio::process::Command;

use crate::error::{Context, Result};
use crate::resources::cgroup::Cgroup;
use crate::resources::limits;

pub(super) struct Confinement<'a> {
    /// Must not exist yet: [`spawn`] creates it.
    pub(super) cgroup: &'a Cgroup,
    pub(super) limits: Resources,
    pub(super) network: &'a Namespace,
    /// If `None`, the process starts as root and must drop its privileges itself.
    pub(super) user: Option<User>,
    /// The process inherits these descriptors, with the same numbers.
    pub(super) descriptors: Vec<OwnedFd>,
    /// Its standard output and standard error.
    pub(super) output: OwnedFd,
}

pub(super) struct User {
    pub(super) id: u32,
    pub(super) extra_groups: Vec<Gid>,
}

#[allow(unsafe_code)]
pub(super) async fn spawn(mut command: Command, folder: &Path, confinement: Confinement<'_>) -> Result<()> {
    let Confinement { cgroup, limits, network, user, descriptors, output } = confinement;
    let (cgroup_fd, limits) = (cgroup.create()?, limits::apply(cgroup, limits)?);
    let (network, folder) = (network.as_fd().try_clone_to_owned()?, File::open(folder)?);
    let is_rootless = users::is_rootless();
    let confine = move || {
        // SAFETY: this runs between fork and exec.
        unsafe { cgroup_fd.enter() }?;
        for cgroup in &limits {
            rustix::io::write(cgroup, b"0")?;
        }
        rustix::process::setsid()?;
        rustix::thread::move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
        rustix::process::fchdir(&folder)?;
        for descriptor in &descriptors {
            rustix::io::fcntl_setfd(descriptor, FdFlags::empty())?;
        }
        if user.is_some() && is_rootless {
            users::drop_capabilities()?;
        } else if let Some(User { id, extra_groups }) = &user {
            users::switch_to(*id, extra_groups)?;
        }
        Ok(rustix::thread::set_no_new_privs(true)?)
    };
    // SAFETY: between fork and exec, `confine` only makes system calls. It takes no lock and allocates nothing.
    unsafe { command.pre_exec(confine) };

    command.env_clear().stdin(Stdio::null()).stderr(output.try_clone()?).stdout(output);
    // Joining a v1 cgroup can block for tens of milliseconds. Tokio reaps a child whose handle is dropped.
    let spawned = tokio::task::spawn_blocking(move || command.spawn().map(drop)).await?;
    spawned.context("cannot start the sandbox's process")
}

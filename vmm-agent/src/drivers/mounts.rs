//! What all drivers' mounts share: opening the host's side safely, and starting the file servers.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use porthole_config::sandbox::{Mount, RefusedChange, Resources};
use porthole_netd::Namespace;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use tokio::process::Command;

use super::guest::Guest;
use super::spawn::{Confinement, spawn};
use crate::error::{Context, Result, bail, ensure};
use crate::file_server::{self, Setup};
use crate::resources::cgroup::Cgroup;

/// In a sandbox's folder. It lists the changes that the file servers have refused since the sandbox last started.
const REFUSALS: &str = "refused-changes";
/// Also in a sandbox's folder. A file server writes to it only when it fails.
const SERVER_LOG: &str = "file-server.log";

/// A mount whose host side is open.
pub(crate) struct Source<'a> {
    pub(crate) mount: &'a Mount,
    pub(super) file: File,
    pub(super) metadata: fs::Metadata,
}

impl<'a> Source<'a> {
    pub(crate) fn open(guest: &Guest, mount: &'a Mount) -> Result<Self> {
        let (file, state) = (open_without_links(&mount.host)?, &guest.host.paths.state_root);
        let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        ensure!(
            !path.starts_with(state) && !state.starts_with(&path),
            "cannot mount {:?}: it would show the sandbox Porthole's state folder",
            mount.host
        );
        Ok(Self { mount, metadata: file.metadata()?, file })
    }

    pub(crate) fn is_file(&self) -> bool {
        !self.metadata.is_dir()
    }

    /// Starts a file server for the mount with this index, in place of any earlier one. `channel` is /dev/fuse or a
    /// connection to a VM.
    pub(crate) async fn serve(
        self,
        guest: &Guest,
        index: usize,
        channel: OwnedFd,
        apparent_owner: (u32, u32),
    ) -> Result<()> {
        let host = &self.mount.host;
        ensure!(
            self.metadata.is_dir() || self.metadata.is_file(),
            "cannot mount {host:?} here: it is not a folder or a regular file"
        );
        let append_to = |name| File::options().create(true).append(true).open(guest.folder.join(name));
        let refusals = append_to(REFUSALS)?;
        let descriptors = [self.file.into(), channel, refusals.into()];
        let [source, channel, refusals] = descriptors.each_ref().map(OwnedFd::as_raw_fd);
        let setup = Setup { mount: self.mount.clone(), source, channel, refusals, apparent_owner };

        let mut server = Command::new("/proc/self/exe");
        server.arg0("porthole").args([file_server::SUBCOMMAND, &serde_json::to_string(&setup)?]);
        let (cgroup, network, output) =
            (server_cgroup(guest, index), Namespace::new()?, append_to(SERVER_LOG)?.into());
        cgroup.destroy().await?;
        let (limits, descriptors) = (Resources::default(), descriptors.into());
        let confinement =
            Confinement { cgroup: &cgroup, limits, network: &network, user: None, descriptors, output };
        spawn(server, Path::new("/"), confinement).await
    }
}

/// Kills a guest's file servers. They outlive a hibernated VM's VMM, since the VM's open files are theirs.
pub(crate) async fn stop_servers(guest: &Guest) -> Result<()> {
    for index in 0..guest.mount_count {
        server_cgroup(guest, index).destroy().await?;
    }
    Ok(())
}

pub(crate) fn refused_changes(guest: &Guest) -> Vec<RefusedChange> {
    let lines = fs::read_to_string(guest.folder.join(REFUSALS)).unwrap_or_default();
    lines.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

pub(crate) fn forget_refused_changes(guest: &Guest) {
    let _ = fs::remove_file(guest.folder.join(REFUSALS));
}

/// Not the guest's own cgroup: a process that waits for a frozen file server could not be frozen.
fn server_cgroup(guest: &Guest, index: usize) -> Cgroup {
    guest.cgroup.sibling(&format!("mount-{index}"))
}

/// Follows no symlink, since a guest with write access to a parent could plant one.
fn open_without_links(path: &Path) -> Result<File> {
    match rustix::fs::openat2(
        CWD,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    ) {
        Err(Errno::LOOP) => {
            bail!("cannot mount {path:?}: there is a link in that path; name the real folder")
        }
        opened => opened.map(File::from).with_context(|| format!("cannot mount {path:?}")),
    }
}

//! The file server: a process that serves one of the host's folders to one guest, over FUSE. Unlike a bind mount, it
//! reaches a VM, and can refuse changes by name.
//!
//! Its requests come from a guest's kernel, and are hostile. It runs as the folder's owner, with the folder as its root
//! and no network.

mod folder;
mod fuse;
mod nodes;
mod protection;
mod referenced_paths;

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread;

use fuser::{Config, Session, SessionACL};
use porthole_config::sandbox::{Access, Mount};
use porthole_runtime::users;
use porthole_wire::helper;
use rustix::fs::{CWD, Mode};
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{Resource, Rlimit};
use rustix::thread::{Gid, Uid};
use serde::{Deserialize, Serialize};

use self::folder::{Folder, SINGLE_FILE};
pub use self::protection::POLICY_FILE;
use self::protection::Protection;
pub use self::referenced_paths::read_git_path;
use crate::resources::mount_namespace::unshare_mounts;

/// The subcommand of the `porthole` binary that calls [`run`].
pub(crate) const SUBCOMMAND: &str = "file-server";
const MAX_OPEN_FILES: u64 = 65_536;

/// The file server's argument, in JSON.
#[derive(Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(crate) mount: Mount,
    /// The mounted folder or file.
    pub(crate) source: RawFd,
    /// /dev/fuse, or a TCP connection to a VM's helper.
    pub(crate) channel: RawFd,
    /// Where to append each refused change, as a line of JSON.
    pub(crate) refusals: RawFd,
    /// The (uid, gid) that the guest sees as the files' owner.
    pub(crate) apparent_owner: (u32, u32),
}

/// Serves until the guest is gone. No other thread may exist yet.
#[allow(unsafe_code)]
pub fn run(setup: &str) -> anyhow::Result<()> {
    let Setup { mount, source, channel, refusals, apparent_owner } = serde_json::from_str(setup)?;
    // SAFETY: the host passes each of these descriptors for this one use.
    let [source, channel, refusals] =
        [source, channel, refusals].map(|number| unsafe { File::from_raw_fd(number) });
    let metadata = source.metadata()?;
    let root = if metadata.is_dir() { source } else { put_in_empty_folder(&source)? };
    let protection = (mount.access == Access::Protected).then(|| {
        let mut protection = Protection::new(&mount.host);
        referenced_paths::protect_all(&mount.host, &mut protection);
        protection
    });
    confine(&root, metadata.uid(), metadata.gid())?;

    let is_connection = rustix::net::sockopt::socket_type(&channel).is_ok();
    let channel = if is_connection { bridge(OwnedFd::from(channel).into())? } else { channel.into() };
    let folder = Folder::new(root.into(), metadata.is_file(), mount, protection, apparent_owner, refusals);
    Ok(Session::from_fd(fuse::Server::new(folder), channel, SessionACL::All, Config::default())?.run()?)
}

/// The file's real folder may be closed to the file's owner, and holds other files.
fn put_in_empty_folder(file: &File) -> io::Result<File> {
    let tree =
        rustix::mount::open_tree(file, c"", OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_EMPTY_PATH)?;
    // Any folder will do as the mount point, since only this process sees the mount.
    let (folder, point) = ("/dev", Path::new("/dev").join(SINGLE_FILE));
    unshare_mounts()?;
    rustix::mount::mount("tmpfs", folder, "tmpfs", MountFlags::empty(), c"mode=555")?;
    File::create(&point)?;
    rustix::mount::move_mount(tree, c"", CWD, point, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    File::open(folder)
}

fn confine(root: &File, uid: u32, gid: u32) -> io::Result<()> {
    let limit =
        Some(rustix::process::getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(MAX_OPEN_FILES));
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit })?;
    // The guest's kernel has already applied its program's umask.
    rustix::process::umask(Mode::empty());
    let is_rootless = users::is_rootless();
    rustix::process::fchdir(root)?;
    rustix::process::chroot(".")?;
    if !is_rootless {
        let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
        rustix::thread::set_thread_groups(&[])?;
        rustix::thread::set_thread_res_gid(gid, gid, gid)?;
        rustix::thread::set_thread_res_uid(uid, uid, uid)?;
    }
    Ok(users::drop_capabilities()?)
}

/// Turns a connection into what `fuser` expects: a descriptor that carries one whole message in each read or write.
fn bridge(guest: TcpStream) -> io::Result<OwnedFd> {
    let (ours, theirs) =
        rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    guest.set_nonblocking(false)?;
    let (mut requests, mut to_guest) = (File::from(ours), guest.try_clone()?);
    let mut replies = requests.try_clone()?;
    thread::spawn(move || {
        let (mut guest, mut message) =
            (BufReader::with_capacity(helper::fuse::MAX_MESSAGE, guest), Vec::new());
        while helper::fuse::read_message(&mut guest, &mut message)
            .and_then(|()| requests.write_all(&message))
            .is_ok()
        {}
        std::process::exit(0)
    });
    thread::spawn(move || {
        let mut message = vec![0; helper::fuse::MAX_MESSAGE];
        while let Ok(length @ 1..) = replies.read(&mut message)
            && to_guest.write_all(&message[..length]).is_ok()
        {}
    });
    Ok(theirs)
}

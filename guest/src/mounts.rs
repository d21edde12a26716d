//! Mounts one of the host's folders in a VM. The kernel's FUSE messages travel over the host's connection, so this
//! needs no device from the VMM, and survives a hibernation.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::thread;

use porthole_helper_protocol::{Reply, fuse};
use rustix::mount::{MountFlags, UnmountFlags};

use crate::frames::reply;
use crate::users;

pub(crate) fn serve(
    host: &TcpStream,
    path: &str,
    is_file: bool,
    read_only: bool,
    user: Option<&str>,
) -> io::Result<()> {
    let mounted =
        users::look_up(user).and_then(|owner| Ok((owner, mount(Path::new(path), is_file, read_only)?)));
    let (owner, device) = match mounted {
        Ok(mounted) => mounted,
        Err(error) => return reply(host, Reply::Failed(format!("cannot mount at {path:?}: {error}"))),
    };
    reply(host, Reply::Mounted { uid: owner.uid, gid: owner.gid })?;
    // Once the host is gone, closing the device makes every operation on the mount fail instead of wait.
    let (requests, to_host) = (device.try_clone()?, host.try_clone()?);
    thread::Builder::new().spawn(move || forward_requests(requests, to_host))?;
    let (mut from_host, mut message) = (BufReader::with_capacity(fuse::MAX_MESSAGE, host), Vec::new());
    while fuse::read_message(&mut from_host, &mut message).is_ok() {
        // The kernel refuses the reply to a request that has been interrupted.
        let _ = (&device).write(&message);
    }
    host.shutdown(Shutdown::Both)
}

fn mount(path: &Path, is_file: bool, read_only: bool) -> io::Result<File> {
    let device = File::options().read(true).write(true).open("/dev/fuse");
    let device =
        device.map_err(|_| io::Error::other("the guest's kernel or its `modules` must have FUSE"))?;
    // A VM that has been restored in a new slot still has its old, disconnected mount.
    if rustix::fs::statfs(path).is_err() {
        let _ = rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::FORCE);
    }
    fs::create_dir_all(if is_file { path.parent().unwrap_or(path) } else { path })?;
    if !path.exists() {
        File::create(path)?;
    }
    let options =
        fuse::mount_options(device.as_raw_fd(), is_file).map(|(name, value)| format!("{name}={value}"));
    let options = CString::new(format!("{},allow_other", options.join(",")))?;
    let mut flags = MountFlags::NOSUID | MountFlags::NODEV;
    flags.set(MountFlags::RDONLY, read_only);
    rustix::mount::mount("porthole", path, "fuse", flags, &*options)?;
    Ok(device)
}

fn forward_requests(mut device: File, mut host: TcpStream) -> io::Result<()> {
    let mut message = vec![0; fuse::MAX_MESSAGE];
    loop {
        match device.read(&mut message) {
            Ok(length) => host.write_all(&message[..length])?,
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINTR | libc::ENOENT)) => {}
            Err(_) => return host.shutdown(Shutdown::Both),
        }
    }
}

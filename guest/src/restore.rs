//! Repairs a VM that has been restored from saved memory: gives it new randomness and a new boot id, and resets its
//! stale connections.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;

use rustix::ioctl::{NoArg, Setter, ioctl, opcode};
use rustix::mount::MountFlags;
use rustix::net::{Shutdown, SocketType, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

const OWN_BOOT_ID: &str = "/run/porthole/boot_id";
/// A second, unobscured procfs mount. A user namespace may mount procfs only if a fully visible one exists, and the
/// bind mount over `boot_id` obscures part of /proc.
const UNCOVERED_PROC: &str = "/run/porthole/proc";

/// The kernel's `struct rand_pool_info`.
#[repr(C)]
struct RandPoolInfo {
    bits: i32,
    length: i32,
    bytes: [u8; 32],
}

/// Reseeds the kernel's random number generator. Otherwise all VMs restored from one snapshot would produce the same
/// numbers for a while.
pub(crate) fn reseed(bytes: [u8; 32]) -> io::Result<()> {
    const ADD_ENTROPY: rustix::ioctl::Opcode = opcode::write::<[i32; 2]>(b'R', 3);
    const RESEED: rustix::ioctl::Opcode = opcode::none(b'R', 7);
    let random = File::open("/dev/urandom")?;
    // SAFETY: RNDADDENTROPY reads a `rand_pool_info`, and as many bytes after it as its length says.
    unsafe { ioctl(&random, Setter::<ADD_ENTROPY, _>::new(RandPoolInfo { bits: 256, length: 32, bytes })) }?;
    // SAFETY: RNDRESEEDCRNG takes no argument.
    Ok(unsafe { ioctl(&random, NoArg::<RESEED>::new()) }?)
}

/// Mounts a file with a new id over `boot_id`, which the kernel cannot change. Call [`reseed`] first, or all copies of
/// a VM get the same id.
pub(crate) fn replace_boot_id() -> io::Result<()> {
    let (is_mounted, id) = (fs::exists(OWN_BOOT_ID)?, fs::read("/proc/sys/kernel/random/uuid")?);
    fs::create_dir_all(UNCOVERED_PROC)?;
    fs::write(OWN_BOOT_ID, id)?;
    if !is_mounted {
        rustix::mount::mount("proc", UNCOVERED_PROC, "proc", MountFlags::NOSUID, None)?;
        rustix::mount::mount_bind(OWN_BOOT_ID, "/proc/sys/kernel/random/boot_id")?;
    }
    Ok(())
}

/// Resets every TCP connection to outside the guest, except `current`. Their peers are gone, so a program that reads
/// from them would wait for ever.
pub(crate) fn reset_connections(current: &TcpStream) -> io::Result<()> {
    let current = (current.local_addr()?, current.peer_addr()?);
    let processes = numbers_in("/proc").filter_map(Pid::from_raw);
    for socket in processes.flat_map(sockets_of) {
        let crosses_link = endpoints(&socket).is_some_and(|addresses @ (own, other)| {
            addresses != current && own.ip() != other.ip() && !other.ip().to_canonical().is_loopback()
        });
        // Some kernels refuse to disconnect a socket on which a thread is blocked.
        if crosses_link && rustix::net::connect_unspec(&socket).is_err() {
            let _ = rustix::net::shutdown(&socket, Shutdown::Both);
        }
    }
    Ok(())
}

/// Duplicates a process's sockets with `pidfd_getfd`. Unlike netlink's `SOCK_DESTROY`, this needs no optional kernel
/// feature.
fn sockets_of(process: Pid) -> impl Iterator<Item = OwnedFd> {
    let handle = rustix::process::pidfd_open(process, PidfdFlags::empty()).ok();
    let folder = format!("/proc/{}/fd", process.as_raw_nonzero());
    numbers_in(&folder).filter_map(move |number| {
        let target = fs::read_link(format!("{folder}/{number}")).ok()?;
        let handle = handle.as_ref().filter(|_| target.to_string_lossy().starts_with("socket:"))?;
        rustix::process::pidfd_getfd(handle, number, PidfdGetfdFlags::empty()).ok()
    })
}

fn endpoints(socket: &OwnedFd) -> Option<(SocketAddr, SocketAddr)> {
    sockopt::socket_type(socket).ok().filter(|kind| *kind == SocketType::STREAM)?;
    let (own, other) = (rustix::net::getsockname(socket).ok()?, rustix::net::getpeername(socket).ok()??);
    Some((own.try_into().ok()?, other.try_into().ok()?))
}

fn numbers_in(folder: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

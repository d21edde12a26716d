//! Makes a VM that goes on from saved memory a machine of its own.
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
/// The kernel lets a user namespace mount /proc only while some mount of it has nothing mounted over its files.
const UNCOVERED_PROC: &str = "/run/porthole/proc";

/// The kernel's `struct rand_pool_info`.
#[repr(C)]
struct Entropy {
    bits: i32,
    length: i32,
    bytes: [u8; 32],
}

/// Otherwise all that come from one snapshot would draw the same numbers until the next reseeding.
pub(crate) fn reseed(bytes: [u8; 32]) -> io::Result<()> {
    const ADD_ENTROPY: rustix::ioctl::Opcode = opcode::write::<[i32; 2]>(b'R', 3);
    const RESEED: rustix::ioctl::Opcode = opcode::none(b'R', 7);
    let random = File::open("/dev/urandom")?;
    // SAFETY: RNDADDENTROPY reads a `rand_pool_info`, and as many bytes after it as its length says.
    unsafe { ioctl(&random, Setter::<ADD_ENTROPY, _>::new(Entropy { bits: 256, length: 32, bytes })) }?;
    // SAFETY: RNDRESEEDCRNG takes no argument.
    Ok(unsafe { ioctl(&random, NoArg::<RESEED>::new()) }?)
}

/// The kernel cannot change its `boot_id`, so a file is mounted over it. The kernel has been reseeded.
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

/// Resets every connection over the link but `current`. Their other ends have gone, and a program that
/// waits for them would wait for ever.
pub(crate) fn reset_connections(current: &TcpStream) -> io::Result<()> {
    let current = (current.local_addr()?, current.peer_addr()?);
    let processes = numbers_in("/proc").filter_map(Pid::from_raw);
    for socket in processes.flat_map(sockets_of) {
        let crosses_link = ends_of(&socket).is_some_and(|ends @ (own, other)| {
            ends != current && own.ip() != other.ip() && !other.ip().to_canonical().is_loopback()
        });
        // Some kernels will not disconnect a socket on which a thread waits.
        if crosses_link && rustix::net::connect_unspec(&socket).is_err() {
            let _ = rustix::net::shutdown(&socket, Shutdown::Both);
        }
    }
    Ok(())
}

/// Borrowing a process's descriptors needs no option of the kernel's, unlike destroying sockets by netlink.
fn sockets_of(process: Pid) -> impl Iterator<Item = OwnedFd> {
    let handle = rustix::process::pidfd_open(process, PidfdFlags::empty()).ok();
    let folder = format!("/proc/{}/fd", process.as_raw_nonzero());
    numbers_in(&folder).filter_map(move |number| {
        let target = fs::read_link(format!("{folder}/{number}")).ok()?;
        let handle = handle.as_ref().filter(|_| target.to_string_lossy().starts_with("socket:"))?;
        rustix::process::pidfd_getfd(handle, number, PidfdGetfdFlags::empty()).ok()
    })
}

fn ends_of(socket: &OwnedFd) -> Option<(SocketAddr, SocketAddr)> {
    sockopt::socket_type(socket).ok().filter(|kind| *kind == SocketType::STREAM)?;
    let (own, other) = (rustix::net::getsockname(socket).ok()?, rustix::net::getpeername(socket).ok()??);
    Some((own.try_into().ok()?, other.try_into().ok()?))
}

fn numbers_in(folder: &str) -> impl Iterator<Item = i32> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

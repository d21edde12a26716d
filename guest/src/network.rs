//! Configures a VM's address and default route by ioctl, so that the image needs no network tools.
#![allow(unsafe_code)]

use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;

// Copied from `porthole_config::link`, because that crate is too large to link into every guest.
pub(crate) const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
pub(crate) const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 252);

pub(crate) fn configure() -> io::Result<()> {
    // With IPv6 disabled on the link, clients fall back to IPv4 at once. Loopback keeps IPv6.
    let _ = std::fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    for (command, address) in [(libc::SIOCSIFADDR, GUEST), (libc::SIOCSIFNETMASK, NETMASK)] {
        let mut request = ifreq_for("eth0");
        request.ifr_ifru.ifru_addr = sockaddr(address);
        // SAFETY: both commands take an `ifreq`.
        unsafe { ioctl(&socket, command, &mut request) }?;
    }
    for device in ["lo", "eth0"] {
        let mut request = ifreq_for(device);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
        // SAFETY: this command takes an `ifreq`.
        unsafe { ioctl(&socket, libc::SIOCSIFFLAGS, &mut request) }?;
    }

    // SAFETY: `rtentry` is numbers and one pointer that may be null, so all zeroes is a value.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    route.rt_dst = sockaddr(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = sockaddr(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = sockaddr(GATEWAY);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: this command takes an `rtentry`.
    unsafe { ioctl(&socket, libc::SIOCADDRT, &mut route) }
}

fn ifreq_for(device: &str) -> libc::ifreq {
    // SAFETY: `ifreq` is plain data, for which all zeroes is a value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name.iter_mut().zip(device.bytes()) {
        *slot = byte as libc::c_char;
    }
    request
}

fn sockaddr(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    // The first two bytes are the port.
    sa_data[2..6].copy_from_slice(&address.octets().map(|octet| octet as libc::c_char));
    libc::sockaddr { sa_family: libc::AF_INET as libc::sa_family_t, sa_data }
}

/// # Safety
///
/// `T` must be the argument type of `command`.
unsafe fn ioctl<T>(socket: &UdpSocket, command: libc::Ioctl, argument: &mut T) -> io::Result<()> {
    // SAFETY: the caller guarantees the type, and the reference outlives the call.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), command, std::ptr::from_mut(argument)) };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

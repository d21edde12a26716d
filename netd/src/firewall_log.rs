//! Reads NFLOG, the kernel's log of the packets that a slot's firewall has dropped or rejected.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use etherparse::{IpNumber, Ipv4HeaderSlice};
use netlink_packet_core::{NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::nflog::{ConfigCmd, ConfigMode, PacketNla, ULogMessage, config_request};
use netlink_packet_netfilter::{NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use nix::sys::socket::{setsockopt, sockopt};
use porthole_config::Port;
use porthole_config::log::Protocol;
use rustix::net::{RecvFlags, SendFlags};
use tokio::io::Interest;
use tokio::net::UnixDatagram;

/// How much of each packet is logged: enough for the longest IP header and two ports.
const COPIED_BYTES: u32 = 64;
const RECEIVE_BUFFER_BYTES: usize = 512 * 1024;
const GROUPS: u16 = 16;

pub struct FirewallLog {
    /// Really a netlink socket. Tokio has no type for netlink, but can wait on it as on any datagram socket.
    socket: UnixDatagram,
    lost_before: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rejection {
    pub reason: RejectReason,
    pub protocol: Protocol,
    pub address: Ipv4Addr,
    pub port: Option<Port>,
}

/// Why the firewall refused a packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RejectReason {
    /// No rule of the policy could allow its destination.
    Closed,
    /// The guest exceeded its rate limit for new flows.
    Flood,
    /// Its source address is not the guest's.
    Forged,
}

impl RejectReason {
    const ALL: [Self; 3] = [Self::Closed, Self::Flood, Self::Forged];

    pub(crate) fn prefix(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Flood => "flood",
            Self::Forged => "forged",
        }
    }
}

impl FirewallLog {
    pub(crate) fn new(socket: OwnedFd) -> io::Result<Self> {
        Ok(Self { lost_before: drop_count(&socket)?, socket: UnixDatagram::from_std(socket.into())? })
    }

    /// Waits for the next log entry. Returns `None` if the entry cannot be parsed, or the socket's buffer has
    /// overflowed.
    pub async fn next(&mut self) -> Option<Rejection> {
        let message = self.socket.async_io(Interest::READABLE, || receive(&self.socket)).await.ok()?;
        let NetlinkPayload::InnerMessage(message) = message.payload else { return None };
        let NetfilterMessageInner::ULog(ULogMessage::Packet(attributes)) = message.inner else { return None };
        let (mut prefix, mut packet) = (&[][..], &[][..]);
        for attribute in &attributes {
            match attribute {
                PacketNla::Prefix(bytes) => prefix = bytes.as_bytes(),
                PacketNla::Payload(bytes) => packet = bytes,
                _ => {}
            }
        }
        let header = Ipv4HeaderSlice::from_slice(packet).ok()?;
        let port = match packet[header.slice().len()..] {
            [_, _, high, low, ..] => Port::new(u16::from_be_bytes([high, low])),
            _ => None,
        };
        let (protocol, port) = match header.protocol() {
            IpNumber::TCP => (Protocol::Tcp, port),
            IpNumber::UDP => (Protocol::Udp, port),
            IpNumber::ICMP => (Protocol::Icmp, None),
            _ => (Protocol::Other, None),
        };
        let reason = RejectReason::ALL.into_iter().find(|reason| reason.prefix().as_bytes() == prefix)?;
        Some(Rejection { reason, protocol, address: header.destination_addr(), port })
    }

    /// The number of entries that were dropped since the last call, because the socket's buffer was full.
    pub fn take_dropped_count(&mut self) -> u32 {
        let lost = drop_count(&self.socket).unwrap_or(self.lost_before);
        lost.wrapping_sub(std::mem::replace(&mut self.lost_before, lost))
    }
}

/// Binds a netfilter socket to the first free NFLOG group, and returns the group. Group 0 may be taken: after the host
/// restarts, the gateway still holds the previous socket.
pub(crate) fn subscribe(socket: &OwnedFd) -> io::Result<u16> {
    // Only root in the initial user namespace may exceed the system's limit on buffer sizes.
    setsockopt(socket, sockopt::RcvBufForce, &RECEIVE_BUFFER_BYTES)
        .or_else(|_| setsockopt(socket, sockopt::RcvBuf, &RECEIVE_BUFFER_BYTES))?;
    let mut failure = io::ErrorKind::AddrInUse.into();
    for group in 0..GROUPS {
        let settings = vec![ConfigCmd::Bind.into(), ConfigMode::new_packet(COPIED_BYTES).into()];
        let request = config_request(NetfilterProtoFamily::IPv4, group, settings);
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        // The kernel queues its reply before `send` returns, so the non-blocking read below finds it.
        rustix::net::send(socket, &bytes, SendFlags::empty())?;
        match receive(socket)?.payload {
            NetlinkPayload::Error(error) if error.code.is_some() => failure = error.to_io(),
            _ => return Ok(group),
        }
    }
    Err(failure)
}

fn receive(socket: impl AsFd) -> io::Result<NetlinkMessage<NetfilterMessage>> {
    let mut bytes = [0; 1024];
    let (length, _) = rustix::net::recv(socket, &mut bytes, RecvFlags::empty())?;
    NetlinkMessage::deserialize(&bytes[..length]).map_err(io::Error::other)
}

#[allow(unsafe_code)]
fn drop_count(socket: &impl AsRawFd) -> io::Result<u32> {
    let mut counters = [0_u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let mut length = size_of_val(&counters) as libc::socklen_t;
    let (socket, buffer) = (socket.as_raw_fd(), counters.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `counters`.
    let status =
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_MEMINFO, buffer, &raw mut length) };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(counters[libc::SK_MEMINFO_DROPS as usize]) }
}

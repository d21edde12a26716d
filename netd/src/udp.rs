//! Transparent UDP proxying: receives a guest's datagrams with their original destination, and sends replies with that
//! destination as their source address.

use std::io::{self, IoSliceMut};
use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU16, Ordering};

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{Icmpv4Type, IpFragOffset, IpNumber, Ipv4Header, PacketBuilder, UdpHeader};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg};
use rustix::net::SendFlags;
use tokio::io::Interest;
use tokio::net::UdpSocket;

const TIME_TO_LIVE: u8 = 64;
/// The link's MTU of 1,500 bytes, less the IP header.
const FRAGMENT_BYTES: usize = 1480;

/// The gateway's two sockets for a guest's UDP traffic other than DNS.
pub struct TransparentUdp {
    incoming: UdpSocket,
    /// A raw socket, because a reply may need any source address and port. The socket can reach only the guest.
    outgoing: OwnedFd,
    next_id: AtomicU16,
}

/// The two endpoints of a UDP flow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct UdpFlow {
    pub guest: SocketAddrV4,
    pub target: SocketAddrV4,
}

impl TransparentUdp {
    pub(crate) fn new(incoming: OwnedFd, outgoing: OwnedFd) -> io::Result<Self> {
        Ok(Self { incoming: UdpSocket::from_std(incoming.into())?, outgoing, next_id: AtomicU16::new(0) })
    }

    pub async fn receive(&self) -> io::Result<(UdpFlow, Vec<u8>)> {
        let read = || {
            let (mut payload, mut control) = ([0; u16::MAX as usize], nix::cmsg_space!(libc::sockaddr_in));
            let buffers = &mut [IoSliceMut::new(&mut payload)];
            let socket = self.incoming.as_raw_fd();
            let message = recvmsg::<SockaddrIn>(socket, buffers, Some(&mut control), MsgFlags::empty())?;
            let (Some(guest), Some(ControlMessageOwned::Ipv4OrigDstAddr(target)), length) =
                (message.address, message.cmsgs()?.next(), message.bytes)
            else {
                return Err(io::ErrorKind::InvalidData.into());
            };
            let flow = UdpFlow { guest: guest.into(), target: SockaddrIn::from(target).into() };
            Ok((flow, payload[..length].to_vec()))
        };
        self.incoming.async_io(Interest::READABLE, read).await
    }

    /// Sends `payload` to the guest as if from `target`, in IP fragments if it exceeds the MTU.
    pub fn answer(&self, UdpFlow { guest, target }: UdpFlow, payload: &[u8]) -> io::Result<()> {
        let mut header = ip_header(target, guest)?;
        let udp = UdpHeader::with_ipv4_checksum(target.port(), guest.port(), &header, payload)
            .map_err(io::Error::other)?;
        let whole = [&udp.to_bytes(), payload].concat();
        // The id is never zero: the kernel would replace a zero with a different id in each fragment.
        header.identification = self.next_id.fetch_add(2, Ordering::Relaxed) | 1;
        header.dont_fragment = false;
        for (offset, fragment) in (0..).step_by(FRAGMENT_BYTES).zip(whole.chunks(FRAGMENT_BYTES)) {
            header.fragment_offset = IpFragOffset::try_new((offset / 8) as u16).map_err(io::Error::other)?;
            header.more_fragments = offset + fragment.len() < whole.len();
            self.send(guest, &[&header.to_bytes(), fragment].concat())?;
        }
        Ok(())
    }

    /// Sends ICMP "port unreachable", so that the guest does not wait for a reply.
    pub fn refuse(&self, UdpFlow { guest, target }: UdpFlow) -> io::Result<()> {
        let udp =
            UdpHeader::without_ipv4_checksum(guest.port(), target.port(), 0).map_err(io::Error::other)?;
        let quoted = [&ip_header(guest, target)?.to_bytes()[..], &udp.to_bytes()].concat();
        let mut packet = Vec::new();
        PacketBuilder::ipv4(target.ip().octets(), guest.ip().octets(), TIME_TO_LIVE)
            .icmpv4(Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Port))
            .write(&mut packet, &quoted)
            .map_err(io::Error::other)?;
        self.send(guest, &packet)
    }

    /// Sends a whole IP packet. The kernel fills in the IP header's length and checksum.
    fn send(&self, guest: SocketAddrV4, packet: &[u8]) -> io::Result<()> {
        Ok(rustix::net::sendto(&self.outgoing, packet, SendFlags::empty(), &guest).map(drop)?)
    }
}

fn ip_header(from: SocketAddrV4, to: SocketAddrV4) -> io::Result<Ipv4Header> {
    Ipv4Header::new(UdpHeader::LEN_U16, TIME_TO_LIVE, IpNumber::UDP, from.ip().octets(), to.ip().octets())
        .map_err(io::Error::other)
}

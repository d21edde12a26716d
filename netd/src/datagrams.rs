//! A guest's UDP: taken with the address that it was meant for, and answered in that address's name.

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
/// What the link's 1,500 bytes hold after a header.
const FRAGMENT_BYTES: usize = 1480;

pub struct Datagrams {
    incoming: UdpSocket,
    /// Raw, since an answer comes from any address and port. It can reach only the guest.
    outgoing: OwnedFd,
    next_id: AtomicU16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pair {
    pub guest: SocketAddrV4,
    pub target: SocketAddrV4,
}

impl Datagrams {
    pub(crate) fn new(incoming: OwnedFd, outgoing: OwnedFd) -> io::Result<Self> {
        Ok(Self { incoming: UdpSocket::from_std(incoming.into())?, outgoing, next_id: AtomicU16::new(0) })
    }

    pub async fn receive(&self) -> io::Result<(Pair, Vec<u8>)> {
        let read = || {
            let (mut payload, mut control) = ([0; u16::MAX as usize], nix::cmsg_space!(libc::sockaddr_in));
            let buffers = &mut [IoSliceMut::new(&mut payload)];
            let message = recvmsg::<SockaddrIn>(
                self.incoming.as_raw_fd(),
                buffers,
                Some(&mut control),
                MsgFlags::empty(),
            )?;
            let (Some(guest), Some(ControlMessageOwned::Ipv4OrigDstAddr(target)), length) =
                (message.address, message.cmsgs()?.next(), message.bytes)
            else {
                return Err(io::ErrorKind::InvalidData.into());
            };
            Ok((
                Pair { guest: guest.into(), target: SockaddrIn::from(target).into() },
                payload[..length].to_vec(),
            ))
        };
        self.incoming.async_io(Interest::READABLE, read).await
    }

    pub fn answer(&self, Pair { guest, target }: Pair, payload: &[u8]) -> io::Result<()> {
        let mut header = udp_over_ip(target, guest)?;
        let udp = UdpHeader::with_ipv4_checksum(target.port(), guest.port(), &header, payload)
            .map_err(io::Error::other)?;
        let whole = [&udp.to_bytes(), payload].concat();
        // The kernel would replace a zero, in each fragment with another number.
        header.identification = self.next_id.fetch_add(2, Ordering::Relaxed) | 1;
        header.dont_fragment = false;
        for (offset, fragment) in (0..).step_by(FRAGMENT_BYTES).zip(whole.chunks(FRAGMENT_BYTES)) {
            header.fragment_offset = IpFragOffset::try_new((offset / 8) as u16).map_err(io::Error::other)?;
            header.more_fragments = offset + fragment.len() < whole.len();
            self.send(guest, &[&header.to_bytes(), fragment].concat())?;
        }
        Ok(())
    }

    /// Tells the guest that nothing listens there, so that it does not wait for an answer.
    pub fn refuse(&self, Pair { guest, target }: Pair) -> io::Result<()> {
        let udp =
            UdpHeader::without_ipv4_checksum(guest.port(), target.port(), 0).map_err(io::Error::other)?;
        let quoted = [&udp_over_ip(guest, target)?.to_bytes()[..], &udp.to_bytes()].concat();
        let mut packet = Vec::new();
        PacketBuilder::ipv4(target.ip().octets(), guest.ip().octets(), TIME_TO_LIVE)
            .icmpv4(Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Port))
            .write(&mut packet, &quoted)
            .map_err(io::Error::other)?;
        self.send(guest, &packet)
    }

    /// The kernel fills in the header's length and checksum.
    fn send(&self, guest: SocketAddrV4, packet: &[u8]) -> io::Result<()> {
        Ok(rustix::net::sendto(&self.outgoing, packet, SendFlags::empty(), &guest).map(drop)?)
    }
}

fn udp_over_ip(from: SocketAddrV4, to: SocketAddrV4) -> io::Result<Ipv4Header> {
    Ipv4Header::new(UdpHeader::LEN_U16, TIME_TO_LIVE, IpNumber::UDP, from.ip().octets(), to.ip().octets())
        .map_err(io::Error::other)
}

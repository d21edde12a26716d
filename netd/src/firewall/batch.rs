//! An nfnetlink batch: nftables messages that the kernel applies as one transaction.

use std::io;
use std::os::fd::OwnedFd;

use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage};
use netlink_packet_netfilter::nftables::NfTablesMessage;
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use nix::sys::socket::{setsockopt, sockopt};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

pub(super) struct Batch(Vec<u8>);

impl Batch {
    pub(super) fn new() -> Self {
        let mut batch = Self(Vec::new());
        batch.serialize(ControlMessage::BatchBegin.into(), 0);
        batch
    }

    pub(super) fn push(&mut self, message: NfTablesMessage, flags: u16) {
        self.serialize(message.into(), flags);
    }

    /// Sends the batch, and returns the first error. The kernel applies all of the batch or none before `send`
    /// returns, and replies only to the messages that it rejects.
    pub(super) fn commit(mut self, socket: &OwnedFd) -> io::Result<()> {
        self.serialize(ControlMessage::BatchEnd.into(), 0);
        setsockopt(socket, sockopt::SndBufForce, &self.0.len())
            .or_else(|_| setsockopt(socket, sockopt::SndBuf, &self.0.len()))?;
        rustix::net::send(socket, &self.0, SendFlags::empty())?;
        // Room for a netlink header and the negated errno. The rest of a reply only quotes the rejected message.
        let (mut reply, mut outcome) = ([0; size_of::<libc::nlmsghdr>() + 4], Ok(()));
        loop {
            let error = match rustix::net::recv(socket, &mut reply, RecvFlags::empty()) {
                Err(Errno::AGAIN) => return outcome,
                Err(Errno::NOBUFS) => Errno::NOBUFS.into(),
                Err(error) => return Err(error.into()),
                Ok(_) => {
                    let [.., a, b, c, d] = reply;
                    io::Error::from_raw_os_error(-i32::from_ne_bytes([a, b, c, d]))
                }
            };
            outcome = outcome.and(Err(error));
        }
    }

    fn serialize(&mut self, message: NetfilterMessageInner, flags: u16) {
        let (version, subsystem) = (libc::NFNETLINK_V0 as u8, libc::NFNL_SUBSYS_NFTABLES as u16);
        let header = NetfilterHeader::new(NetfilterProtoFamily::IPv4, version, subsystem);
        let mut message = NetlinkMessage::from(NetfilterMessage::new(header, message));
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let start = self.0.len();
        self.0.resize(start + message.buffer_len(), 0);
        message.serialize(&mut self.0[start..]);
    }
}

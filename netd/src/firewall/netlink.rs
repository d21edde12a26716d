//! Writes nftables' netlink messages, and sends them as one transaction. The numbers are those of
//! `linux/netfilter/nf_tables.h`.

use std::io;
use std::os::fd::OwnedFd;

use nix::sys::socket::{setsockopt, sockopt};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

const BEGIN: u16 = libc::NFNL_MSG_BATCH_BEGIN as u16;
const END: u16 = libc::NFNL_MSG_BATCH_END as u16;
const NFTABLES: u16 = libc::NFNL_SUBSYS_NFTABLES as u16;
const HEADER_BYTES: usize = 16;

/// A run of attributes.
#[derive(Default, Clone)]
pub(super) struct Fields(Vec<u8>);

impl Fields {
    pub(super) fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        let length = u16::try_from(4 + value.len()).expect("long lists are sent in parts");
        self.0.extend([length, kind].map(u16::to_ne_bytes).as_flattened());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub(super) fn number(self, kind: u16, value: i32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub(super) fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), b"\0"].concat())
    }

    pub(super) fn nested(self, kind: u16, inner: Self) -> Self {
        self.bytes(kind | libc::NLA_F_NESTED as u16, &inner.0)
    }

    /// Bytes as a packet or a register has them.
    pub(super) fn data(self, kind: u16, value: &[u8]) -> Self {
        self.nested(kind, Self::default().bytes(1, value))
    }

    pub(super) fn item(self, item: Self) -> Self {
        self.nested(1, item)
    }
}

pub(super) struct Batch(Vec<u8>);

impl Batch {
    pub(super) fn new() -> Self {
        let mut batch = Self(Vec::new());
        batch.frame(BEGIN, 0, Fields::default());
        batch
    }

    pub(super) fn push(&mut self, kind: i32, flags: i32, fields: Fields) {
        self.frame(NFTABLES << 8 | kind as u16, flags, fields);
    }

    /// The kernel applies it whole or not at all, before `send` returns, and answers only what it refuses.
    pub(super) fn commit(mut self, socket: &OwnedFd) -> io::Result<()> {
        self.frame(END, 0, Fields::default());
        setsockopt(socket, sockopt::SndBufForce, &self.0.len())
            .or_else(|_| setsockopt(socket, sockopt::SndBuf, &self.0.len()))?;
        rustix::net::send(socket, &self.0, SendFlags::empty())?;
        let (mut answer, mut outcome) = ([0; HEADER_BYTES + 4], Ok(()));
        loop {
            match rustix::net::recv(socket, &mut answer, RecvFlags::empty()) {
                Err(Errno::AGAIN) => return outcome,
                Err(Errno::NOBUFS) => outcome = outcome.and(Err(Errno::NOBUFS.into())),
                Err(error) => return Err(error.into()),
                Ok(_) => {
                    let [.., a, b, c, d] = answer;
                    outcome =
                        outcome.and(Err(io::Error::from_raw_os_error(-i32::from_ne_bytes([a, b, c, d]))));
                }
            }
        }
    }

    fn frame(&mut self, kind: u16, flags: i32, Fields(fields): Fields) {
        const SEQUENCE_AND_SENDER: [u8; 8] = [0; 8];
        let [high, low] = NFTABLES.to_be_bytes();
        self.0.extend(((HEADER_BYTES + 4 + fields.len()) as u32).to_ne_bytes());
        self.0.extend([kind, (libc::NLM_F_REQUEST | flags) as u16].map(u16::to_ne_bytes).as_flattened());
        self.0.extend(SEQUENCE_AND_SENDER);
        self.0.extend([libc::NFPROTO_IPV4 as u8, libc::NFNETLINK_V0 as u8, high, low]);
        self.0.extend(fields);
    }
}

//! Keeps each QUIC connection with the process that accepted it, while a reload has several edge processes on one
//! port.
//!
//! The port has a group of `SO_REUSEPORT` sockets. Each process serves one socket, and encodes that socket's number
//! in its connection ids. A BPF program steers packets by that number, and steers new connections to the newest
//! process.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_B, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_MOD, BPF_RET};
use quinn::{ConnectionId, ConnectionIdGenerator};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

/// A connection id that a client chooses has at least eight bytes, so the length tells the edge's ids from a
/// client's.
const ID_BYTES: usize = 7;
const LONG_HEADER: u32 = 0x80;

/// One socket of the QUIC port's `SO_REUSEPORT` group, with its index in the group.
pub struct QuicSocket {
    pub number: u8,
    pub socket: UdpSocket,
}

impl QuicSocket {
    /// The number of sockets in the group. It must divide 256, since a connection id's first byte modulo `COUNT` is
    /// the socket's number.
    pub const COUNT: u8 = 8;

    /// Binds the whole group, in the order of the sockets' numbers. The kernel keeps that numbering as long as all
    /// the sockets stay open.
    pub fn bind_all(address: SocketAddr) -> io::Result<Vec<UdpSocket>> {
        // Bind once without `SO_REUSEPORT`, to fail if the port is taken and not join another program's group.
        drop(UdpSocket::bind(address)?);
        let bind = |_| {
            let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
            let socket = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
            sockopt::set_socket_reuseport(&socket, true)?;
            rustix::net::bind(&socket, &address)?;
            Ok(socket.into())
        };
        (0..Self::COUNT).map(bind).collect()
    }

    #[allow(unsafe_code)]
    pub(super) fn steer_new_connections_here(&self) -> io::Result<()> {
        let step = |code: u32, k: u32, (jt, jf)| libc::sock_filter { code: code as u16, jt, jf, k };
        let load = |offset| step(BPF_LD | BPF_B | BPF_ABS, offset, (0, 0));
        let [into_range, choose] =
            [step(BPF_ALU | BPF_MOD | BPF_K, Self::COUNT.into(), (0, 0)), step(BPF_RET | BPF_A, 0, (0, 0))];
        let mut steps = [
            load(0),
            step(BPF_JMP | BPF_JSET | BPF_K, LONG_HEADER, (3, 0)),
            // In a short header, the connection id follows the flags.
            load(1),
            into_range,
            choose,
            // In a long header, the connection id follows the flags, the version and the id's length.
            load(5),
            step(BPF_JMP | BPF_JEQ | BPF_K, ID_BYTES as u32, (0, 3)),
            load(6),
            into_range,
            choose,
            step(BPF_RET | BPF_K, self.number.into(), (0, 0)),
        ];
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        let (socket, size) = (self.socket.as_raw_fd(), size_of_val(&program) as libc::socklen_t);
        let (level, option) = (libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF);
        // SAFETY: the kernel only reads `program` and the steps that it points to, and both outlive the call.
        match unsafe { libc::setsockopt(socket, level, option, (&raw const program).cast(), size) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Generates connection ids that the BPF program steers to the socket with this number.
pub(super) struct IdGenerator(pub(super) u8);

impl ConnectionIdGenerator for IdGenerator {
    fn generate_cid(&mut self) -> ConnectionId {
        let mut id = [0; ID_BYTES];
        aws_lc_rs::rand::fill(&mut id).expect("the system has randomness");
        id[0] = id[0] - id[0] % QuicSocket::COUNT + self.0;
        ConnectionId::new(&id)
    }

    fn cid_len(&self) -> usize {
        ID_BYTES
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

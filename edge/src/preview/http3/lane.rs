//! Keeps each QUIC connection with the process that it began with, while a reload has several on one port.
//!
//! The port has a socket for each lane. A process serves one, and writes its number into the ids of its
//! connections. The kernel steers by that, and sends newcomers to the newest process.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_B, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_MOD, BPF_RET};
use quinn::{ConnectionId, ConnectionIdGenerator};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

/// An id that a client has made up has at least eight bytes, so the length tells ours from it.
const ID_BYTES: usize = 7;
const LONG_HEADER: u32 = 0x80;

pub struct Lane {
    pub number: u8,
    pub socket: UdpSocket,
}

impl Lane {
    /// It divides 256.
    pub const COUNT: u8 = 8;

    /// In the order of their numbers, which holds for as long as all stay open.
    pub fn bind_all(address: SocketAddr) -> io::Result<Vec<UdpSocket>> {
        // Sockets that share a port would also share it with another program's.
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
    pub(super) fn take_newcomers(&self) -> io::Result<()> {
        let step = |code: u32, k: u32, (jt, jf)| libc::sock_filter { code: code as u16, jt, jf, k };
        let load = |offset| step(BPF_LD | BPF_B | BPF_ABS, offset, (0, 0));
        let [into_range, choose] =
            [step(BPF_ALU | BPF_MOD | BPF_K, Self::COUNT.into(), (0, 0)), step(BPF_RET | BPF_A, 0, (0, 0))];
        let mut steps = [
            load(0),
            step(BPF_JMP | BPF_JSET | BPF_K, LONG_HEADER, (3, 0)),
            // In a short header, the id follows the flags.
            load(1),
            into_range,
            choose,
            // In a long one, it follows the version and its own length.
            load(5),
            step(BPF_JMP | BPF_JEQ | BPF_K, ID_BYTES as u32, (0, 3)),
            load(6),
            into_range,
            choose,
            step(BPF_RET | BPF_K, self.number.into(), (0, 0)),
        ];
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        let (socket, size) = (self.socket.as_raw_fd(), size_of_val(&program) as libc::socklen_t);
        // SAFETY: the kernel only reads `program` and the steps that it points to, and both outlive the call.
        match unsafe {
            libc::setsockopt(
                socket,
                libc::SOL_SOCKET,
                libc::SO_ATTACH_REUSEPORT_CBPF,
                (&raw const program).cast(),
                size,
            )
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Makes the ids of one lane.
pub(super) struct Ids(pub(super) u8);

impl ConnectionIdGenerator for Ids {
    fn generate_cid(&mut self) -> ConnectionId {
        let mut id = [0; ID_BYTES];
        aws_lc_rs::rand::fill(&mut id).expect("the system has randomness");
        id[0] = id[0] - id[0] % Lane::COUNT + self.0;
        ConnectionId::new(&id)
    }

    fn cid_len(&self) -> usize {
        ID_BYTES
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

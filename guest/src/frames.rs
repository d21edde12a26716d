//! Sends frames to the host.

use std::io::{self, Write};
use std::net::TcpStream;

use porthole_helper_protocol::{Frame, Reply};

pub(crate) fn send(mut host: &TcpStream, frame: &Frame) -> io::Result<()> {
    host.write_all(&frame.encode())
}

pub(crate) fn reply(host: &TcpStream, reply: Reply) -> io::Result<()> {
    send(host, &Frame::Reply(reply))
}

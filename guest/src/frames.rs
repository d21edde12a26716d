//! Sends frames to the host, and presents a job's frames as byte streams.

use std::io::{self, Cursor, Read, Write};
use std::net::{Shutdown, TcpStream};

use porthole_helper_protocol::{Frame, MAX_FROM_GUEST, MAX_TO_GUEST, Reply};
use serde::Serialize;

pub(crate) fn send(mut host: &TcpStream, frame: &Frame) -> io::Result<()> {
    host.write_all(&frame.encode())
}

pub(crate) fn reply(host: &TcpStream, reply: Reply) -> io::Result<()> {
    send(host, &Frame::Reply(reply))
}

pub(crate) fn send_json(host: &TcpStream, value: &impl Serialize) -> io::Result<()> {
    Output(host).write_all(&serde_json::to_vec(value)?)
}

/// Sends a job's last frame, and waits for the host to close the connection. Closing first, with input unread, would
/// reset the connection, and the host could lose the last frames.
pub(crate) fn finish(mut host: &TcpStream, last: &Frame) -> io::Result<()> {
    send(host, last)?;
    host.shutdown(Shutdown::Write)?;
    io::copy(&mut host, &mut io::sink()).map(drop)
}

/// Like [`finish`], with the last frame of an operation.
pub(crate) fn finish_operation(host: &TcpStream, outcome: io::Result<()>) -> io::Result<()> {
    finish(host, &outcome.map_or_else(|error| Frame::Failure(error.into()), |()| Frame::Exit(0)))
}

/// Writes [`Frame::Stdout`].
pub(crate) struct Output<'a>(pub(crate) &'a TcpStream);

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(MAX_FROM_GUEST)];
        send(self.0, &Frame::Stdout(bytes.into())).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads [`Frame::Stdin`]. A connection that closes before the input's end is an error, not an end of file.
pub(crate) struct Input<'a> {
    host: &'a TcpStream,
    /// `None` once the input has ended.
    unread: Option<Cursor<Vec<u8>>>,
}

impl<'a> Input<'a> {
    pub(crate) fn new(host: &'a TcpStream) -> Self {
        Self { host, unread: Some(Cursor::default()) }
    }
}

impl Read for Input<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(unread) = &mut self.unread {
            if unread.position() < unread.get_ref().len() as u64 {
                return unread.read(buffer);
            }
            let Ok(Frame::Stdin(bytes)) = Frame::read(&mut self.host, MAX_TO_GUEST) else {
                return Err(io::Error::other("the upload was cut off"));
            };
            self.unread = (!bytes.is_empty()).then(|| Cursor::new(bytes));
        }
        Ok(0)
    }
}

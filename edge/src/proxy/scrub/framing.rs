//! Finds where messages end. A peer waits for the whole of one, so none of it may be held back.

use std::io;

use http::HeaderMap;
use http::header::CONTENT_TYPE;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framing {
    /// Text, or a download.
    None,
    Grpc,
    WebSocket,
    /// A tunnel in which any piece may be a message.
    Unknown,
}

impl Framing {
    pub(crate) fn of_tunnel(is_websocket: bool) -> Self {
        if is_websocket { Self::WebSocket } else { Self::Unknown }
    }

    pub(super) fn of_body(response: &HeaderMap) -> Self {
        let kind = response.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        let is_framed = (kind.starts_with("application/grpc") && !kind.contains("-text"))
            || kind.starts_with("application/connect+");
        if is_framed { Self::Grpc } else { Self::None }
    }
}

pub(super) struct Messages {
    framing: Framing,
    /// As much of the next message's header as has come.
    header: Vec<u8>,
    payload_left: u64,
}

impl Messages {
    pub(super) fn new(framing: Framing) -> Self {
        Self { framing, header: Vec::new(), payload_left: 0 }
    }

    /// Whether a message ends with these bytes. It fails at one that is compressed or masked.
    pub(super) fn end_with(&mut self, mut bytes: &[u8]) -> io::Result<bool> {
        if matches!(self.framing, Framing::None | Framing::Unknown) {
            return Ok(self.framing == Framing::Unknown);
        }
        loop {
            let skipped = self.payload_left.min(bytes.len() as u64);
            self.payload_left -= skipped;
            let Some((byte, rest)) = bytes[skipped as usize..].split_first() else {
                return Ok(self.payload_left == 0 && self.header.is_empty());
            };
            bytes = rest;
            self.header.push(*byte);
            if let Some(length) = self.length()? {
                self.payload_left = length;
                self.header.clear();
            }
        }
    }

    /// `None` until the header is whole.
    fn length(&self) -> io::Result<Option<u64>> {
        let number = |bytes: &[u8]| Some(bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)));
        let unreadable = || Err(io::Error::other("a message is compressed, and cannot be scrubbed"));
        match (self.framing, &self.header[..]) {
            (Framing::Grpc, [flags, ..]) if flags & 1 != 0 => unreadable(),
            (Framing::Grpc, [_, length @ ..]) if length.len() == 4 => Ok(number(length)),
            (Framing::WebSocket, [first, second, ..]) if first & 0x70 != 0 || second & 0x80 != 0 => {
                unreadable()
            }
            (Framing::WebSocket, [_, length @ ..126]) => Ok(number(&[*length])),
            (Framing::WebSocket, [_, 126, length @ ..]) if length.len() == 2 => Ok(number(length)),
            (Framing::WebSocket, [_, 127, length @ ..]) if length.len() == 8 => Ok(number(length)),
            _ => Ok(None),
        }
    }
}

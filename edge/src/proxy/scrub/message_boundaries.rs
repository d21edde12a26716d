//! Finds the ends of gRPC and WebSocket messages. The receiver waits for a whole message, so the scrubber must not
//! hold back a message's last bytes.

use std::io;

use http::HeaderMap;
use http::header::CONTENT_TYPE;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framing {
    /// A plain byte stream, such as text or a download.
    None,
    Grpc,
    WebSocket,
    /// An upgraded connection of an unknown protocol, where any chunk may end a message.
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

pub(super) struct MessageBoundaries {
    framing: Framing,
    /// The bytes of the next message's header that have arrived so far.
    header: Vec<u8>,
    payload_left: u64,
}

impl MessageBoundaries {
    pub(super) fn new(framing: Framing) -> Self {
        Self { framing, header: Vec::new(), payload_left: 0 }
    }

    /// Consumes `bytes`, and returns whether they end on a message boundary. Fails on a compressed message, or on a
    /// WebSocket frame with the MASK bit, since neither can be searched.
    pub(super) fn advance(&mut self, mut bytes: &[u8]) -> io::Result<bool> {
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

    /// The payload's length. `None` until the header is complete.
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

//! Relays a preview's WebSocket. Pings and heartbeats do not keep the sandbox awake, and while the sandbox sleeps the
//! edge replies to them itself. Any other message wakes the sandbox.

mod frames;

use std::io;
use std::sync::Arc;

use porthole_cluster::Activity;
use porthole_config::lifecycle::ActivityKind;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::Mutex;

use self::frames::{CLOSE, PONG, Piece, Scanner};
use crate::proxy::{MonitoredClient, next_chunk};

pub(super) async fn relay(
    guest: impl AsyncRead + AsyncWrite,
    visitor: impl AsyncRead + AsyncWrite + Unpin,
    activity: Arc<Activity>,
) -> io::Result<()> {
    let ((from_guest, to_guest), visitor) = (tokio::io::split(guest), &MonitoredClient::new(visitor));
    let socket = WebSocket {
        activity,
        to_visitor: Mutex::new((visitor, Scanner::default())),
        last_heartbeat: Mutex::default(),
    };
    let both_ways = async {
        tokio::try_join!(socket.relay_to_guest(visitor, to_guest), socket.relay_to_visitor(from_guest))
    };
    // While the guest does not read, the visitor's FIN may be queued behind unread data. So probe with an unsolicited
    // pong, which a live client ignores and a closed socket responds to with a reset.
    let disconnect = async {
        loop {
            visitor.stalled().await?;
            socket.inject_frame(&frames::control(PONG, &[])).await?;
        }
    };
    tokio::select! {
        biased;
        ended = both_ways => ended.map(drop),
        disconnected = disconnect => disconnected,
    }
}

struct WebSocket<W> {
    activity: Arc<Activity>,
    to_visitor: Mutex<(W, Scanner)>,
    /// The visitor's last heartbeat that reached the guest, and the guest's reply to it.
    last_heartbeat: Mutex<Option<Heartbeat>>,
}

struct Heartbeat {
    text: Vec<u8>,
    reply: Option<Vec<u8>>,
}

impl<W: AsyncWrite + Unpin> WebSocket<W> {
    async fn relay_to_guest(
        &self,
        mut visitor: impl AsyncRead + Unpin,
        mut guest: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let mut scanner = Scanner::default();
        loop {
            let buffer = next_chunk(&mut visitor).await?;
            let (length @ 1.., mut passed, mut scanned) = (buffer.len(), 0, 0) else { break };
            while scanned < length {
                let (piece, size) = scanner.next(&buffer[scanned..length]);
                if self.activity.is_asleep() && self.reply_for_guest(&piece).await? {
                    // Forward a close frame without waking the guest, which reads the frame at its next wake.
                    let is_close = matches!(piece, Piece::Close(_));
                    guest.write_all(&buffer[passed..if is_close { scanned + size } else { scanned }]).await?;
                    if is_close {
                        self.to_visitor.lock().await.0.shutdown().await?;
                        return Err(io::ErrorKind::ConnectionAborted.into());
                    }
                    passed = scanned + size;
                } else {
                    self.record_visitor_frame(piece).await;
                }
                scanned += size;
            }
            guest.write_all(&buffer[passed..length]).await?;
        }
        guest.shutdown().await?;
        // A sleeping guest will not close its side, so end the relay with an error.
        if self.activity.is_asleep() { Err(io::ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
    }

    async fn record_visitor_frame(&self, piece: Piece) {
        if piece == Piece::Data || self.activity.is_asleep() {
            self.activity.mark_and_wake(ActivityKind::Stream);
        }
        if let Piece::Heartbeat(text) = piece {
            *self.last_heartbeat.lock().await = Some(Heartbeat { text, reply: None });
        }
    }

    /// Replies to the visitor on behalf of the sleeping guest, if the guest's reply is known. Returns whether the
    /// frame has been handled.
    async fn reply_for_guest(&self, piece: &Piece) -> io::Result<bool> {
        let reply = match piece {
            Piece::Data => return Ok(false),
            Piece::Pong => return Ok(true),
            Piece::Ping(payload) => frames::control(PONG, payload),
            Piece::Close(payload) => frames::control(CLOSE, payload),
            Piece::Heartbeat(text) => match &*self.last_heartbeat.lock().await {
                Some(Heartbeat { text: last, reply: Some(reply) }) if last == text => reply.clone(),
                Some(Heartbeat { reply, .. }) => return Ok(reply.is_none()),
                None => return Ok(false),
            },
        };
        self.inject_frame(&reply).await
    }

    /// Sends the visitor a frame from the edge, or drops it if the guest has sent a close frame. Returns false if the
    /// guest is in the middle of a message.
    async fn inject_frame(&self, frame: &[u8]) -> io::Result<bool> {
        let (visitor, scanner) = &mut *self.to_visitor.lock().await;
        if scanner.is_between_messages() && !scanner.has_closed() {
            visitor.write_all(frame).await?;
            visitor.flush().await?;
        }
        Ok(scanner.is_between_messages())
    }

    async fn relay_to_visitor(&self, mut guest: impl AsyncRead + Unpin) -> io::Result<()> {
        loop {
            let buffer = next_chunk(&mut guest).await?;
            if buffer.is_empty() {
                return self.to_visitor.lock().await.0.shutdown().await;
            }
            let (visitor, scanner) = &mut *self.to_visitor.lock().await;
            let mut rest = &buffer[..];
            while !rest.is_empty() {
                let (piece, size) = scanner.next(rest);
                match piece {
                    Piece::Data => self.activity.mark(ActivityKind::Stream),
                    Piece::Heartbeat(_) => {
                        let mut last = self.last_heartbeat.lock().await;
                        if let Some(Heartbeat { reply: reply @ None, .. }) = &mut *last {
                            *reply = Some(rest[..size].into());
                        }
                    }
                    _ => {}
                }
                rest = &rest[size..];
            }
            visitor.write_all(&buffer).await?;
            visitor.flush().await?;
        }
    }
}

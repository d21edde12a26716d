//! Carries a preview's WebSocket. Heartbeats are no use of the sandbox, and while it sleeps the edge
//! answers them in its place. Anything else wakes it.

mod frames;

use std::io;
use std::sync::Arc;

use porthole_cluster::Activity;
use porthole_config::lifecycle::Use;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::Mutex;

use self::frames::{CLOSE, PONG, Piece, Scanner};
use crate::proxy::{TunnelClient, next_chunk};

pub(super) async fn carry(
    guest: impl AsyncRead + AsyncWrite,
    visitor: impl AsyncRead + AsyncWrite + Unpin,
    activity: Arc<Activity>,
) -> io::Result<()> {
    let ((from_guest, to_guest), visitor) = (tokio::io::split(guest), &TunnelClient::new(visitor));
    let socket = WebSocket {
        activity,
        outward: Mutex::new((visitor, Scanner::default())),
        last_beat: Mutex::default(),
    };
    let both_ways =
        async { tokio::try_join!(socket.pass_in(visitor, to_guest), socket.pass_out(from_guest)) };
    // A visitor's FIN may be queued behind what the guest does not read, but a closed socket answers data with a
    // reset. A pong that nobody has asked for is allowed, and ignored.
    let departure = async {
        loop {
            visitor.stalled().await?;
            socket.send_own(&frames::control(PONG, &[])).await?;
        }
    };
    tokio::select! {
        biased;
        ended = both_ways => ended.map(drop),
        gone = departure => gone,
    }
}

struct WebSocket<W> {
    activity: Arc<Activity>,
    outward: Mutex<(W, Scanner)>,
    /// The visitor's last heartbeat that reached the guest, and the frame that answered it.
    last_beat: Mutex<Option<Beat>>,
}

struct Beat {
    text: Vec<u8>,
    answer: Option<Vec<u8>>,
}

impl<W: AsyncWrite + Unpin> WebSocket<W> {
    async fn pass_in(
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
                if self.activity.is_asleep() && self.synthetic_address(&piece).await? {
                    // The guest learns of a close when it next wakes.
                    let is_close = matches!(piece, Piece::Close(_));
                    guest.write_all(&buffer[passed..if is_close { scanned + size } else { scanned }]).await?;
                    if is_close {
                        return self
                            .outward
                            .lock()
                            .await
                            .0
                            .shutdown()
                            .await
                            .and(Err(io::ErrorKind::ConnectionAborted.into()));
                    }
                    passed = scanned + size;
                } else {
                    self.note_inward(piece).await;
                }
                scanned += size;
            }
            guest.write_all(&buffer[passed..length]).await?;
        }
        guest.shutdown().await?;
        // A guest that sleeps will not close its side.
        if self.activity.is_asleep() { Err(io::ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
    }

    async fn note_inward(&self, piece: Piece) {
        if piece == Piece::Data || self.activity.is_asleep() {
            self.activity.mark_and_wake(Use::Stream);
        }
        if let Piece::Heartbeat(text) = piece {
            *self.last_beat.lock().await = Some(Beat { text, answer: None });
        }
    }

    /// Answers for the guest, if it is known what that would say.
    async fn synthetic_address(&self, piece: &Piece) -> io::Result<bool> {
        let answer = match piece {
            Piece::Data => return Ok(false),
            Piece::Pong => return Ok(true),
            Piece::Ping(payload) => frames::control(PONG, payload),
            Piece::Close(payload) => frames::control(CLOSE, payload),
            Piece::Heartbeat(text) => match &*self.last_beat.lock().await {
                Some(Beat { text: last, answer: Some(answer) }) if last == text => answer.clone(),
                Some(Beat { answer, .. }) => return Ok(answer.is_none()),
                None => return Ok(false),
            },
        };
        self.send_own(&answer).await
    }

    /// Sends the visitor a frame of the edge's own, unless the guest is in the middle of a message.
    async fn send_own(&self, frame: &[u8]) -> io::Result<bool> {
        let (visitor, scanner) = &mut *self.outward.lock().await;
        if scanner.is_between_messages() {
            visitor.write_all(frame).await?;
            visitor.flush().await?;
        }
        Ok(scanner.is_between_messages())
    }

    async fn pass_out(&self, mut guest: impl AsyncRead + Unpin) -> io::Result<()> {
        loop {
            let buffer = next_chunk(&mut guest).await?;
            if buffer.is_empty() {
                return self.outward.lock().await.0.shutdown().await;
            }
            let (visitor, scanner) = &mut *self.outward.lock().await;
            let mut rest = &buffer[..];
            while !rest.is_empty() {
                let (piece, size) = scanner.next(rest);
                match piece {
                    Piece::Data => self.activity.mark(Use::Stream),
                    Piece::Heartbeat(_) => {
                        if let Some(Beat { answer: answer @ None, .. }) = &mut *self.last_beat.lock().await {
                            *answer = Some(rest[..size].into());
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

//! A connection to an upstream, with its bytes counted and held to the sandbox's bandwidth.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use porthole_config::address::Peer;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Sleep;

use super::book::{Book, Direction};
use crate::proxy::limits::{Permit, RateLimiter};
use crate::proxy::{ReceiveBudget, ReceiveBuffer, Socket};

const BURST: Duration = Duration::from_millis(100);
/// Under a limit, no single read or write takes more than this part of a second's bytes.
const TURNS_PER_SECOND: u64 = 10;

/// All of one sandbox's traffic passes one.
pub(super) struct Meter {
    book: Arc<Book>,
    /// Zero for no limit.
    bytes_per_second: AtomicU64,
    paces: [RateLimiter; 2],
    receive_budget: ReceiveBudget,
}

impl Meter {
    pub(super) fn new(book: Arc<Book>) -> Self {
        Self {
            book,
            bytes_per_second: AtomicU64::new(0),
            paces: [BURST; 2].map(RateLimiter::new),
            receive_budget: ReceiveBudget::default(),
        }
    }

    pub(super) fn limit(&self, bytes_per_second: Option<u64>) {
        self.bytes_per_second.store(bytes_per_second.unwrap_or(0), Ordering::Relaxed);
    }

    pub(super) async fn turn(&self, direction: Direction) {
        let mut pause = None;
        std::future::poll_fn(|context| self.poll_turn(context, direction, &mut pause)).await;
    }

    pub(super) fn count(&self, direction: Direction, bytes: usize) {
        self.book.count(direction, bytes as u64);
        if let Some(rate) = self.rate() {
            self.paces[direction as usize].consume(bytes, rate);
        }
    }

    fn rate(&self) -> Option<u64> {
        Some(self.bytes_per_second.load(Ordering::Relaxed)).filter(|rate| *rate > 0)
    }

    /// Ready with how many bytes may pass now, where that is limited.
    fn poll_turn(
        &self,
        context: &mut Context<'_>,
        direction: Direction,
        pause: &mut Pause,
    ) -> Poll<Option<usize>> {
        loop {
            if let Some(sleep) = pause {
                ready!(sleep.as_mut().poll(context));
            }
            let rate = self.rate();
            *pause = rate
                .and_then(|_| self.paces[direction as usize].delay())
                .map(tokio::time::sleep)
                .map(Box::pin);
            if pause.is_none() {
                return Poll::Ready(rate.map(|rate| rate.div_ceil(TURNS_PER_SECOND) as usize));
            }
        }
    }
}

type Pause = Option<Pin<Box<Sleep>>>;

/// Where a connection leads.
#[derive(Debug, Clone, Copy)]
pub(super) struct Route {
    /// Unknown where the proxy looks names up.
    pub(super) peer: Option<Peer>,
    /// It ends at the proxy, which wants each request with its whole URL.
    pub(super) ends_at_proxy: bool,
}

pub(super) struct Link {
    pub(super) socket: Socket,
    pub(super) route: Route,
    meter: Arc<Meter>,
    pauses: [Pause; 2],
    receive_buffer: ReceiveBuffer,
    _seat: Permit,
}

impl Link {
    pub(super) fn new(socket: Socket, route: Route, meter: Arc<Meter>, seat: Permit) -> Self {
        let receive_buffer = ReceiveBuffer::new(meter.receive_budget.clone());
        Self { socket, route, meter, pauses: [None, None], receive_buffer, _seat: seat }
    }

    fn poll_turn(&mut self, context: &mut Context<'_>, direction: Direction) -> Poll<Option<usize>> {
        self.meter.poll_turn(context, direction, &mut self.pauses[direction as usize])
    }

    fn poll_socket(&mut self, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        let read = Pin::new(&mut self.socket).poll_read(context, buffer);
        match read {
            Poll::Ready(_) => self.receive_buffer.record_read(&self.socket, room - buffer.remaining()),
            Poll::Pending => self.receive_buffer.record_drained(),
        }
        read
    }
}

impl AsyncRead for Link {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        if let Some(most) = ready!(self.poll_turn(context, Direction::In)) {
            let mut part = ReadBuf::new(buffer.initialize_unfilled_to(most.min(room)));
            ready!(self.poll_socket(context, &mut part))?;
            let length = part.filled().len();
            buffer.advance(length);
        } else {
            ready!(self.poll_socket(context, buffer))?;
        }
        self.meter.count(Direction::In, room - buffer.remaining());
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Link {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        let most = ready!(self.poll_turn(context, Direction::Out))
            .map_or(buffer.len(), |most| most.min(buffer.len()));
        let written = ready!(Pin::new(&mut self.socket).poll_write(context, &buffer[..most]))?;
        self.meter.count(Direction::Out, written);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

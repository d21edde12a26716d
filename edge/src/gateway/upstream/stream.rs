//! A TCP stream to an upstream, which counts its bytes and obeys the sandbox's bandwidth limit.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use porthole_runtime::delegate_io;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::gateway::sandbox::{Bandwidth, Delay, Direction, UpstreamRoute};
use crate::proxy::limits::Permit;
use crate::proxy::{ReceiveBuffer, Socket};

pub(crate) struct UpstreamStream {
    pub(crate) socket: Socket,
    pub(crate) route: UpstreamRoute,
    bandwidth: Arc<Bandwidth>,
    delays: [Delay; 2],
    receive_buffer: ReceiveBuffer,
    _permit: Permit,
}

impl UpstreamStream {
    pub(crate) fn new(
        socket: Socket,
        route: UpstreamRoute,
        bandwidth: Arc<Bandwidth>,
        permit: Permit,
    ) -> Self {
        let receive_buffer = ReceiveBuffer::new(bandwidth.receive_budget.clone());
        Self { socket, route, bandwidth, delays: [None, None], receive_buffer, _permit: permit }
    }

    fn poll_capacity(&mut self, context: &mut Context<'_>, direction: Direction) -> Poll<Option<usize>> {
        self.bandwidth.poll_capacity(context, direction, &mut self.delays[direction as usize])
    }

    fn poll_socket(&mut self, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let capacity = buffer.remaining();
        let read = Pin::new(&mut self.socket).poll_read(context, buffer);
        match read {
            Poll::Ready(_) => self.receive_buffer.record_read(&self.socket, capacity - buffer.remaining()),
            Poll::Pending => self.receive_buffer.record_drained(),
        }
        read
    }
}

impl AsyncRead for UpstreamStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let capacity = buffer.remaining();
        if let Some(max) = ready!(self.poll_capacity(context, Direction::In)) {
            let mut part = ReadBuf::new(buffer.initialize_unfilled_to(max.min(capacity)));
            ready!(self.poll_socket(context, &mut part))?;
            let length = part.filled().len();
            buffer.advance(length);
        } else {
            ready!(self.poll_socket(context, buffer))?;
        }
        self.bandwidth.count(Direction::In, capacity - buffer.remaining());
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for UpstreamStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        let max = ready!(self.poll_capacity(context, Direction::Out))
            .map_or(buffer.len(), |max| max.min(buffer.len()));
        let written = ready!(Pin::new(&mut self.socket).poll_write(context, &buffer[..max]))?;
        self.bandwidth.count(Direction::Out, written);
        Poll::Ready(Ok(written))
    }

    delegate_io!(socket: poll_flush, poll_shutdown);
}

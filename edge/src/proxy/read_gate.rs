//! Skips the reads that cannot be ready. hyper reads several times whenever its task runs, and a read that finds
//! nothing still passes through TLS and tokio.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use porthole_runtime::delegate_io;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// After a pending read, polls the stream again only once the stream has woken the task.
pub(crate) struct ReadGate<S> {
    stream: S,
    /// The waker that the stream is given, and its state.
    waker: Option<(Waker, Arc<ReadWaker>)>,
}

struct ReadWaker {
    task: Waker,
    may_be_ready: AtomicBool,
}

impl Wake for ReadWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.may_be_ready.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

impl<S> ReadGate<S> {
    pub(crate) fn new(stream: S) -> Self {
        Self { stream, waker: None }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ReadGate<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, waker } = self.get_mut();
        // An upgrade moves the stream to another task.
        waker.take_if(|(_, state)| !state.task.will_wake(context.waker()));
        let (waker, state) = waker.get_or_insert_with(|| {
            let state = Arc::new(ReadWaker { task: context.waker().clone(), may_be_ready: true.into() });
            (Arc::clone(&state).into(), state)
        });
        if !state.may_be_ready.swap(false, Ordering::Acquire) {
            return Poll::Pending;
        }
        let read = Pin::new(stream).poll_read(&mut Context::from_waker(waker), buffer);
        if read.is_ready() {
            state.may_be_ready.store(true, Ordering::Relaxed);
        }
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for ReadGate<S> {
    delegate_io!(stream: poll_write, poll_write_vectored, is_write_vectored, poll_flush, poll_shutdown);
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use futures_util::{StreamExt, poll, stream};
    use tokio::io::AsyncReadExt;
    use tokio::sync::mpsc;
    use tokio_util::io::StreamReader;

    use super::*;

    #[tokio::test]
    async fn a_pending_stream_is_polled_again_only_when_it_has_woken_or_moved() {
        static POLLS: AtomicUsize = AtomicUsize::new(0);
        let (sender, mut receiver) = mpsc::unbounded_channel::<&[u8]>();
        let chunks = stream::poll_fn(move |context| {
            POLLS.fetch_add(1, Ordering::Relaxed);
            receiver.poll_recv(context)
        });
        let mut gate = ReadGate::new(StreamReader::new(chunks.map(io::Result::Ok)));
        for _ in 0..3 {
            assert!(poll!(Box::pin(gate.read_u8())).is_pending());
        }
        assert_eq!(POLLS.load(Ordering::Relaxed), 1);

        sender.send(b"ab").unwrap();
        assert_eq!(gate.read_u16().await.unwrap().to_be_bytes(), *b"ab");
        assert!(poll!(Box::pin(gate.read_u8())).is_pending());
        let moved = tokio::spawn(async move { gate.read_u8().await });
        tokio::task::yield_now().await;
        sender.send(b"c").unwrap();
        assert_eq!(moved.await.unwrap().unwrap(), b'c');
    }
}

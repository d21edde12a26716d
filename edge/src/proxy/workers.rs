//! A thread and a runtime for each core. A connection stays on one, with all that it starts.
//!
//! Such a runtime runs its tasks in the order in which they became ready, so requests that arrive together
//! go through each phase together, and their writes reach the other end in one burst.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, thread};

use porthole_runtime::drain;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle};

pub(crate) struct Workers {
    runtimes: Vec<Handle>,
    turn: AtomicUsize,
}

impl Workers {
    /// They last as long as the process.
    pub(crate) fn start(count: Option<NonZeroUsize>) -> io::Result<Self> {
        let start = |_| {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let handle = runtime.handle().clone();
            thread::Builder::new()
                .name("worker".into())
                .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
            Ok(handle)
        };
        let count = count.map_or_else(thread::available_parallelism, Ok)?.get();
        Ok(Self { runtimes: (0..count).map(start).collect::<io::Result<_>>()?, turn: AtomicUsize::new(0) })
    }

    pub(crate) fn next(&self) -> &Handle {
        &self.runtimes[self.turn.fetch_add(1, Ordering::Relaxed) % self.runtimes.len()]
    }

    /// Moves a connection that has just been accepted to the next worker.
    pub(crate) fn serve<F>(&self, stream: TcpStream, serve: impl FnOnce(TcpStream) -> F)
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let worker = self.next();
        let _entered = worker.enter();
        match stream.into_std().and_then(TcpStream::from_std) {
            Ok(stream) => drop(worker.spawn(drain::as_work(serve(stream)))),
            Err(error) => tracing::warn!(%error, "cannot take a connection on"),
        }
    }
}

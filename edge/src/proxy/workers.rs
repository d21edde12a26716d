//! Worker threads, each with a single-threaded runtime and no work stealing. A connection and all its tasks stay on
//! one worker.
//!
//! A single-threaded runtime polls tasks in the order in which they became ready. Requests that arrive together
//! therefore pass each phase together, and their writes reach the peer in one burst.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, thread};

use pingora_runtime::NoStealRuntime;
use porthole_runtime::drain;
use tokio::net::TcpStream;
use tokio::runtime::Handle;

pub(crate) struct Workers {
    runtime: &'static NoStealRuntime,
    next: AtomicUsize,
}

impl Workers {
    /// Starts `count` threads, or one for each core. The threads run until the process exits.
    pub(crate) fn start(count: Option<NonZeroUsize>) -> io::Result<Self> {
        let count = count.map_or_else(thread::available_parallelism, Ok)?.get();
        let runtime = NoStealRuntime::new(count, "worker", Default::default(), Default::default());
        // Pingora starts the threads on first use, and stops them when the runtime is dropped.
        runtime.get_runtime_at(0);
        Ok(Self { runtime: Box::leak(Box::new(runtime)), next: AtomicUsize::new(0) })
    }

    /// Picks a worker round-robin. Pingora's own choice is random, which spreads a few connections unevenly.
    pub(crate) fn next(&self) -> &Handle {
        self.runtime.get_runtime_at(self.next.fetch_add(1, Ordering::Relaxed) % self.runtime.threads())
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
            Err(error) => tracing::warn!(%error, "cannot move a connection to a worker"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn workers_take_turns_and_outlive_their_owner() {
        let workers = Workers::start(NonZeroUsize::new(2)).unwrap();
        let handles = [(); 4].map(|()| workers.next().clone());
        let _ = { workers };
        let mut threads = Vec::new();
        for handle in handles {
            let thread = handle.spawn(async { thread::current() }).await.unwrap();
            assert_eq!(thread.name(), Some("worker"));
            threads.push(thread.id());
        }
        assert_ne!(threads[0], threads[1]);
        assert_eq!(threads[..2], threads[2..]);
    }
}

//! Advances wasmtime's epoch, which interrupts running plugins. The thread sleeps while no plugin runs.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, Thread};
use std::time::Duration;

use wasmtime::Engine;

pub(crate) const TICK: Duration = Duration::from_millis(2);

pub(crate) struct Ticker {
    running: Arc<AtomicUsize>,
    thread: Thread,
}

/// Keeps the ticker running until it is dropped.
pub(crate) struct Ticking<'a>(&'a AtomicUsize);

impl Ticker {
    /// The ticker is a thread and not a task, because looping plugins may occupy every Tokio worker. The thread
    /// never ends, since the process has one runtime for life.
    pub(crate) fn start(engine: Engine) -> io::Result<Self> {
        let running = Arc::new(AtomicUsize::new(0));
        let watched = Arc::clone(&running);
        let thread = thread::Builder::new().name("plugin-ticker".into()).spawn(move || {
            loop {
                if watched.load(Ordering::SeqCst) == 0 {
                    thread::park();
                }
                thread::sleep(TICK);
                engine.increment_epoch();
            }
        })?;
        Ok(Self { running, thread: thread.thread().clone() })
    }

    pub(crate) fn keep_ticking(&self) -> Ticking<'_> {
        if self.running.fetch_add(1, Ordering::SeqCst) == 0 {
            self.thread.unpark();
        }
        Ticking(&self.running)
    }
}

impl Drop for Ticking<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

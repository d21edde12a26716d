//! A cancellation signal that many busy tasks wait for.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Waker};

use tokio_util::sync::CancellationToken;

/// Every connection polls such a signal each time it wakes. A bare [`CancellationToken`] would take its locks at each
/// poll, whereas this takes them only when the task's waker changes.
#[derive(Default)]
pub struct CancelFlag {
    is_set: AtomicBool,
    token: CancellationToken,
}

impl CancelFlag {
    pub fn set(&self) {
        self.is_set.store(true, Ordering::SeqCst);
        self.token.cancel();
    }

    pub fn is_set(&self) -> bool {
        self.is_set.load(Ordering::SeqCst)
    }

    pub async fn wait(&self) {
        let (mut cancelled, mut registered) = (pin!(self.token.cancelled()), None::<Waker>);
        let poll = poll_fn(|context| {
            if self.is_set() {
                return Poll::Ready(());
            } else if registered.as_ref().is_some_and(|registered| registered.will_wake(context.waker())) {
                return Poll::Pending;
            }
            registered = Some(context.waker().clone());
            cancelled.as_mut().poll(context)
        });
        poll.await;
    }
}

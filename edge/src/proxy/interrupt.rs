//! Ends the task that carries a response or an upload. While hyper waits for a peer's window it does not poll the
//! body, so an error from the body would not reach it. Dropping hyper's future resets the stream.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use super::exchange::{Exchange, Part};

type Carried = Option<(Weak<Exchange>, Part)>;

tokio::task_local! {
    static CARRIED: RefCell<Carried>;
}

/// Spawns hyper's HTTP/2 streams with [`spawn`].
#[derive(Clone)]
pub(super) struct Executor;

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, future: F) {
        spawn(future);
    }
}

/// Yields `None` if the part of an exchange that `future` has last [registered](register) is interrupted.
pub(crate) fn interruptible<F: Future>(future: F) -> impl Future<Output = Option<F::Output>> {
    carrying(None, future)
}

/// Says what the enclosing [`interruptible`] future carries. Outside of such a future it does nothing.
pub(super) fn register(exchange: &Arc<Exchange>, part: Part) {
    let _ = CARRIED.try_with(|carried| carried.replace(Some((Arc::downgrade(exchange), part))));
}

/// The new task takes over what the calling task has registered.
pub(super) fn spawn(future: impl Future<Output: Send> + Send + 'static) {
    tokio::spawn(carrying(CARRIED.try_with(RefCell::take).ok().flatten(), future));
}

fn carrying<F: Future>(carried: Carried, future: F) -> impl Future<Output = Option<F::Output>> {
    CARRIED.scope(RefCell::new(carried), async move {
        let mut future = pin!(future);
        let poll = poll_fn(|context| {
            if is_interrupted(None) {
                return Poll::Ready(None);
            }
            match future.as_mut().poll(context) {
                Poll::Pending if is_interrupted(Some(context.waker())) => Poll::Ready(None),
                polled => polled.map(Some),
            }
        });
        poll.await
    })
}

fn is_interrupted(waker: Option<&Waker>) -> bool {
    CARRIED.with(|carried| {
        let Some((exchange, part)) = &*carried.borrow() else { return false };
        exchange.upgrade().is_some_and(|exchange| {
            waker.inspect(|waker| exchange.wake_at_interrupt(*part, waker));
            exchange.is_interrupted(*part)
        })
    })
}

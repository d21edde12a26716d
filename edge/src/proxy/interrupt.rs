//! Aborts the task that is sending a response or an upload. While hyper waits for the peer's flow-control window it
//! does not poll the body, so an error from the body would not reach hyper. Dropping hyper's future resets the stream
//! instead.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use super::exchange::{Exchange, Part};

/// The part of an exchange whose interrupt aborts the current task.
type Trigger = Option<(Weak<Exchange>, Part)>;

tokio::task_local! {
    static TRIGGER: RefCell<Trigger>;
}

/// Spawns the tasks of hyper's HTTP/2 streams so that they can be interrupted.
#[derive(Clone)]
pub(super) struct Executor;

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, future: F) {
        spawn(future);
    }
}

/// Runs `future`, but drops it and returns `None` if the exchange part that it last [registered](register) is
/// interrupted.
pub(crate) fn interruptible<F: Future>(future: F) -> impl Future<Output = Option<F::Output>> {
    interruptible_by(None, future)
}

/// Makes an interrupt of `part` abort the enclosing [`interruptible`] future. Does nothing outside such a future.
pub(super) fn register(exchange: &Arc<Exchange>, part: Part) {
    let _ = TRIGGER.try_with(|trigger| trigger.replace(Some((Arc::downgrade(exchange), part))));
}

/// Runs a request whose response may replace an earlier one. If it gives none, the earlier registration stands.
pub(crate) async fn try_replacement<T>(request: impl Future<Output = Option<T>>) -> Option<T> {
    let earlier = TRIGGER.try_with(|trigger| trigger.borrow().clone()).ok().flatten();
    let response = request.await;
    if response.is_none() {
        let _ = TRIGGER.try_with(|trigger| trigger.replace(earlier));
    }
    response
}

/// Spawns an interruptible task, and moves the calling task's registration to the new task.
pub(super) fn spawn(future: impl Future<Output: Send> + Send + 'static) {
    tokio::spawn(interruptible_by(TRIGGER.try_with(RefCell::take).ok().flatten(), future));
}

fn interruptible_by<F: Future>(trigger: Trigger, future: F) -> impl Future<Output = Option<F::Output>> {
    TRIGGER.scope(RefCell::new(trigger), async move {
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
    TRIGGER.with(|trigger| {
        let Some((exchange, part)) = &*trigger.borrow() else { return false };
        exchange.upgrade().is_some_and(|exchange| {
            waker.inspect(|waker| exchange.wake_on_interrupt(*part, waker));
            exchange.is_interrupted(*part)
        })
    })
}

//! A type-erased result. With it, the write queue is compiled once, and not once for each caller.

use std::any::Any;

pub(super) struct AnyValue(Box<dyn Any + Send>);

impl AnyValue {
    pub(super) fn new<T: Send + 'static>(value: T) -> Self {
        Self(Box::new(value))
    }

    /// Panics unless `T` is the type that was given to [`Self::new`].
    pub(super) fn take<T: 'static>(self) -> T {
        *self.0.downcast().expect("a value is taken as the type that it was made from")
    }
}

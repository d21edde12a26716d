//! One instance of a plugin, and the limits on its calls.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wasmtime::component::{ComponentNamedList, InstancePre, Lift, Lower, TypedFunc};
use wasmtime::{ResourceLimiter, Store, Trap, UpdateDeadline};

use crate::Error;
use crate::cached_edits::CachedEdits;
use crate::imports::Call;
use crate::ticker::TICK;

pub(crate) const MEMORY_LIMIT: usize = 128 << 20;
/// Tables of handles are outside the plugin's memory, and never shrink.
const MAX_HANDLES: usize = 1024;
/// The limit on a call's execution time. It is counted in ticks during which the plugin runs, so that a busy machine
/// does not fail a correct plugin.
const EXECUTION_LIMIT: Duration = Duration::from_secs(1);
/// The limit on a call's wall-clock time, including waits for locks and fetches.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Instance {
    /// Kept with the instance, since they hold secrets as it does, and serve the same sandbox and injection.
    pub(crate) cached_edits: Option<Arc<CachedEdits>>,
    store: Store<StoreData>,
    created: Instant,
    /// `None` until the first call, whose limits also cover the plugin's start-up code.
    exports: Option<wasmtime::component::Instance>,
    /// The export that was called last, since looking it up checks its type.
    last_called: Option<(&'static str, Box<dyn Any + Send>)>,
}

#[derive(Default)]
pub(crate) struct StoreData {
    call: Option<Call>,
    ran: Duration,
    memory_bytes: usize,
}

impl StoreData {
    pub(crate) fn call(&mut self) -> &mut Call {
        self.call.as_mut().expect("a plugin runs only during a call")
    }
}

/// Only observes. The pooling allocator enforces the limits.
impl ResourceLimiter for StoreData {
    fn memory_growing(&mut self, _: usize, desired: usize, _: Option<usize>) -> wasmtime::Result<bool> {
        self.memory_bytes = desired;
        Ok(true)
    }

    fn table_growing(&mut self, _: usize, _: usize, _: Option<usize>) -> wasmtime::Result<bool> {
        Ok(true)
    }
}

impl Instance {
    pub(crate) fn new(plugin: &InstancePre<StoreData>) -> Self {
        let mut store = Store::new(plugin.engine(), StoreData::default());
        store.limiter(|data| data);
        store.set_max_component_handles(MAX_HANDLES);
        store.epoch_deadline_callback(|mut store| {
            store.data_mut().ran += TICK;
            // Yield at each tick, so that a looping plugin does not block its worker thread.
            let resume = UpdateDeadline::YieldCustom(1, Box::pin(tokio::task::yield_now()));
            Ok(if store.data().ran < EXECUTION_LIMIT { resume } else { UpdateDeadline::Interrupt })
        });
        Self { cached_edits: None, store, created: Instant::now(), exports: None, last_called: None }
    }

    pub(crate) fn age(&self) -> Duration {
        self.created.elapsed()
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.store.data().memory_bytes
    }

    /// Returns the call's state even on failure, after which the instance must not be used again.
    pub(crate) async fn call<P, R>(
        &mut self,
        plugin: &InstancePre<StoreData>,
        export: &'static str,
        call: Call,
        parameters: P,
    ) -> (Call, Result<R, Error>)
    where
        P: ComponentNamedList + Lower + 'static,
        (Result<R, String>,): ComponentNamedList + Lift + 'static,
    {
        let data = self.store.data_mut();
        (data.call, data.ran) = (Some(call), Duration::ZERO);
        self.store.set_epoch_deadline(1);
        let run = async {
            let last = self.last_called.as_ref().filter(|(name, _)| *name == export);
            let function: TypedFunc<P, (Result<R, String>,)> =
                match last.and_then(|(_, last)| last.downcast_ref().copied()) {
                    Some(function) => function,
                    None => Box::pin(self.look_up(plugin, export)).await?,
                };
            function.call_async(&mut self.store, parameters).await.map_err(crashed)?.0.map_err(Error::Failed)
        };
        let outcome = tokio::time::timeout(CALL_TIMEOUT, run).await.unwrap_or(Err(Error::TooSlow));
        (self.store.data_mut().call.take().expect("it was set above"), outcome)
    }

    async fn look_up<P, R>(
        &mut self,
        plugin: &InstancePre<StoreData>,
        export: &'static str,
    ) -> Result<TypedFunc<P, R>, Error>
    where
        P: ComponentNamedList + Lower + 'static,
        R: ComponentNamedList + Lift + 'static,
    {
        let exports = match self.exports {
            Some(exports) => exports,
            None => *self.exports.insert(plugin.instantiate_async(&mut self.store).await.map_err(crashed)?),
        };
        let function = exports.get_typed_func(&mut self.store, export);
        let function = function.map_err(|error| Error::Invalid(format!("`{export}`: {error:#}")))?;
        self.last_called = Some((export, Box::new(function)));
        Ok(function)
    }
}

fn crashed(error: wasmtime::Error) -> Error {
    match error.downcast_ref() {
        Some(Trap::Interrupt) => Error::TooSlow,
        Some(Trap::UnreachableCodeReached) => Error::Crashed(format!(
            "it aborted: after a panic, whose message it has logged, or because it needed more than {} MiB of memory",
            MEMORY_LIMIT >> 20
        )),
        _ => Error::Crashed(error.root_cause().to_string()),
    }
}

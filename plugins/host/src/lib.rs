//! Runs plugins: wasm components of the world in `plugins/wit`. Each call has an instance of its own,
//! a deadline and a cap on memory, and reaches only what its injection grants.

mod imports;
mod ticker;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use porthole_config::policy::Injection;
use porthole_config::{Name, Secret};
use tokio::sync::{OnceCell, Semaphore};
use wasmtime::component::{Component, HasSelf, Linker, Resource};
use wasmtime::{Config, Engine, PoolingAllocationConfig, Store, UpdateDeadline};

use crate::imports::{Call, Plugin, PluginPre};
use crate::ticker::Ticker;

const TIME_LIMIT: Duration = Duration::from_secs(1);
const MEMORY_LIMIT: usize = 32 << 20;
const CONCURRENT_CALLS: u32 = 128;
/// A component is a few core modules: the plugin's own, and the glue around it.
const PARTS_PER_PLUGIN: u32 = 8;

const SHIPPED: [(&str, &[u8]); 1] = [("api-key", include_bytes!("../../dist/api-key.wasm"))];

/// Why a plugin did not do its job. No message holds a granted secret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("there is no such plugin (known: {0})")]
    Unknown(String),
    #[error("it is not a valid plugin: {0}")]
    Invalid(String),
    #[error("{0}")]
    Refused(String),
    #[error("it ran for longer than {TIME_LIMIT:?}")]
    TooSlow,
    #[error("it crashed: {0}")]
    Crashed(String),
}

/// What one call of a plugin is given.
pub struct Grant<'a> {
    pub injection: &'a Injection,
    /// By the plugin's names for them.
    pub secrets: HashMap<String, Secret>,
    pub placeholder: Option<&'a str>,
}

pub struct Plugins {
    linker: Linker<Call>,
    plugins: HashMap<&'static str, (&'static [u8], OnceCell<PluginPre<Call>>)>,
    /// Calls wait here, since the pool of instances refuses when it is empty.
    room: Semaphore,
    ticker: Ticker,
}

impl Plugins {
    /// The shipped plugins. Each is compiled when it is first needed.
    pub fn shipped() -> wasmtime::Result<Self> {
        Self::of(&SHIPPED)
    }

    fn of(plugins: &[(&'static str, &'static [u8])]) -> wasmtime::Result<Self> {
        let mut pool = PoolingAllocationConfig::new();
        pool.total_component_instances(CONCURRENT_CALLS).total_stacks(CONCURRENT_CALLS);
        pool.total_memories(CONCURRENT_CALLS).max_memories_per_component(1).max_memory_size(MEMORY_LIMIT);
        pool.total_core_instances(CONCURRENT_CALLS * PARTS_PER_PLUGIN)
            .max_core_instances_per_component(PARTS_PER_PLUGIN);
        pool.total_tables(CONCURRENT_CALLS * PARTS_PER_PLUGIN).max_tables_per_component(PARTS_PER_PLUGIN);
        let engine = Engine::new(Config::new().epoch_interruption(true).allocation_strategy(pool))?;

        let mut linker = Linker::new(&engine);
        Plugin::add_to_linker::<_, HasSelf<_>>(&mut linker, |call| call)?;
        Ok(Self {
            linker,
            plugins: plugins.iter().map(|(name, wasm)| (*name, (*wasm, OnceCell::new()))).collect(),
            room: Semaphore::new(CONCURRENT_CALLS as usize),
            ticker: Ticker::start(engine)?,
        })
    }

    /// Compiles a plugin now, so that no request has to wait for it.
    pub async fn prepare(&self, name: &Name) -> Result<(), Error> {
        self.compiled(name).await.map(drop)
    }

    /// Asks an injection's plugin whether it can work as configured.
    pub async fn check(&self, injection: &Injection) -> Result<(), Error> {
        let placeholder = injection.env.as_ref().map(|_| "placeholder");
        self.call(Grant { injection, secrets: HashMap::new(), placeholder }, None).await.map(drop)
    }

    /// Lets a plugin change a request's head. After a failure there is no head left to send.
    pub async fn on_request(
        &self,
        grant: Grant<'_>,
        head: http::request::Parts,
    ) -> Result<http::request::Parts, Error> {
        Ok(self.call(grant, Some(head)).await?.expect("a call gives back the head that it was given"))
    }

    async fn call(
        &self,
        grant: Grant<'_>,
        head: Option<http::request::Parts>,
    ) -> Result<Option<http::request::Parts>, Error> {
        let compiled = self.compiled(&grant.injection.plugin).await?;
        let _room = self.room.acquire().await;
        let _ticking = self.ticker.keep_ticking();

        let deadline = Instant::now() + TIME_LIMIT;
        let mut store = Store::new(self.linker.engine(), Call::new(grant, head));
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(move |_| {
            // Yielding at each tick keeps a plugin that loops from holding up its thread.
            let go_on = UpdateDeadline::YieldCustom(1, Box::pin(tokio::task::yield_now()));
            Ok(if Instant::now() < deadline { go_on } else { UpdateDeadline::Interrupt })
        });
        let outcome = async {
            let plugin = compiled.instantiate_async(&mut store).await?;
            match store.data().head {
                Some(_) => plugin.call_on_request(&mut store, Resource::new_own(0)).await,
                None => plugin.call_check(&mut store).await,
            }
        };
        let outcome = outcome.await;
        let call = store.into_data();
        match outcome {
            Ok(Ok(())) => Ok(call.head),
            Ok(Err(reason)) => Err(Error::Refused(call.fit_for_log(&reason))),
            Err(error) if error.downcast_ref() == Some(&wasmtime::Trap::Interrupt) => Err(Error::TooSlow),
            Err(error) => Err(Error::Crashed(call.fit_for_log(&error.root_cause().to_string()))),
        }
    }

    async fn compiled(&self, name: &Name) -> Result<&PluginPre<Call>, Error> {
        let known = || self.plugins.keys().copied().collect::<Vec<_>>().join(", ");
        let (wasm, compiled) = self.plugins.get(name.as_str()).ok_or_else(|| Error::Unknown(known()))?;
        let compile = async || {
            let (linker, wasm) = (self.linker.clone(), *wasm);
            let work =
                move || PluginPre::new(linker.instantiate_pre(&Component::new(linker.engine(), wasm)?)?);
            tokio::task::spawn_blocking(work).await?
        };
        compiled
            .get_or_try_init(compile)
            .await
            .map_err(|error: wasmtime::Error| Error::Invalid(format!("{error:#}")))
    }
}

#[cfg(test)]
mod tests;

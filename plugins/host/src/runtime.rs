//! Compiles plugins, and makes one call of one in a fresh instance.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use porthole_wire::plugins::Compiled;
use tokio::sync::Semaphore;
use wasmtime::component::{Component, ComponentNamedList, HasSelf, InstancePre, Lift, Linker, Lower};
use wasmtime::{Config, Enabled, Engine, PoolingAllocationConfig, Store, Trap, UpdateDeadline};

use crate::Error;
use crate::imports::{Call, FullPlugin};
use crate::ticker::{TICK, Ticker};

/// Of its own running, so that a busy machine does not fail a sound plugin.
const TIME_LIMIT: Duration = Duration::from_secs(1);
/// With all its waiting, for a lock or for a host.
const DEADLINE: Duration = Duration::from_secs(30);
const MEMORY_LIMIT: usize = 128 << 20;
const RESIDENT_BYTES: usize = 256 << 10;
const CONCURRENT_CALLS: u32 = 512;
/// A component is some core modules: in Python, the interpreter and each of its libraries.
const MODULES_PER_PLUGIN: u32 = 64;
const TABLES_PER_PLUGIN: u32 = 4;
const REQUIRED_EXPORTS: [&str; 2] = ["check", "on-request"];

pub struct Runtime {
    linker: Linker<Call>,
    /// Calls wait here, since the pool of instances refuses when it is empty.
    room: Semaphore,
    ticker: Ticker,
}

/// Ready to be called.
#[derive(Clone)]
pub struct Plugin {
    runtime: &'static Runtime,
    ready: Arc<InstancePre<Call>>,
}

impl Runtime {
    /// Opens the process's page map, which takes root once the user has changed. Returns whether calls can use it.
    pub fn prepare() -> bool {
        PoolingAllocationConfig::is_pagemap_scan_available()
    }

    /// The process's one runtime. It is made when it is first needed.
    pub fn get() -> Result<&'static Self, Error> {
        static RUNTIME: OnceLock<Result<Runtime, Error>> = OnceLock::new();
        let start = || {
            Self::start().map_err(|error| Error::Crashed(format!("cannot start the plugin host: {error:#}")))
        };
        RUNTIME.get_or_init(start).as_ref().map_err(Error::clone)
    }

    /// Blocks: for a moment with a plugin in Rust, and for many seconds with one that holds an interpreter.
    pub fn compile(&self, wasm: &[u8]) -> Result<Compiled, Error> {
        match wasm.get(..8) {
            Some(b"\0asm\x01\0\0\0") => {
                Err(Error::Invalid("it is a core module, and has to be wrapped as a component".into()))
            }
            Some([0, b'a', b's', b'm', ..]) => {
                self.engine().precompile_component(wasm).map(Compiled::trusting).map_err(invalid)
            }
            _ => Err(Error::Invalid("it is not WebAssembly".into())),
        }
    }

    /// Code that was compiled under another of these cannot be loaded.
    pub fn compatibility(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.engine().precompile_compatibility_hash().hash(&mut hasher);
        hasher.finish()
    }

    #[allow(unsafe_code)]
    pub fn load(&'static self, compiled: &Compiled) -> Result<Plugin, Error> {
        // SAFETY: a `Compiled` is what `compile` has made, in this process or in control's.
        let component =
            unsafe { Component::deserialize(self.engine(), compiled.as_bytes()) }.map_err(invalid)?;
        if let Some(missing) =
            REQUIRED_EXPORTS.into_iter().find(|name| component.get_export_index(None, *name).is_none())
        {
            return Err(Error::Invalid(format!("it does not export `{missing}`")));
        }
        Ok(Plugin {
            runtime: self,
            ready: Arc::new(self.linker.instantiate_pre(&component).map_err(invalid)?),
        })
    }

    fn start() -> wasmtime::Result<Self> {
        let mut pool = PoolingAllocationConfig::new();
        pool.total_component_instances(CONCURRENT_CALLS).total_stacks(CONCURRENT_CALLS);
        pool.total_memories(CONCURRENT_CALLS).max_memories_per_component(1).max_memory_size(MEMORY_LIMIT);
        pool.total_core_instances(CONCURRENT_CALLS * MODULES_PER_PLUGIN)
            .max_core_instances_per_component(MODULES_PER_PLUGIN);
        pool.total_tables(CONCURRENT_CALLS * TABLES_PER_PLUGIN).max_tables_per_component(TABLES_PER_PLUGIN);
        pool.max_component_instance_size(4 << 20);
        // The pages that a call has written are put back as they were, which is cheaper than mapping them anew.
        pool.table_keep_resident(RESIDENT_BYTES);
        if Self::prepare() {
            pool.pagemap_scan(Enabled::Yes).linear_memory_keep_resident(RESIDENT_BYTES);
        }
        let mut config = Config::new();
        // With a named target, the code uses no optional CPU feature, so that the other machines can load it too.
        if cfg!(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64"))) {
            config.target(&format!("{}-unknown-linux-gnu", std::env::consts::ARCH))?;
        }
        let engine = Engine::new(config.epoch_interruption(true).allocation_strategy(pool))?;

        let mut linker = Linker::new(&engine);
        FullPlugin::add_to_linker::<_, HasSelf<_>>(&mut linker, |call| call)?;
        Ok(Self { linker, room: Semaphore::new(CONCURRENT_CALLS as usize), ticker: Ticker::start(engine)? })
    }

    fn engine(&self) -> &Engine {
        self.linker.engine()
    }
}

impl Plugin {
    /// Gives the call's state back, whatever comes of it. The error may still hold secrets.
    pub(crate) async fn call<P, R>(&self, export: &str, call: Call, parameters: P) -> (Call, Result<R, Error>)
    where
        P: ComponentNamedList + Lower,
        (Result<R, String>,): ComponentNamedList + Lift + 'static,
    {
        let _room = self.runtime.room.acquire().await;
        let _ticking = self.runtime.ticker.keep_ticking();
        let (mut store, mut ran) = (Store::new(self.runtime.engine(), call), Duration::ZERO);
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(move |_| {
            ran += TICK;
            // Yielding at each tick keeps a plugin that loops from holding up its thread.
            let go_on = UpdateDeadline::YieldCustom(1, Box::pin(tokio::task::yield_now()));
            Ok(if ran < TIME_LIMIT { go_on } else { UpdateDeadline::Interrupt })
        });
        let run = async {
            let instance = self.ready.instantiate_async(&mut store).await.map_err(crashed)?;
            let function = instance.get_typed_func::<P, (Result<R, String>,)>(&mut store, export);
            let function = function.map_err(|error| Error::Invalid(format!("`{export}`: {error:#}")))?;
            function.call_async(&mut store, parameters).await.map_err(crashed)?.0.map_err(Error::Failed)
        };
        let outcome = tokio::time::timeout(DEADLINE, run).await.unwrap_or(Err(Error::TooSlow));
        (store.into_data(), outcome)
    }
}

fn invalid(error: wasmtime::Error) -> Error {
    Error::Invalid(format!("{error:#}"))
}

fn crashed(error: wasmtime::Error) -> Error {
    match error.downcast_ref() {
        Some(Trap::Interrupt) => Error::TooSlow,
        Some(Trap::UnreachableCodeReached) => Error::Crashed(format!(
            "it aborted: after a panic, whose words it has logged, or for want of more than {} MiB of memory",
            MEMORY_LIMIT >> 20
        )),
        _ => Error::Crashed(error.root_cause().to_string()),
    }
}

//! The wasmtime engine: compiles and loads plugins, and finds each call an instance.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use porthole_wire::plugins::Compiled;
use tokio::sync::Semaphore;
use wasmtime::component::{Component, ComponentNamedList, HasSelf, InstancePre, Lift, Linker, Lower};
use wasmtime::{Config, Enabled, Engine, PoolingAllocationConfig};

use crate::cached_edits::CachedEdits;
use crate::idle_instances::{IdleInstances, MAX_IDLE};
use crate::imports::{Call, ExportResult, FullPlugin};
use crate::instance::{Instance, MEMORY_LIMIT, StoreData};
use crate::ticker::Ticker;
use crate::{Error, Grant};

const RESIDENT_BYTES: usize = 256 << 10;
const CONCURRENT_CALLS: u32 = 512;
const INSTANCES: u32 = CONCURRENT_CALLS + MAX_IDLE;
/// A component consists of several core modules. A Python plugin has one for the interpreter and one for each native
/// library.
const MODULES_PER_PLUGIN: u32 = 64;
const TABLES_PER_PLUGIN: u32 = 4;
const REQUIRED_EXPORTS: [&str; 2] = ["check", "on-request"];

pub struct Runtime {
    linker: Linker<StoreData>,
    /// One permit for each running instance. Calls wait here, because wasmtime's pool fails instead of waiting when it is
    /// empty.
    instances: Semaphore,
    idle: IdleInstances,
    ticker: Ticker,
}

/// A loaded plugin, ready to instantiate.
#[derive(Clone)]
pub struct Plugin {
    runtime: &'static Runtime,
    instance_pre: Arc<InstancePre<StoreData>>,
}

impl Runtime {
    /// Makes wasmtime open `/proc/self/pagemap`, and returns whether it can be used to reset instances faster. Call
    /// this before dropping root, after which the file cannot be opened.
    pub fn prepare() -> bool {
        PoolingAllocationConfig::is_pagemap_scan_available()
    }

    /// The process's only runtime, created on first use.
    pub fn get() -> Result<&'static Self, Error> {
        static RUNTIME: OnceLock<Result<Runtime, Error>> = OnceLock::new();
        let start = || {
            Self::start().map_err(|error| Error::Crashed(format!("cannot start the plugin host: {error:#}")))
        };
        RUNTIME.get_or_init(start).as_ref().map_err(Error::clone)
    }

    /// Compiles a plugin to machine code. This blocks: briefly for a Rust plugin, and for many seconds for a plugin
    /// that embeds an interpreter.
    pub fn compile(&self, wasm: &[u8]) -> Result<Compiled, Error> {
        match wasm.get(..8) {
            Some(b"\0asm\x01\0\0\0") => {
                Err(Error::Invalid("it is a core module, and has to be wrapped as a component".into()))
            }
            Some([0, b'a', b's', b'm', ..]) => {
                self.engine().precompile_component(wasm).map(Compiled::from_trusted).map_err(invalid)
            }
            _ => Err(Error::Invalid("it is not WebAssembly".into())),
        }
    }

    /// A hash of the engine's version and settings. Code that was compiled under a different hash cannot be loaded.
    pub fn compatibility(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.engine().precompile_compatibility_hash().hash(&mut hasher);
        hasher.finish()
    }

    #[allow(unsafe_code)]
    pub fn load(&'static self, compiled: &Compiled) -> Result<Plugin, Error> {
        // SAFETY: a `Compiled` only ever holds the output of `compile`, from this process or from control.
        let component =
            unsafe { Component::deserialize(self.engine(), compiled.as_bytes()) }.map_err(invalid)?;
        let is_missing = |name: &&str| component.get_export_index(None, *name).is_none();
        if let Some(missing) = REQUIRED_EXPORTS.into_iter().find(is_missing) {
            return Err(Error::Invalid(format!("it does not export `{missing}`")));
        }
        let instance_pre = Arc::new(self.linker.instantiate_pre(&component).map_err(invalid)?);
        Ok(Plugin { runtime: self, instance_pre })
    }

    fn start() -> wasmtime::Result<Self> {
        let mut pool = PoolingAllocationConfig::new();
        pool.total_component_instances(INSTANCES).total_stacks(INSTANCES);
        pool.total_memories(INSTANCES).max_memories_per_component(1).max_memory_size(MEMORY_LIMIT);
        pool.total_core_instances(INSTANCES * MODULES_PER_PLUGIN)
            .max_core_instances_per_component(MODULES_PER_PLUGIN);
        pool.total_tables(INSTANCES * TABLES_PER_PLUGIN).max_tables_per_component(TABLES_PER_PLUGIN);
        pool.max_component_instance_size(4 << 20);
        // Reset the pages that a call has dirtied in place, which is cheaper than unmapping them and faulting them in
        // again.
        pool.table_keep_resident(RESIDENT_BYTES);
        if Self::prepare() {
            pool.pagemap_scan(Enabled::Yes).linear_memory_keep_resident(RESIDENT_BYTES);
        }
        let mut config = Config::new();
        // With an explicit target, the code uses no optional CPU features, so the cluster's other machines can load it
        // too.
        if cfg!(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64"))) {
            config.target(&format!("{}-unknown-linux-gnu", std::env::consts::ARCH))?;
        }
        let engine = Engine::new(config.epoch_interruption(true).allocation_strategy(pool))?;

        let mut linker = Linker::new(&engine);
        FullPlugin::add_to_linker::<_, HasSelf<Call>>(&mut linker, StoreData::call)?;
        let instances = Semaphore::new(CONCURRENT_CALLS as usize);
        Ok(Self { linker, instances, idle: IdleInstances::default(), ticker: Ticker::start(engine)? })
    }

    fn engine(&self) -> &Engine {
        self.linker.engine()
    }
}

impl Plugin {
    pub(crate) fn cached_edits(&self, grant: &Grant) -> Option<Arc<CachedEdits>> {
        self.runtime.idle.cached_edits(grant)
    }

    /// Calls `export`, and returns the call's state even on failure. The error may contain secrets,
    /// which the caller must mask.
    pub(crate) async fn call<P, R>(
        &self,
        export: &'static str,
        call: Call,
        parameters: P,
    ) -> (Call, Result<R, Error>)
    where
        P: ComponentNamedList + Lower + 'static,
        R: ExportResult,
        (Result<R, String>,): ComponentNamedList + Lift + 'static,
    {
        let _permit = self.runtime.instances.acquire().await;
        let _ticking = self.runtime.ticker.keep_ticking();
        let (idle, plugin) = (&self.runtime.idle, &self.instance_pre);
        let mut instance = idle.take(&call.state.grant).unwrap_or_else(|| Instance::new(plugin));
        let (mut call, outcome) = instance.call(plugin, export, call, parameters).await;
        if let (true, Ok(result)) = (call.may_keep_instance, &outcome) {
            if result.is_forward()
                && let Some(edits) = CachedEdits::of(&mut call)
            {
                instance.cached_edits = Some(Arc::new(edits));
            }
            idle.put(&call.state.grant, instance);
        }
        (call, outcome)
    }
}

fn invalid(error: wasmtime::Error) -> Error {
    Error::Invalid(format!("{error:#}"))
}

//! Loads plugins in control, so that a plugin can validate its settings before they are stored.

use std::borrow::Cow;
use std::sync::Arc;

use porthole_config::plugin::Setup;
use porthole_config::{Digest, Name};
use porthole_plugin_host::{Plugin, Runtime};
use tokio::task::spawn_blocking;

use crate::error::Result;
use crate::store::PluginCompiler;
use crate::write_queue::WriteQueue;

pub(crate) struct PluginLoader {
    pub(crate) queue: Arc<WriteQueue>,
    pub(crate) compiler: Arc<PluginCompiler>,
}

impl PluginLoader {
    /// Loads the version of a plugin that `setup` selects.
    pub(crate) async fn load_stored(&self, tenant: Name, setup: Setup) -> Result<Plugin> {
        let found = self.queue.read(move |tx| {
            tx.digest_for(&tenant, &setup).and_then(|digest| Ok((tx.wasm(&digest)?, digest)))
        });
        let (wasm, digest) = found.await?;
        self.load(digest, wasm).await
    }

    /// Compiles outside the write queue, because compiling can take seconds.
    pub(crate) async fn load(&self, digest: Digest, wasm: Cow<'static, [u8]>) -> Result<Plugin> {
        let compiler = Arc::clone(&self.compiler);
        let load = move || Ok(Runtime::get()?.load(&*compiler.code(&digest, || Ok(wasm))?)?);
        spawn_blocking(load).await.map_err(anyhow::Error::new)?
    }
}

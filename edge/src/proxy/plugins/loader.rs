//! Loads plugins from the native code that control has compiled. If the code does not load, as when control runs
//! another release, the loader asks for the WebAssembly and compiles it in the background, so that other changes are
//! not delayed.

use std::collections::HashSet;
use std::sync::Arc;

use foldhash::fast::RandomState;
use parking_lot::Mutex;
use porthole_cluster::watch_client::Outstanding;
use porthole_config::{Digest, ScopedName};
use porthole_plugin_host::{Plugin, Runtime, digest_of};
use porthole_runtime::channel::Sender;
use porthole_wire::Version;
use porthole_wire::plugins::Compiled;
use porthole_wire::watch::{OutstandingItem, Report};

/// A plugin's versions, the current version first. A version that is not loaded stays in the list, so that an older
/// version is not mistaken for the current one.
type Versions = Vec<(Digest, Option<Plugin>)>;

/// Requests look up plugins without taking a lock.
#[derive(Default)]
pub(super) struct Loader {
    plugins: papaya::HashMap<ScopedName, Versions, RandomState>,
    /// The digests that are being compiled. Every writer of `plugins` holds this lock.
    compiling: Mutex<HashSet<Digest>>,
    pub(super) outstanding: Outstanding,
}

impl Loader {
    /// The version with the digest `wanted`, or the current version if none is wanted.
    pub(super) fn get(&self, name: &ScopedName, wanted: Option<&Digest>) -> Option<(Digest, Plugin)> {
        let plugins = self.plugins.pin();
        let (digest, plugin) =
            plugins.get(name)?.iter().find(|(own, _)| wanted.is_none_or(|wanted| wanted == own))?;
        Some((digest.clone(), plugin.clone()?))
    }

    pub(super) fn load(
        &self,
        name: ScopedName,
        versions: Vec<(Digest, Arc<Compiled>)>,
        control: &Sender<Report>,
    ) {
        let compiling = self.compiling.lock();
        let load = |(digest, code): (Digest, Arc<Compiled>)| {
            let known = self.get(&name, Some(&digest)).map(|(_, plugin)| Ok(plugin));
            let loaded = known.unwrap_or_else(|| tokio::task::block_in_place(|| Runtime::get()?.load(&code)));
            if let Err(error) = &loaded {
                tracing::warn!(plugin = %name.name, %error, "cannot load the code that control has compiled");
                if control.version() >= Version::V2 && !compiling.contains(&digest) {
                    let (control, request) = (control.clone(), Report::WasmWanted(digest.clone()));
                    tokio::spawn(async move { control.send(request).await });
                }
            }
            (digest, loaded.ok())
        };
        self.put(&name, versions.into_iter().map(load).collect());
    }

    pub(super) fn compile(self: &Arc<Self>, wasm: Vec<u8>) {
        let digest = digest_of(&wasm);
        if self.awaiting(&digest).is_empty() || !self.compiling.lock().insert(digest.clone()) {
            return;
        }
        let loader = Arc::clone(self);
        tokio::task::spawn_blocking(move || {
            let compiled = Runtime::get().and_then(|runtime| runtime.load(&runtime.compile(&wasm)?));
            let mut compiling = loader.compiling.lock();
            compiling.remove(&digest);
            let plugin = match compiled {
                Ok(plugin) => plugin,
                Err(error) => {
                    return tracing::error!(%digest, %error, "cannot compile a plugin; its requests fail");
                }
            };
            for (name, mut versions) in loader.awaiting(&digest) {
                let awaited = versions.iter_mut().filter(|(own, _)| *own == digest);
                awaited.for_each(|(_, own)| *own = Some(plugin.clone()));
                loader.put(&name, versions);
            }
        });
    }

    pub(super) fn retain(&self, names: &HashSet<&ScopedName>) {
        let _compiling = self.compiling.lock();
        let plugins = self.plugins.pin();
        plugins.keys().filter(|name| !names.contains(name)).for_each(|name| self.put(name, Vec::new()));
    }

    /// The plugins that have an unloaded version with this digest.
    fn awaiting(&self, digest: &Digest) -> Vec<(ScopedName, Versions)> {
        let awaits_digest =
            |versions: &Versions| versions.iter().any(|(own, plugin)| own == digest && plugin.is_none());
        let plugins = self.plugins.pin();
        let found = plugins.iter().filter(|(_, versions)| awaits_digest(versions));
        found.map(|(name, versions)| (name.clone(), versions.clone())).collect()
    }

    fn put(&self, name: &ScopedName, versions: Versions) {
        let is_incomplete = versions.iter().any(|(_, plugin)| plugin.is_none());
        match versions.is_empty() {
            true => _ = self.plugins.pin().remove(name),
            false => _ = self.plugins.pin().insert(name.clone(), versions),
        }
        self.outstanding.set(OutstandingItem::Plugin(name.clone()), is_incomplete);
    }
}

//! The plugins and secrets that a role has been given, and what its plugins remember.

use std::collections::HashSet;
use std::sync::Arc;

use porthole_config::ScopedName;
use porthole_config::plugin::{Digest, Setup};
use porthole_plugin_host::{Memory, Plugin, Runtime};
use porthole_wire::kit::{Compiled, KitChange, StoredSecret};
use quick_cache::sync::Cache;

const MEMORIES_KEPT: usize = 16_384;

/// Read without locks.
pub(crate) struct Kit {
    /// The current version comes first.
    plugins: papaya::HashMap<ScopedName, Vec<(Digest, Plugin)>>,
    secrets: papaya::HashMap<ScopedName, Arc<StoredSecret>>,
    memories: Cache<MemoryKey, Arc<Memory>>,
}

/// When any part of it changes, the old memory is never found again.
#[derive(Clone, PartialEq, Eq, Hash)]
struct MemoryKey {
    owner: String,
    plugin: Digest,
    secrets: Vec<(ScopedName, i64)>,
}

/// What a setup needs in order to run.
pub(crate) struct Parts {
    pub(crate) plugin: Plugin,
    pub(crate) memory: Arc<Memory>,
    /// By the plugin's names for them.
    pub(crate) secrets: Vec<(String, Arc<StoredSecret>)>,
}

impl Default for Kit {
    fn default() -> Self {
        Self { plugins: Default::default(), secrets: Default::default(), memories: Cache::new(MEMORIES_KEPT) }
    }
}

impl Kit {
    /// `owner` tells this use of the plugin from every other in its tenant, and `bind` gives the stored
    /// secret that stands for one that the setup names. The error says what is missing.
    pub(crate) fn gather(
        &self,
        sandbox: &ScopedName,
        owner: &str,
        setup: &Setup,
        bind: impl Fn(&porthole_config::Name) -> ScopedName,
    ) -> Result<Parts, String> {
        let (name, plugins) = (&setup.plugin, self.plugins.pin());
        let mut versions = plugins.get(&sandbox.sibling(name)).into_iter().flatten();
        let (digest, plugin) = versions
            .find(|(digest, _)| setup.digest.as_ref().is_none_or(|wanted| wanted == digest))
            .ok_or_else(|| format!("the plugin `{name}` could not be loaded"))?;
        let secret = |(alias, named): (&String, _)| {
            let stored = bind(named);
            let unset =
                || format!("the plugin `{name}` needs the secret `{}`, which is not set", stored.name);
            Ok((alias.clone(), self.secret(&stored).ok_or_else(unset)?))
        };
        let secrets: Vec<_> = setup.secrets.iter().map(secret).collect::<Result<_, String>>()?;
        let key = MemoryKey {
            owner: format!("{} {owner}", sandbox.tenant),
            plugin: digest.clone(),
            secrets: secrets.iter().map(|(_, secret)| (secret.name.clone(), secret.generation)).collect(),
        };
        let memory = self.memories.get_or_insert_with(&key, || Ok::<_, String>(Arc::default()))?;
        Ok(Parts { plugin: plugin.clone(), memory, secrets })
    }

    pub(crate) fn secret(&self, name: &ScopedName) -> Option<Arc<StoredSecret>> {
        self.secrets.pin().get(name).cloned()
    }

    pub(crate) fn apply(&self, change: KitChange) {
        match change {
            KitChange::Plugin { name, versions } if versions.is_empty() => {
                _ = self.plugins.pin().remove(&name);
            }
            KitChange::Plugin { name, versions } => {
                // With one missing, an older version would pass for the current one.
                let loaded = versions
                    .into_iter()
                    .map(|(digest, code)| Some((digest.clone(), self.load(&name, &digest, &code)?)));
                self.plugins.pin().insert(name.clone(), loaded.collect::<Option<_>>().unwrap_or_default());
            }
            KitChange::Secret(secret) => {
                _ = self.secrets.pin().insert(secret.name.clone(), Arc::new(secret));
            }
            KitChange::SecretDeleted(name) => _ = self.secrets.pin().remove(&name),
        }
    }

    /// Drops what a snapshot leaves out.
    pub(crate) fn keep_only<'a>(&self, snapshot: impl Iterator<Item = &'a KitChange>) {
        let (mut plugins, mut secrets) = (HashSet::new(), HashSet::new());
        for change in snapshot {
            match change {
                KitChange::Plugin { name, .. } => _ = plugins.insert(name),
                KitChange::Secret(secret) => _ = secrets.insert(&secret.name),
                KitChange::SecretDeleted(_) => {}
            }
        }
        self.plugins.pin().retain(|name, _| plugins.contains(name));
        self.secrets.pin().retain(|name, _| secrets.contains(name));
    }

    fn load(&self, name: &ScopedName, digest: &Digest, code: &Compiled) -> Option<Plugin> {
        let known = self
            .plugins
            .pin()
            .get(name)
            .and_then(|versions| versions.iter().find(|(own, _)| own == digest).cloned());
        let loaded = known.map_or_else(
            || tokio::task::block_in_place(|| Runtime::get()?.load(code)),
            |(_, plugin)| Ok(plugin),
        );
        loaded.inspect_err(|error| tracing::error!(plugin = %name.name, %error, "cannot load a plugin")).ok()
    }
}

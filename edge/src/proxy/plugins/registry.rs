//! The plugins and secrets that control has granted to this role, and the state that plugins keep between requests.

use std::collections::HashSet;
use std::sync::Arc;

use foldhash::fast::RandomState;
use porthole_cluster::watch_client::Outstanding;
use porthole_config::plugin::Setup;
use porthole_config::{Digest, Name, ScopedName};
use porthole_plugin_host::{InjectionState, Plugin};
use porthole_runtime::channel::Sender;
use porthole_wire::plugins::{Blob, PluginChange, StoredSecret};
use porthole_wire::watch::Report;
use quick_cache::sync::Cache;
use smart_default::SmartDefault;

use super::loader::Loader;

const STATE_CACHE_CAPACITY: usize = 16_384;

/// Requests look up plugins and secrets without taking a lock.
#[derive(SmartDefault)]
pub(crate) struct PluginRegistry {
    plugins: Arc<Loader>,
    secrets: papaya::HashMap<ScopedName, Arc<StoredSecret>, RandomState>,
    #[default(Cache::new(STATE_CACHE_CAPACITY))]
    injection_states: Cache<StateKey, Arc<InjectionState>>,
}

/// Identifies a plugin's state. A new plugin version or secret value changes the key, so the plugin starts with an
/// empty state.
#[derive(Clone, PartialEq, Eq, Hash)]
struct StateKey {
    tenant: Name,
    owner: Arc<str>,
    plugin: Digest,
    secrets: Vec<(Name, i64)>,
}

/// Everything that one configured use of a plugin needs in order to run.
pub(crate) struct ResolvedPlugin {
    pub(crate) plugin: Plugin,
    pub(crate) memory: Arc<InjectionState>,
    /// Each secret with the alias under which the plugin knows it.
    pub(crate) secrets: Vec<(String, Arc<StoredSecret>)>,
}

impl PluginRegistry {
    /// The changes that this role has received but not yet put into effect, such as a plugin that is still compiling.
    /// The gateway lists its policies here too.
    pub(crate) fn outstanding(&self) -> &Outstanding {
        &self.plugins.outstanding
    }

    /// Looks up the plugin, secrets and state for `setup`. `owner` identifies this use of the plugin within its
    /// tenant, and `bind` maps a secret's name in the setup to a stored secret's name. The error says what is
    /// missing.
    pub(crate) fn resolve(
        &self,
        sandbox: &ScopedName,
        owner: &Arc<str>,
        setup: &Setup,
        bind: impl Fn(&Name) -> ScopedName,
    ) -> Result<ResolvedPlugin, String> {
        let name = &setup.plugin;
        let (digest, plugin) = self
            .plugins
            .get(&sandbox.sibling(name), setup.digest.as_ref())
            .ok_or_else(|| format!("the plugin `{name}` could not be loaded"))?;
        let secret = |(alias, named): (&String, _)| {
            let stored = bind(named);
            let unset =
                || format!("the plugin `{name}` needs the secret `{}`, which is not set", stored.name);
            Ok((alias.clone(), self.secret(&stored).ok_or_else(unset)?))
        };
        let secrets: Vec<_> = setup.secrets.iter().map(secret).collect::<Result<_, String>>()?;
        let key = StateKey {
            tenant: sandbox.tenant.clone(),
            owner: Arc::clone(owner),
            plugin: digest,
            secrets: secrets
                .iter()
                .map(|(_, secret)| (secret.name.name.clone(), secret.generation))
                .collect(),
        };
        let memory = self.injection_states.get_or_insert_with(&key, || Ok::<_, String>(Arc::default()))?;
        Ok(ResolvedPlugin { plugin, memory, secrets })
    }

    pub(crate) fn secret(&self, name: &ScopedName) -> Option<Arc<StoredSecret>> {
        self.secrets.pin().get(name).cloned()
    }

    pub(crate) fn put_secret(&self, secret: StoredSecret) {
        self.secrets.pin().insert(secret.name.clone(), Arc::new(secret));
    }

    pub(crate) fn apply(&self, change: PluginChange, control: &Sender<Report>) {
        match change {
            PluginChange::Plugin { name, versions } => self.plugins.load(name, versions, control),
            PluginChange::Wasm(Blob(wasm)) => self.plugins.compile(wasm),
            PluginChange::Secret(secret) => self.put_secret(secret),
            PluginChange::SecretDeleted(name) => _ = self.secrets.pin().remove(&name),
        }
    }

    /// Drops the plugins and secrets that are absent from a snapshot.
    pub(crate) fn retain_snapshot<'a>(&self, snapshot: impl Iterator<Item = &'a PluginChange>) {
        let (mut plugins, mut secrets) = (HashSet::new(), HashSet::new());
        for change in snapshot {
            match change {
                PluginChange::Plugin { name, .. } => _ = plugins.insert(name),
                PluginChange::Secret(secret) => _ = secrets.insert(&secret.name),
                PluginChange::Wasm(_) | PluginChange::SecretDeleted(_) => {}
            }
        }
        self.plugins.retain(&plugins);
        self.secrets.pin().retain(|name, _| secrets.contains(name));
    }
}

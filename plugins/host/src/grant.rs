//! What a plugin may see and do for one request, and the resource limits that it runs under.

use std::collections::HashMap;
use std::future::ready;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{Request, Response, Uri};
use parking_lot::Mutex;
use porthole_config::plugin::Setup;
use porthole_config::policy::{GuestCredentials, Injection};
use porthole_config::{HostPattern, Name, Secret};
use smart_default::SmartDefault;
use tokio::sync::Semaphore;

use crate::InjectionState;

pub const SEALED_PREFIX: &str = "porthole-sealed-";

const CALLS_PER_PLUGIN: usize = 8;
const BUFFERED_BYTES: usize = 64 << 20;

/// A plugin's settings and permissions for one request.
pub struct Grant {
    pub plugin: Name,
    /// The injection's `config` table, as JSON.
    pub config: Arc<str>,
    pub secret_names: Arc<[String]>,
    /// The secrets that the plugin may replace.
    pub writable: Vec<String>,
    /// The hosts that the plugin may send its own requests to.
    pub fetch: Vec<HostPattern>,
    /// Whether the plugin may also fetch over plain HTTP.
    pub plaintext: bool,
    /// The placeholder that the request holds, or else the first.
    pub placeholder: Option<String>,
    /// The injection's other placeholders.
    pub other_placeholders: Vec<String>,
    pub guest_credentials: GuestCredentials,
    pub sandbox: String,
    pub visitor: Option<String>,
    pub memory: Arc<InjectionState>,
    pub share: Arc<SandboxLimits>,
    pub services: Arc<dyn HostServices>,
}

/// The secret store, HTTP client and clock that the embedding role provides to a plugin. The plugin host checks the
/// [`Grant`] before each call, and names secrets as the plugin does.
pub trait HostServices: Send + Sync {
    fn secret(&self, name: &str) -> Option<Secret>;

    fn can_store(&self, _name: &str) -> bool {
        true
    }

    fn store(&self, _name: &str, _value: Secret) -> BoxFuture<'_, Result<(), String>> {
        ready(Err("no secret can be stored from here".into())).boxed()
    }

    /// Locks the writable secrets against all other injections, on any host, until the returned guards are dropped.
    fn lock_secrets(&self) -> BoxFuture<'_, Vec<Box<dyn Send + Sync>>> {
        ready(Vec::new()).boxed()
    }

    fn fetch(&self, _request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Bytes>, String>> {
        ready(Err("no host can be called from here".into())).boxed()
    }

    /// Encrypts a credential into a placeholder that starts with [`SEALED_PREFIX`].
    fn seal(&self, _value: &Secret) -> Option<String> {
        None
    }

    fn unseal(&self, _placeholder: &str) -> Option<Secret> {
        None
    }

    fn now(&self) -> SystemTime {
        SystemTime::now()
    }
}

impl HostServices for HashMap<String, Secret> {
    fn secret(&self, name: &str) -> Option<Secret> {
        self.get(name).cloned()
    }
}

impl Grant {
    /// A grant with a new cache and new limits, and with no values for its secrets.
    pub fn new(setup: &Setup) -> Self {
        Self::with_state(setup, Arc::default(), Arc::default(), Arc::new(HashMap::new()))
    }

    /// A grant with no permissions. `memory` must never be used with another setup or plugin.
    pub fn with_state(
        setup: &Setup,
        memory: Arc<InjectionState>,
        share: Arc<SandboxLimits>,
        services: Arc<dyn HostServices>,
    ) -> Self {
        let as_json = || serde_json::to_string(&setup.config).expect("JSON can be written as JSON").into();
        Self {
            plugin: setup.plugin.clone(),
            config: Arc::clone(memory.config.get_or_init(as_json)),
            secret_names: Arc::clone(
                memory.secret_names.get_or_init(|| setup.secrets.keys().cloned().collect()),
            ),
            writable: Vec::new(),
            fetch: Vec::new(),
            plaintext: false,
            placeholder: None,
            other_placeholders: Vec::new(),
            guest_credentials: GuestCredentials::default(),
            sandbox: String::new(),
            visitor: None,
            memory,
            share,
            services,
        }
    }

    /// Like [`Grant::new`], with the injection's permissions and a dummy placeholder.
    pub fn of(injection: &Injection, setup: &Setup) -> Self {
        let placeholder = injection.env.first().map(|_| "placeholder".into());
        Self { placeholder, ..Self::new(setup).with_permissions(injection) }
    }

    pub fn with_permissions(self, injection: &Injection) -> Self {
        Self {
            writable: injection.writable.clone(),
            fetch: injection.fetch.clone(),
            plaintext: injection.plaintext,
            guest_credentials: injection.guest_credentials.clone(),
            ..self
        }
    }

    pub(crate) fn secret(&self, name: &str) -> Option<Secret> {
        self.secret_names.iter().find(|granted| *granted == name).and_then(|name| self.services.secret(name))
    }

    pub(crate) fn is_writable(&self, name: &str) -> bool {
        self.writable.iter().any(|granted| granted == name) && self.services.can_store(name)
    }

    pub(crate) fn may_fetch(&self, url: &Uri) -> bool {
        let host = url.host().and_then(|host| host.parse().ok()).map(HostPattern::Exactly);
        let is_secure =
            url.scheme_str() == Some("https") || (self.plaintext && url.scheme_str() == Some("http"));
        is_secure && host.is_some_and(|host| self.fetch.iter().any(|granted| granted.covers(&host)))
    }
}

/// One sandbox's limits on concurrent plugin calls and buffered bytes, so that neither a busy guest nor a slow plugin
/// can starve other sandboxes.
#[derive(SmartDefault)]
pub struct SandboxLimits {
    calls: Mutex<HashMap<Name, Arc<Semaphore>>>,
    #[default(Arc::new(Semaphore::new(BUFFERED_BYTES)))]
    pub(crate) buffered_bytes: Arc<Semaphore>,
}

impl SandboxLimits {
    pub(crate) fn call_permits(&self, plugin: &Name) -> Arc<Semaphore> {
        let new = || Arc::new(Semaphore::new(CALLS_PER_PLUGIN));
        Arc::clone(self.calls.lock().entry(plugin.clone()).or_insert_with(new))
    }
}

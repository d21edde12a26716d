//! All that a plugin is given for one request.

use std::collections::HashMap;
use std::future::ready;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{Request, Response, Uri};
use porthole_config::plugin::Setup;
use porthole_config::policy::Injection;
use porthole_config::{HostPattern, Name, Secret};
use tokio::sync::Semaphore;

use crate::{Exchange, Memory, lock};

const CALLS_PER_PLUGIN: usize = 8;
const BUFFERED_BYTES: usize = 64 << 20;

pub struct Grant {
    pub plugin: Name,
    pub config: String,
    pub secret_names: Vec<String>,
    pub writable: Vec<String>,
    pub fetch: Vec<HostPattern>,
    /// Whether it may also fetch without TLS.
    pub plaintext: bool,
    pub placeholder: Option<String>,
    pub sandbox: String,
    pub visitor: Option<String>,
    /// The plugins that run before it, whose keys it may see in the request.
    pub earlier: Vec<Arc<Exchange>>,
    pub memory: Arc<Memory>,
    pub share: Arc<Share>,
    pub services: Arc<dyn HostServices>,
}

/// What lies outside the plugin host. It is asked only for what the grant lists, by the plugin's names.
pub trait HostServices: Send + Sync {
    fn secret(&self, name: &str) -> Option<Secret>;

    fn can_store(&self, _name: &str) -> bool {
        true
    }

    fn store(&self, _name: &str, _value: Secret) -> BoxFuture<'_, Result<(), String>> {
        ready(Err("no secret can be stored from here".into())).boxed()
    }

    /// Keeps other injections, on any host, from using the writable secrets until the result is dropped.
    fn lock_secrets(&self) -> BoxFuture<'_, Vec<Box<dyn Send + Sync>>> {
        ready(Vec::new()).boxed()
    }

    fn fetch(&self, _request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Bytes>, String>> {
        ready(Err("no host can be called from here".into())).boxed()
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
    /// With a memory and a share of its own, and no values for its secrets.
    pub fn new(setup: &Setup) -> Self {
        Self {
            plugin: setup.plugin.clone(),
            config: serde_json::to_string(&setup.config).expect("JSON can be written as JSON"),
            secret_names: setup.secrets.keys().cloned().collect(),
            writable: Vec::new(),
            fetch: Vec::new(),
            plaintext: false,
            placeholder: None,
            sandbox: String::new(),
            visitor: None,
            earlier: Vec::new(),
            memory: Arc::default(),
            share: Arc::default(),
            services: Arc::new(HashMap::new()),
        }
    }

    pub fn of(injection: &Injection) -> Self {
        Self {
            writable: injection.writable.clone(),
            fetch: injection.fetch.clone(),
            plaintext: injection.plaintext,
            placeholder: injection.env.first().map(|_| "placeholder".into()),
            ..Self::new(&injection.setup)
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

/// One sandbox's share of the plugin host, so that neither a guest nor a slow plugin holds up others.
pub struct Share {
    turns: Mutex<HashMap<Name, Arc<Semaphore>>>,
    pub(crate) buffered_bytes: Arc<Semaphore>,
}

impl Default for Share {
    fn default() -> Self {
        Self { turns: Mutex::default(), buffered_bytes: Arc::new(Semaphore::new(BUFFERED_BYTES)) }
    }
}

impl Share {
    pub(crate) fn turns_of(&self, plugin: &Name) -> Arc<Semaphore> {
        Arc::clone(
            lock(&self.turns)
                .entry(plugin.clone())
                .or_insert_with(|| Arc::new(Semaphore::new(CALLS_PER_PLUGIN))),
        )
    }
}

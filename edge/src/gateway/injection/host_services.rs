//! The host services that the gateway gives a plugin: reading and storing secrets, and calls to other hosts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::{HOST, HeaderValue, USER_AGENT};
use http::uri::Scheme;
use http::{Request, Response};
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use porthole_config::log::Protocol;
use porthole_config::plugin::Setup;
use porthole_config::policy::{Attempt, Injection, Policy, RequestLine, Transport};
use porthole_config::request::{Details, Head};
use porthole_config::{Host, HostName, Name, Port, ScopedName, Secret};
use porthole_plugin_host::{HostServices, SEALED_PREFIX};
use porthole_wire::plugins::StoredSecret;
use tokio::time::timeout;

use super::sealing::Sealer;
use crate::gateway::egress_attempt::EgressAttempt;
use crate::gateway::sandbox::Sandbox;
use crate::gateway::shared::SharedState;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::{self, Pool, SendError};

const FETCH_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_FETCHED_BYTES: usize = 1 << 20;

pub(super) struct PluginServices {
    shared: Arc<SharedState>,
    sandbox: Arc<Sandbox>,
    plugin: Name,
    /// The granted secrets by the plugin's names for them, as they were when their pins were checked.
    secrets: Vec<(String, Arc<StoredSecret>)>,
    writable: Vec<String>,
    /// The value of each writable secret at the time it was locked. `None` if the lock was refused.
    locked: Mutex<HashMap<ScopedName, Option<Arc<StoredSecret>>>>,
    fetch_policy: Option<Arc<Policy>>,
    is_service: bool,
    fingerprint: Arc<str>,
}

impl PluginServices {
    pub(super) fn new(
        shared: &Arc<SharedState>,
        sandbox: &Arc<Sandbox>,
        injection: &Injection,
        setup: &Setup,
        secrets: Vec<(String, Arc<StoredSecret>)>,
    ) -> Self {
        Self {
            shared: Arc::clone(shared),
            sandbox: Arc::clone(sandbox),
            plugin: setup.plugin.clone(),
            secrets,
            writable: injection.writable.clone(),
            locked: Mutex::default(),
            fetch_policy: injection.fetch_policy.clone(),
            is_service: injection.service.is_some(),
            fingerprint: injection.fingerprint.clone(),
        }
    }

    /// Made on demand, since most requests seal nothing. `None` if the injection has changed.
    fn sealer(&self) -> Option<Sealer> {
        let rules = self.sandbox.rules();
        let injection = rules
            .evaluator
            .policy
            .as_ref()?
            .injections()
            .find(|injection| injection.fingerprint == self.fingerprint)?;
        Sealer::new(&self.shared, &rules.config, injection)
    }

    fn granted(&self, name: &str) -> Option<&Arc<StoredSecret>> {
        self.secrets.iter().find(|(own, _)| own == name).map(|(_, secret)| secret)
    }

    async fn send(
        &self,
        egress: &mut EgressAttempt,
        name: Option<&HostName>,
        mut request: Request<proxy::Body>,
    ) -> Result<Response<Bytes>, Failure> {
        let stream = self.shared.dialer.connect(egress, false).await?;
        let upstream =
            self.shared.dialer.handshake(egress, stream, name, proxy::Protocol::Http1, None).await?;
        proxy::Protocol::Http1.adapt_request(&mut request, Scheme::HTTPS)?;
        let sent =
            Pool::default().send((), upstream, request, &Arc::new(())).await.map_err(|error| match error {
                SendError::Failed(error) => error.to_string(),
                SendError::Retry(_) | SendError::BadBody => "the connection closed".into(),
            });
        let (head, body) = sent.map_err(|reason| egress.fail(Code::UpstreamFailed, reason))?.into_parts();
        egress.event.status = Some(head.status.as_u16());
        let body = Limited::new(body, MAX_FETCHED_BYTES).collect().await;
        let body = body.map_err(|error| egress.fail(Code::UpstreamFailed, error.to_string()))?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}

impl HostServices for PluginServices {
    /// The secret's current value, which may have changed while the plugin waited for a body or a lock.
    /// `None` if the secret's pins have changed since they were checked.
    fn secret(&self, name: &str) -> Option<Secret> {
        let granted = self.granted(name)?;
        let locked = self.locked.lock();
        let current = match (locked.get(&granted.name), self.shared.plugins.secret(&granted.name)) {
            // The lock was refused, so another gateway may be using up this single-use value.
            (Some(None), _) => None,
            // A token refresh must be able to finish even if the sandbox has migrated and the gateway has
            // lost the secret.
            (Some(locked), None) => locked.clone(),
            (_, current) => current,
        };
        current.filter(|current| current.pins == granted.pins).map(|current| current.value.clone())
    }

    /// If the credential cannot be sealed, the guest still must not get it.
    fn seal(&self, value: &Secret) -> Option<String> {
        Some(self.sealer().and_then(|sealer| sealer.seal(value)).unwrap_or(SEALED_PREFIX.into()))
    }

    fn unseal(&self, placeholder: &str) -> Option<Secret> {
        self.sealer()?.unseal(placeholder)
    }

    fn can_store(&self, name: &str) -> bool {
        self.granted(name).is_some_and(|secret| !secret.has_source)
    }

    fn store(&self, name: &str, value: Secret) -> BoxFuture<'_, Result<(), String>> {
        let granted = self.granted(name);
        Box::pin(async move {
            let granted = granted.ok_or("there is no such secret")?;
            self.shared.rotations.rotate(&self.shared.plugins, granted, value).await;
            Ok(())
        })
    }

    fn lock_secrets(&self) -> BoxFuture<'_, Vec<Box<dyn Send + Sync>>> {
        let mut names: Vec<_> =
            self.writable.iter().filter_map(|name| Some(&self.granted(name)?.name)).collect();
        // Lock in a fixed order, to prevent deadlock.
        names.sort_by_key(|name| &name.name);
        names.dedup();
        Box::pin(async move {
            let mut locks = Vec::<Box<dyn Send + Sync>>::new();
            for name in names {
                let lock = self.shared.rotations.lock(name).await.inspect_err(|reason| {
                    tracing::warn!(secret = %name.name, reason, "a plugin is not given a secret that cannot be locked")
                });
                let value = self.shared.plugins.secret(name).filter(|_| lock.is_ok());
                self.locked.lock().insert(name.clone(), value);
                locks.push(Box::new(lock));
            }
            locks
        })
    }

    fn fetch(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Bytes>, String>> {
        Box::pin(async move {
            let (body, malformed) = (request.body().clone(), "the URL is malformed");
            let mut request = request.map(proxy::full);
            let url = request.uri().clone();
            let name: HostName = url.host().and_then(|host| host.parse().ok()).ok_or(malformed)?;
            let is_http = url.scheme() == Some(&Scheme::HTTP);
            let (protocol, default) =
                if is_http { (Protocol::Http, Port::HTTP) } else { (Protocol::Https, Port::HTTPS) };
            let port = url.port_u16().map_or(Some(default), Port::new).ok_or(malformed)?;
            let host = if port == default { name.to_string() } else { format!("{name}:{port}") };
            request.headers_mut().insert(HOST, host.try_into().map_err(|_| malformed)?);
            request.headers_mut().entry(USER_AGENT).or_insert(HeaderValue::from_static("porthole"));

            let content = RequestLine::of(request.method().as_str(), &url, request.headers()).into();
            let attempt = Attempt { content, ..Attempt::new(Host::Name(name.clone()), Transport::Tcp, port) };
            let (plugin, policy) = (self.plugin.clone(), self.fetch_policy.clone());
            let mut egress = EgressAttempt::for_plugin(&self.sandbox, protocol, attempt, plugin, policy);
            egress.attempt.details = egress.rules.evaluator.reads(&egress.attempt).map(|reads| {
                let mut details =
                    Details::read(&reads, Head { uri: &url, headers: request.headers() }, Ok(&body));
                // Only the owners of GitHub's ids are not read, and this may be the call that asks for them.
                details.is_hypothetical = self.is_service;
                Arc::new(details)
            });
            let sent = timeout(FETCH_TIMEOUT, self.send(&mut egress, (!is_http).then_some(&name), request));
            let response = sent.await.map_err(|_| format!("{name} did not respond in time"))?;
            response.map_err(|failure| failure.detail.into_owned())
        })
    }
}

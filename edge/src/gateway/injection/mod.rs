//! Builds the plugin chain for a request from the policy's injections, and enforces their pins and budgets.

pub(super) mod credential_fields;
pub(super) mod github_lookup;

mod foreign_credentials;
mod host_services;
mod message_editor;
mod sealing;

use std::sync::Arc;

use http::header::CONTENT_ENCODING;
use http::{HeaderMap, Method, Request, Response};
use http_body_util::BodyExt;
use porthole_config::log::{Event, Protocol};
use porthole_config::plugin::Setup;
use porthole_config::policy::{Attempt, Cause, Content, Injection, Outcome, RequestLine};
use porthole_config::{HostPattern, Name};
use porthole_plugin_host::{Grant, Invocation};
use porthole_wire::plugins::StoredSecret;

use self::foreign_credentials::{ForeignCredentials, has_placeholder, remove_placeholders};
use self::host_services::PluginServices;
use self::message_editor::MessageEditor;
use self::sealing::SealedPlaceholders;
use super::egress_attempt::EgressAttempt;
use super::shared::SharedState;
use crate::proxy::Body;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::plugins::{Chain, ResolvedPlugin, Stop};
use crate::proxy::scrub::{self, SecretFinder, SecretFinderCache};

/// The injections of one request.
#[derive(Default)]
pub(crate) struct Injections {
    pub(crate) chain: Chain,
    /// The plugins whose secrets are scrubbed from the response. Includes the host's injections that do not
    /// run on this request, since the response could still contain their keys.
    scrubbed: Vec<Arc<Invocation>>,
    /// The fingerprints of the injections that run.
    fingerprints: Vec<Arc<str>>,
    /// For each plugin in the chain, the stored secrets that it is given.
    secrets: Vec<Vec<Name>>,
    foreign_credentials: ForeignCredentials,
    has_dropped_token: bool,
    needs_certificate: bool,
}

impl Injections {
    pub(crate) fn prepare(
        shared: &Arc<SharedState>,
        egress: &mut EgressAttempt,
        request: &mut Request<Body>,
    ) -> Result<Self, Failure> {
        let (rules, mut injections) = (Arc::clone(&egress.rules), Self::default());
        let (mut budgeted, mut used) = (Vec::new(), Vec::<Arc<StoredSecret>>::new());
        let (Content::Request(line), Some(host)) =
            (egress.attempt.content.clone(), egress.attempt.host.name().cloned())
        else {
            return Ok(injections);
        };
        let placeholders = rules.config.placeholders.values().map(String::as_str);
        let with_credentials = rules.evaluator.credential_injections(&host);
        let sealed = SealedPlaceholders::find(request, shared, &rules.config, &with_credentials)
            .map_err(|reason| egress.refuse(Cause::Unsupported, reason))?;
        injections.has_dropped_token = sealed.has_dropped_header;
        injections.foreign_credentials = ForeignCredentials::find(
            request,
            &with_credentials,
            placeholders.clone().chain(sealed.genuine.iter().map(String::as_str)),
        )
        .map_err(|reason| egress.refuse(Cause::Unsupported, reason))?;
        if !with_credentials.is_empty()
            && with_credentials.iter().all(|injection| injection.service.is_some())
        {
            remove_placeholders(request, &Vec::from_iter(placeholders));
        }
        let (config, host) = (&rules.config, HostPattern::Exactly(host));
        for injection in rules.evaluator.injections(&egress.attempt) {
            let bind = |name: &Name| config.name.sibling(config.bound_secret(name));
            let Some(runs) = injection.applies(
                &line,
                egress.attempt.details.as_deref(),
                egress.event.protocol == Protocol::Https,
            ) else {
                let reason =
                    "whether an injection applies depends on how the server interprets the method or path";
                return Err(egress.refuse(Cause::AmbiguousRequest, reason));
            };
            if runs {
                budgeted.extend(injection.budget.map(|_| injection));
                injections.needs_certificate |= injection.client_certificate.is_some();
                injections.fingerprints.push(injection.fingerprint.clone());
            }
            let Some(setup) = &injection.setup else { continue };
            let resolved = match shared.plugins.resolve(&config.name, &injection.fingerprint, setup, bind) {
                Ok(resolved) => resolved,
                Err(missing) if runs => return Err(egress.fail(Code::PluginFailed, missing)),
                Err(_) => continue,
            };
            let secrets = || resolved.secrets.iter().map(|(_, secret)| secret);
            if runs {
                // A plugin sees the keys that earlier plugins have added. If the plugin can fetch, it could
                // leak those keys, so their pins apply too.
                let seen = used.iter().filter(|_| !injection.fetch.is_empty());
                for secret in resolved.secrets.iter().map(|(_, secret)| secret).chain(seen) {
                    if let Some(violation) = injection.pin_violation(&host, &secret.pins) {
                        let reason = format!("the secret `{}` {violation}", secret.name.name);
                        return Err(egress.refuse(Cause::Pin, reason));
                    } else if line.method.eq_ignore_ascii_case(Method::TRACE.as_str()) {
                        return Err(egress.refuse(Cause::Unsupported, "TRACE would echo the injected key"));
                    }
                }
                injections.secrets.push(secrets().map(|secret| secret.name.name.clone()).collect());
                used.extend(secrets().cloned());
            }
            let is_scrubbed = secrets().any(|secret| injection.scrub || !secret.pins.is_empty());
            let invocation = invocation(
                shared,
                egress,
                (injection, setup),
                resolved,
                &injections.chain,
                request.headers(),
            );
            injections.scrubbed.extend(is_scrubbed.then(|| Arc::clone(&invocation)));
            if runs {
                injections.chain.0.push(invocation);
            }
        }
        if let Err((limit, retry_after)) = egress.sandbox.budgets.spend(&budgeted) {
            return Err(Failure { retry_after, ..egress.refuse(Cause::Limit, limit) });
        }
        Ok(injections)
    }

    /// Runs after the plugins and before the request is sent. Logs only the secrets of plugins whose edits
    /// remain. Returns the client certificate to present.
    pub(crate) fn finish(
        &self,
        shared: &SharedState,
        egress: &mut EgressAttempt,
        request: &mut Request<Body>,
    ) -> Result<Option<Arc<StoredSecret>>, Failure> {
        self.check_still_in_force(egress)?;
        check_new_path(egress, request.uri().path())?;
        let enforced = self.foreign_credentials.enforce(request);
        let undone = enforced.map_err(|reason| egress.refuse(Cause::Unsupported, reason))?;
        let used =
            self.chain.0.iter().zip(&self.secrets).filter(|(plugin, _)| plugin.has_edits_besides(&undone));
        egress.event.secrets = used.flat_map(|(_, secrets)| secrets.iter().cloned()).collect();
        let certificate = self.certificate(shared, egress)?;
        egress.event.secrets.extend(certificate.iter().map(|secret| secret.name.name.clone()));
        egress.event.secrets.dedup();
        Ok(certificate)
    }

    /// That of the first injection that runs and has one. It is read late, since a guest can hold a request back.
    fn certificate(
        &self,
        shared: &SharedState,
        egress: &mut EgressAttempt,
    ) -> Result<Option<Arc<StoredSecret>>, Failure> {
        if !self.needs_certificate {
            return Ok(None);
        }
        let rules = Arc::clone(&egress.rules);
        let running = rules
            .evaluator
            .injections(&egress.attempt)
            .into_iter()
            .filter(|injection| self.fingerprints.contains(&injection.fingerprint));
        let first =
            running.filter_map(|injection| Some((injection, injection.client_certificate.as_ref()?))).next();
        first.map(|(injection, name)| egress.secret(&shared.plugins, injection, name)).transpose()
    }

    /// A note for the log entry of a request that was sent.
    pub(crate) fn log_note(&self) -> Option<String> {
        let token = "its sealed token was dropped, since it is for the `hosts` of another injection, or older than a secret's value";
        let cookies = "its cookies were dropped; to let them pass, add `guest_credentials = [\"cookie\"]` to the injection";
        let note = self
            .has_dropped_token
            .then_some(token)
            .or(self.foreign_credentials.has_dropped_cookies.then_some(cookies));
        note.map(String::from)
    }

    /// Fails if an injection has changed since the plugins started. A guest can delay a plugin indefinitely
    /// by withholding the request's body.
    fn check_still_in_force(&self, egress: &mut EgressAttempt) -> Result<(), Failure> {
        if egress.sandbox.rules().has_same_injections(&egress.rules, &egress.attempt, &self.fingerprints) {
            return Ok(());
        }
        Err(egress.fail(Code::PluginFailed, "its injection changed while the request was in progress"))
    }

    /// `None` unless a plugin edits a WebSocket's messages.
    pub(crate) fn message_editor(&self, egress: &EgressAttempt) -> Option<Arc<MessageEditor>> {
        let plugins = Vec::from_iter(self.chain.0.iter().filter(|plugin| plugin.filters_messages()).cloned());
        (!plugins.is_empty()).then(|| {
            Arc::new(MessageEditor {
                plugins,
                fingerprints: self.fingerprints.clone(),
                sandbox: Arc::clone(&egress.sandbox),
                rules: Arc::clone(&egress.rules),
                attempt: egress.attempt.clone(),
                event: egress.event.clone(),
            })
        })
    }

    pub(crate) fn scrubs(&self) -> bool {
        !self.scrubbed.is_empty()
    }

    /// The finder for the secrets to scrub. Call this only after the plugins have run, since they derive more
    /// secrets, such as access tokens.
    pub(crate) fn finder(&self, last: &SecretFinderCache) -> Option<SecretFinder> {
        let secrets = self.scrubbed.iter().map(|invocation| invocation.secrets_to_scrub());
        let finder = last.of(&secrets.reduce(|earlier, later| [earlier, later].concat())?)?;
        Some(finder.with_echo(self.scrubbed.iter().find_map(|invocation| invocation.echo())))
    }
}

/// A plugin that puts a key into the path must not lead the request past the policy or the ceiling.
fn check_new_path(egress: &mut EgressAttempt, path: &str) -> Result<(), Failure> {
    let Content::Request(line) = &egress.attempt.content else { return Ok(()) };
    let is_allowed = || {
        let content = RequestLine { path: path.into(), ..RequestLine::clone(line) }.into();
        let outcome = egress.rules.evaluator.evaluate(&Attempt { content, ..egress.attempt.clone() }).outcome;
        matches!(outcome, Outcome::Allowed | Outcome::Audited)
    };
    match line.path == path || is_allowed() {
        true => Ok(()),
        false => Err(egress
            .refuse(Cause::Plugin, "no rule allows the path with the key in it; write * in the key's place")),
    }
}

/// The `git-guard`s of an SSH server that cover a push to `repository`, as they would over HTTPS. Every guard covers a
/// repository whose name is not known.
pub(crate) fn git_guards(
    shared: &Arc<SharedState>,
    egress: &EgressAttempt,
    repository: Option<&str>,
) -> Result<Chain, String> {
    let lines = repository.map(|name| {
        ["", ".git"].map(|ending| RequestLine::new("POST", &format!("/{name}{ending}/git-receive-pack")))
    });
    let (mut chain, config) = (Chain::default(), &egress.rules.config);
    for guard in egress.rules.login_injections(&egress.attempt) {
        let covers = lines
            .as_ref()
            .is_none_or(|lines| lines.iter().any(|line| guard.applies(line, None, true) != Some(false)));
        let Some(setup) = guard.setup.as_ref().filter(|_| covers) else { continue };
        // No pin has been checked, so a plugin that overrides the shipped one gets no secret.
        let setup = &Setup { secrets: Default::default(), ..setup.clone() };
        let resolved = shared
            .plugins
            .resolve(&config.name, &guard.fingerprint, setup, |name| config.name.sibling(name))?;
        chain.0.push(invocation(shared, egress, (guard, setup), resolved, &chain, &HeaderMap::new()));
    }
    Ok(chain)
}

/// Masks secrets in the response. Decompression can fail long after the request has been logged, so such a
/// failure gets its own log entry.
pub(crate) async fn scrub_response(
    response: Response<Body>,
    finder: SecretFinder,
    egress: &mut EgressAttempt,
) -> Result<Response<Body>, Failure> {
    let scrubbed = scrub::response(response, finder, &egress.sandbox.decoders).await;
    let response = scrubbed.map_err(|reason| egress.fail(Code::UpstreamFailed, reason))?;
    if !response.headers().contains_key(CONTENT_ENCODING) {
        return Ok(response);
    }
    let (sandbox, event) = (Arc::clone(&egress.sandbox), egress.event.clone());
    let log = move |error| {
        let reason = Some(format!("its compressed response was truncated: {error}"));
        sandbox.record(Event { reason, ..event.clone() }, 1);
        error
    };
    Ok(response.map(|body| body.map_err(log).boxed_unsync()))
}

/// Logs why a plugin stopped the request, and returns the plugin's own response if there is one.
pub(crate) fn stop_to_response(stop: Stop, egress: &mut EgressAttempt) -> Result<Response<Body>, Failure> {
    match stop {
        Stop::Responded(response) => {
            egress.event.reason.get_or_insert("a plugin responded to it".into());
            Ok(response)
        }
        Stop::Refused { reason, response } => response.ok_or(egress.refuse(Cause::Plugin, reason)),
        Stop::Failed(plugin) => Err(egress.fail(
            Code::PluginFailed,
            format!("the plugin `{plugin}` failed, and the gateway's output says why"),
        )),
    }
}

fn invocation(
    shared: &Arc<SharedState>,
    egress: &EgressAttempt,
    (injection, setup): (&Injection, &Setup),
    ResolvedPlugin { plugin, memory, secrets }: ResolvedPlugin,
    earlier: &Chain,
    headers: &HeaderMap,
) -> Arc<Invocation> {
    let config = &egress.rules.config;
    let placeholders = || injection.env.iter().filter_map(|variable| config.placeholders.get(variable));
    let sent = placeholders().find(|own| injection.env.len() > 1 && has_placeholder(headers, own));
    let first = sent.or(placeholders().next());
    let services = Arc::new(PluginServices::new(shared, &egress.sandbox, injection, setup, secrets));
    let grant = Grant {
        placeholder: first.cloned(),
        other_placeholders: placeholders().filter(|other| Some(*other) != first).cloned().collect(),
        sandbox: config.name.name.as_str().into(),
        ..Grant::with_state(setup, memory, Arc::clone(&egress.sandbox.share), services)
            .with_permissions(injection)
    };
    Invocation::after(&earlier.0, plugin, grant)
}

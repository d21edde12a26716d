//! Finds the plugins for a request, checks that they may run, and grants them what their injections list.

use std::sync::Arc;

use http::header::CONTENT_ENCODING;
use http::{HeaderMap, Method, Request, Response};
use http_body_util::BodyExt;
use porthole_config::log::{Event, Protocol};
use porthole_config::policy::{Cause, Content, Injection};
use porthole_config::{HostPattern, Name};
use porthole_plugin_host::{Exchange, Grant};
use porthole_wire::plugins::StoredSecret;

use super::Shared;
use super::credentials::{OwnCredentials, has_placeholder};
use super::services::Outside;
use super::trip::Trip;
use crate::proxy::Body;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::plugins::{Chain, ResolvedPlugin, Stop};
use crate::proxy::scrub::{self, SecretFinder, SecretFinderCache};

#[derive(Default)]
pub(super) struct Injected {
    pub(super) chain: Chain,
    /// Also those of the host's injections that do not run on this request, whose keys its answer may
    /// show all the same.
    scrubbed: Vec<Arc<Exchange>>,
    /// Of the injections that run.
    fingerprints: Vec<String>,
    /// For each plugin in the chain, the stored secrets that it is given.
    secrets: Vec<Vec<Name>>,
    own_credentials: OwnCredentials,
}

impl Injected {
    pub(super) fn prepare(
        shared: &Arc<Shared>,
        trip: &mut Trip,
        request: &mut Request<Body>,
    ) -> Result<Self, Failure> {
        let (rules, mut injected) = (Arc::clone(&trip.rules), Self::default());
        let (mut budgeted, mut used) = (Vec::new(), Vec::<Arc<StoredSecret>>::new());
        let (Content::Request(line), Some(host)) =
            (trip.attempt.content.clone(), trip.attempt.host.name().cloned())
        else {
            return Ok(injected);
        };
        let placeholders = rules.egress.placeholders.values().map(String::as_str);
        injected.own_credentials =
            OwnCredentials::find(request, &rules.evaluator.credential_injections(&host), placeholders)
                .map_err(|reason| trip.refuse(Cause::Unsupported, reason))?;
        let (egress, host) = (&rules.egress, HostPattern::Exactly(host));
        for injection in rules.evaluator.injections(&trip.attempt) {
            let bind = |name: &Name| egress.name.sibling(egress.bindings.get(name).unwrap_or(name));
            let Some(runs) = injection.applies(&line, trip.event.protocol == Protocol::Https) else {
                let reason = "whether an injection is for it depends on how its method or path is read";
                return Err(trip.refuse(Cause::AmbiguousRequest, reason.into()));
            };
            let parts = match shared.kit.resolve(&egress.name, &injection.fingerprint, &injection.setup, bind)
            {
                Ok(parts) => parts,
                Err(missing) if runs => return Err(trip.fail(Code::PluginFailed, missing)),
                Err(_) => continue,
            };
            if runs {
                // A plugin sees the keys that earlier ones have put in, and one that may fetch could take them along.
                let seen = used.iter().filter(|_| !injection.fetch.is_empty());
                for secret in parts.secrets.iter().map(|(_, secret)| secret).chain(seen) {
                    if let Some(overstep) = injection.pin_violation(&host, &secret.pins) {
                        return Err(
                            trip.refuse(Cause::Pin, format!("the secret `{}` {overstep}", secret.name.name))
                        );
                    } else if line.method.eq_ignore_ascii_case(Method::TRACE.as_str()) {
                        return Err(
                            trip.refuse(Cause::Unsupported, "TRACE would echo the injected key".into())
                        );
                    }
                }
                budgeted.push(injection);
                injected
                    .secrets
                    .push(parts.secrets.iter().map(|(_, secret)| secret.name.name.clone()).collect());
            }
            let is_scrubbed = (injection.scrub
                || parts.secrets.iter().any(|(_, secret)| !secret.pins.is_empty()))
                && !parts.secrets.is_empty();
            used.extend(parts.secrets.iter().filter(|_| runs).map(|(_, secret)| Arc::clone(secret)));
            let exchange = exchange(shared, trip, injection, parts, &injected.chain, request.headers());
            injected.scrubbed.extend(is_scrubbed.then(|| Arc::clone(&exchange)));
            if runs {
                injected.chain.0.push(exchange);
                injected.fingerprints.push(injection.fingerprint.clone());
            }
        }
        if let Err((limit, retry_after)) = trip.sandbox.budgets.spend(&budgeted) {
            return Err(Failure { retry_after, ..trip.refuse(Cause::Limit, limit) });
        }
        Ok(injected)
    }

    /// The last step before a request is sent. It logs only the secrets whose plugins have put something in.
    pub(super) fn finish(&self, trip: &mut Trip, request: &mut Request<Body>) -> Result<(), Failure> {
        self.check_still_in_force(trip)?;
        let undone = self
            .own_credentials
            .enforce(request)
            .map_err(|reason| trip.refuse(Cause::Unsupported, reason))?;
        let used =
            self.chain.0.iter().zip(&self.secrets).filter(|(plugin, _)| plugin.has_edits_besides(&undone));
        trip.event.secrets = used.flat_map(|(_, secrets)| secrets.iter().cloned()).collect();
        Ok(())
    }

    /// What the log should say of a request that was sent, beside its verdict.
    pub(super) fn remark(&self) -> Option<String> {
        let remark = "its cookies were dropped; to let them pass, add `guest_credentials = [\"cookie\"]` to the injection";
        self.own_credentials.has_dropped_cookies.then(|| remark.into())
    }

    /// A guest can keep a plugin waiting for a body, for as long as it likes, and past the injection's end.
    fn check_still_in_force(&self, trip: &mut Trip) -> Result<(), Failure> {
        let rules = trip.sandbox.rules();
        let is_in_force = |fingerprint: &String| {
            rules.egress.bindings == trip.rules.egress.bindings
                && rules
                    .evaluator
                    .injections(&trip.attempt)
                    .iter()
                    .any(|injection| injection.fingerprint == *fingerprint)
        };
        if Arc::ptr_eq(&rules, &trip.rules) || self.fingerprints.iter().all(is_in_force) {
            return Ok(());
        }
        Err(trip.fail(Code::PluginFailed, "its injection changed while it was under way".into()))
    }

    pub(super) fn scrubs(&self) -> bool {
        !self.scrubbed.is_empty()
    }

    /// Ask only once the plugins have run, and derived what they will.
    pub(super) fn forms(&self, last: &SecretFinderCache) -> Option<SecretFinder> {
        last.of(self.scrubbed.iter().flat_map(|exchange| exchange.concealed()).collect())
    }
}

/// A compressed answer may be cut off long after its entry in the log, so that gets an entry of its own.
pub(super) async fn scrubbed(
    response: Response<Body>,
    forms: SecretFinder,
    trip: &mut Trip,
) -> Result<Response<Body>, Failure> {
    let scrubbed = scrub::response(response, forms, &trip.sandbox.decoders).await;
    let response = scrubbed.map_err(|reason| trip.fail(Code::UpstreamFailed, reason.into()))?;
    if !response.headers().contains_key(CONTENT_ENCODING) {
        return Ok(response);
    }
    let (sandbox, event) = (Arc::clone(&trip.sandbox), trip.event.clone());
    let log = move |error| {
        let reason = Some(format!("its compressed answer was cut off: {error}"));
        sandbox.write(Event { reason, ..event.clone() }, 1);
        error
    };
    Ok(response.map(|body| body.map_err(log).boxed_unsync()))
}

/// Enters in the log what a plugin has decided. A plugin's own answer comes back as such.
pub(super) fn settle(stop: Stop, trip: &mut Trip) -> Result<Response<Body>, Failure> {
    match stop {
        Stop::Responded(answer) => {
            trip.event.reason.get_or_insert("a plugin answered it".into());
            Ok(answer)
        }
        Stop::Refused { reason, response } => response.ok_or(trip.refuse(Cause::Plugin, reason)),
        Stop::Failed(plugin) => Err(trip.fail(
            Code::PluginFailed,
            format!("the plugin `{plugin}` failed, and the gateway's output says why"),
        )),
    }
}

fn exchange(
    shared: &Arc<Shared>,
    trip: &Trip,
    injection: &Injection,
    ResolvedPlugin { plugin, memory, secrets }: ResolvedPlugin,
    earlier: &Chain,
    headers: &HeaderMap,
) -> Arc<Exchange> {
    let egress = &trip.rules.egress;
    let placeholders = || injection.env.iter().filter_map(|variable| egress.placeholders.get(variable));
    let sent = placeholders().find(|own| injection.env.len() > 1 && has_placeholder(headers, own));
    let grant = Grant {
        placeholder: sent.or(placeholders().next()).cloned(),
        sandbox: egress.name.name.to_string(),
        memory,
        share: Arc::clone(&trip.sandbox.share),
        services: Arc::new(Outside::new(shared, &trip.sandbox, injection, secrets)),
        ..Grant::of(injection)
    };
    Exchange::after(&earlier.0, plugin, grant)
}

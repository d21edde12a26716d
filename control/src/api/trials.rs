//! Routes that ask what a policy would do: to one URL, to recorded traffic, and which one would allow that.

use std::collections::{BTreeSet, HashMap};

use axum::Json;
use axum::extract::State;
use porthole_api::model::{DryRun, Explanation, Learned, NewDryRun, PolicyFile, Question, WouldDeny};
use porthole_config::link::INTERNAL_NAME;
use porthole_config::log::{Event, Protocol};
use porthole_config::policy::{
    self, Addressing, Attempt, Cause, Content, Evaluator, MISSING_HOST_NAME, Mode, Outcome, Transport,
    Verdict,
};
use porthole_config::sandbox::Driver;
use porthole_config::{HostPattern, Name, ScopedName};

use super::extract::{Body, Subject, Tenant};
use super::{Shared, log, policies};
use crate::error::{Error, Result};
use crate::log::{Filter, catch_up};

/// Say what would become of a sandbox's request, and which rule decides. Only the name is looked up.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/explain", tag = "policies", params(("name" = String, Path)),
    request_body = Question, responses((status = 200, body = Explanation), Error))]
pub(super) async fn explain(
    State(service): Shared,
    Subject(name): Subject,
    Body(question): Body<Question>,
) -> Result<Json<Explanation>> {
    let mut attempt = Attempt::from_url(&question.url, question.method.as_deref().unwrap_or("GET"))?;
    let (evaluator, row) = service
        .transact(move |tx| tx.sandbox(&name).and_then(|row| Ok((tx.evaluator_of(&row)?, row))))
        .await?;
    let evaluator = Evaluator {
        previews: Some(service.settings.edge.domain.clone()),
        guest_has_roots: row.spec.driver != Driver::External,
        ..evaluator
    };

    if is_forwarded(evaluator.evaluate(&attempt).outcome) {
        let resolution = service.resolve(row.host.clone(), attempt.host.clone(), attempt.port).await;
        let fails = |peer: &_| {
            !is_forwarded(evaluator.evaluate(&Attempt { peer: Some(*peer), ..attempt.clone() }).outcome)
        };
        attempt.peer = resolution.peers.into_iter().min_by_key(|peer| fails(peer) != resolution.is_proxied);
    }
    let is_plain =
        ["http:", "ws:"].iter().any(|scheme| question.url.to_ascii_lowercase().starts_with(scheme));
    let protocol = match (&attempt.content, attempt.transport) {
        (Content::Request(_), _) if is_plain => Protocol::Http,
        (Content::Request(_), _) => Protocol::Https,
        (_, Transport::Tcp) => Protocol::Tcp,
        (_, Transport::Udp) => Protocol::Udp,
    };
    let verdict = evaluator.evaluate(&attempt);
    let mut event = Event::of(protocol, &attempt);
    event.set_verdict(&verdict);
    let name = attempt.host.name();
    let has_real_address =
        |name| evaluator.addressing(name) == Addressing::Real && evaluator.mode() == Mode::Enforce;
    if name.is_some_and(|name| name.as_str() == INTERNAL_NAME) && protocol == Protocol::Http {
        event = Event {
            verdict: Outcome::Allowed,
            reason: Some("the gateway answers this itself".into()),
            ..Event::of(protocol, &attempt)
        };
    } else if is_forwarded(verdict.outcome)
        && protocol == Protocol::Tcp
        && attempt.port.is_web()
        && name.is_some_and(has_real_address)
    {
        event.set_denied(Cause::Unsupported, MISSING_HOST_NAME.into());
    } else if is_forwarded(verdict.outcome) && attempt.peer.is_none() {
        event.reason.get_or_insert("the name was not resolved, so its address is still to be checked".into());
    }
    event.address = attempt.host.name().and(attempt.peer).map(|peer| peer.address);

    let mut injections =
        if is_forwarded(verdict.outcome) { evaluator.injections(&attempt) } else { Vec::new() };
    let intercepted = protocol == Protocol::Https && (verdict.inspects_http() || !injections.is_empty());
    injections.retain(
        |injection| matches!(&attempt.content, Content::Request(line) if injection.applies(line, !is_plain) == Some(true)),
    );
    for (injection, host) in injections.iter().zip(name.iter().cycle()) {
        for secret in injection
            .setup
            .secrets
            .values()
            .map(|secret| row.name.sibling(row.bindings.get(secret).unwrap_or(secret)))
        {
            event.secrets.push(secret.name.clone());
            let Some(stored) = service.transact(move |tx| tx.secret_info(&secret)).await? else { continue };
            if let Some(overstep) =
                injection.pin_violation(&HostPattern::Exactly((*host).clone()), &stored.hosts)
            {
                event.set_denied(Cause::Pin, format!("the secret `{}` {overstep}", stored.name));
            }
        }
    }
    Ok(Json(Explanation {
        allowed: is_forwarded(event.verdict),
        intercepted,
        plugins: injections.iter().map(|injection| injection.setup.plugin.clone()).collect(),
        file: verdict.rule.as_ref().map(|place| place.file.to_string()),
        line: verdict.rule.map(|place| place.line),
        policy: verdict.policy,
        event,
    }))
}

/// Write a policy that allows what a sandbox has tried.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/learned-policy", tag = "policies", params(("name" = String, Path)),
    responses((status = 200, body = Learned), Error))]
pub(super) async fn learn(State(service): Shared, Subject(name): Subject) -> Result<Json<Learned>> {
    catch_up(&service).await;
    let filter = log::of_sandbox(&service, name.clone()).await?;
    let (tried, is_complete) = service.log.read(move |log| log.distinct(&filter)).await?;
    let events: Vec<_> = tried.into_iter().map(|tried| tried.event).collect();
    let mut text = policy::learn(&name.name, &events);
    if !is_complete || events.iter().any(|event| event.host.is_none()) {
        text += "\n# It tried more than the log lists one by one, so this may lack some hosts.\n";
    }
    Ok(Json(Learned { text }))
}

/// Say which of the traffic that has passed a policy's new text would deny. Nothing is changed.
#[utoipa::path(post, path = "/v1/policy-dry-runs", tag = "policies", request_body = NewDryRun,
    responses((status = 200, body = DryRun), Error))]
pub(super) async fn dry_run(
    State(service): Shared,
    Tenant(tenant): Tenant,
    Body(new): Body<NewDryRun>,
) -> Result<Json<DryRun>> {
    let NewDryRun { text, file, sandbox } = new;
    let (name, policy) =
        policies::vet(&service, tenant.clone(), policies::document(PolicyFile { text, file })).await?;
    catch_up(&service).await;
    let of_sandbox = match sandbox {
        Some(sandbox) => Some(log::of_sandbox(&service, name.sibling(&sandbox)).await?),
        None => None,
    };

    let (own, previews) = (name.clone(), Some(service.settings.edge.domain.clone()));
    let rehearsed = service.with_store(move |_, store| {
        store.rehearse(|tx| {
            let mut affected = tx.put_policy(&own, &policy.sources().document)?;
            let mut filter = Filter {
                tenant: Some(tenant),
                policies: Some(affected.iter().map(|name| name.name.clone()).collect()),
                ..Filter::default()
            };
            if tx.ceiling()?.is_some_and(|ceiling| affected.contains(&ceiling)) {
                (affected, filter.policies) = (tx.policies(Some(&own.tenant))?, None);
            }
            let evaluator = |name: ScopedName| {
                tx.linked(&name)?;
                Ok((
                    name.name.clone(),
                    Evaluator { previews: previews.clone(), ..tx.evaluator(Some(&name), false)? },
                ))
            };
            Ok((
                filter,
                affected.into_iter().map(evaluator).collect::<Result<HashMap<_, _>>>()?,
                policies::warnings(tx, &own)?,
            ))
        })
    });
    let (governed, evaluators, warnings) = rehearsed.await?;

    let outcome = service.log.read(move |log| {
        let (passed, complete) = log.distinct(of_sandbox.as_ref().unwrap_or(&governed))?;
        let mut outcome =
            DryRun { name: name.name, warnings, judged: 0, complete, unknown: 0, denied: Vec::new() };
        let mut denied = HashMap::<Event, (u64, BTreeSet<Name>)>::new();
        for mut tried in passed
            .into_iter()
            .filter(|tried| is_forwarded(tried.event.verdict) && tried.event.plugin.is_none())
        {
            let policy = if of_sandbox.is_some() { Some(&outcome.name) } else { tried.policy.as_ref() };
            let Some(verdict) = policy.and_then(|policy| judge_again(evaluators.get(policy)?, &tried.event))
            else {
                continue;
            };
            outcome.judged += tried.count;
            if verdict.outcome != Outcome::Allowed {
                tried.event.set_verdict(&verdict);
                let (count, sandboxes) =
                    denied.entry(Event { status: None, address: None, ..tried.event }).or_default();
                *count += tried.count;
                sandboxes.insert(tried.sandbox);
            } else if verdict.inspects_http() && tried.event.method.is_none() {
                outcome.unknown += tried.count;
            }
        }
        let listed = denied.into_iter().map(|(event, (count, sandboxes))| WouldDeny {
            event,
            count,
            sandboxes: Vec::from_iter(sandboxes),
        });
        outcome.denied = listed.collect();
        outcome.denied.sort_by_cached_key(|denied| (denied.event.host.clone(), denied.event.describe()));
        Ok(outcome)
    });
    outcome.await.map(Json)
}

/// Whether the gateway forwards traffic that has this outcome.
fn is_forwarded(outcome: Outcome) -> bool {
    match outcome {
        Outcome::Allowed | Outcome::Audited => true,
        Outcome::Denied => false,
    }
}

fn judge_again(evaluator: &Evaluator, event: &Event) -> Option<Verdict> {
    match event.protocol {
        Protocol::Dns => Some(evaluator.evaluate_lookup(&event.host.as_ref()?.parse().ok()?)),
        _ => Some(evaluator.evaluate(&event.attempt()?)),
    }
}

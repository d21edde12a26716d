//! Asks what a policy would do: explains one request, dry-runs recorded traffic, and learns a policy from the log.

use std::collections::{BTreeSet, HashMap};

use porthole_api::model::{DryRun, ExplainRequest, Explanation, Learned, NewDryRun, PolicyFile, WouldDeny};
use porthole_config::link::INTERNAL_NAME;
use porthole_config::log::{Event, Protocol};
use porthole_config::policy::{
    self, Addressing, Attempt, Cause, Content, Evaluator, MISSING_HOST_NAME, Mode, Outcome, Transport,
    Verdict,
};
use porthole_config::sandbox::Driver;
use porthole_config::{HostPattern, Name, ScopedName};
use porthole_wire::watch::Resolution;

use super::{egress_log, policies};
use crate::error::Result;
use crate::leader::Leader;
use crate::log::Filter;
use crate::log_collector::LogCollector;

pub(crate) async fn explain(
    leader: &Leader,
    name: ScopedName,
    question: ExplainRequest,
) -> Result<Explanation> {
    let Leader { queue, hosts, resolver, .. } = leader;
    let mut attempt = Attempt::from_url(&question.url, question.method.as_deref().unwrap_or("GET"))?;
    let (evaluator, row) =
        queue.transact(move |tx| tx.sandbox(&name).and_then(|row| Ok((tx.evaluator_of(&row)?, row)))).await?;
    let evaluator = Evaluator {
        previews: Some(leader.settings().edge.domain.clone()),
        guest_has_roots: row.settings.spec.driver != Driver::External,
        ..evaluator
    };

    if is_forwarded(evaluator.evaluate(&attempt).outcome) {
        let resolution = match row.host.clone().or_else(|| hosts.placement.any_host()) {
            Some(machine) => resolver.resolve(machine, attempt.host.clone(), attempt.port).await,
            None => Resolution::default(),
        };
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
        let reason = Some("the gateway responds to this itself".into());
        event = Event { verdict: Outcome::Allowed, reason, ..Event::of(protocol, &attempt) };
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
        for secret in injection.setup.secrets.values().map(|secret| row.bound_secret(secret)) {
            event.secrets.push(secret.name.clone());
            let Some(stored) = queue.transact(move |tx| tx.secret_info(&secret)).await? else { continue };
            let host = HostPattern::Exactly((*host).clone());
            if let Some(violation) = injection.pin_violation(&host, &stored.hosts) {
                event.set_denied(Cause::Pin, format!("the secret `{}` {violation}", stored.name));
            }
        }
    }
    Ok(Explanation {
        allowed: is_forwarded(event.verdict),
        intercepted,
        plugins: injections.iter().map(|injection| injection.setup.plugin.clone()).collect(),
        file: verdict.rule.as_ref().map(|place| place.file.to_string()),
        line: verdict.rule.map(|place| place.line),
        policy: verdict.policy,
        event,
    })
}

pub(crate) async fn learn(collector: &LogCollector, name: ScopedName) -> Result<Learned> {
    collector.catch_up().await;
    let filter = egress_log::sandbox_filter(collector, name.clone()).await?;
    let (attempted, is_complete) = collector.log.read(move |log| log.distinct(&filter)).await?;
    let events: Vec<_> = attempted.into_iter().map(|attempted| attempted.event).collect();
    let mut text = policy::learn(&name.name, &events);
    if !is_complete || events.iter().any(|event| event.host.is_none()) {
        text += "\n# It tried more than the log lists one by one, so this may lack some hosts.\n";
    }
    Ok(Learned { text })
}

pub(crate) async fn dry_run(leader: &Leader, tenant: Name, new: NewDryRun) -> Result<DryRun> {
    let Leader { plugins, collector, .. } = leader;
    let NewDryRun { text, file, sandbox } = new;
    let (name, policy) =
        policies::validate(plugins, tenant.clone(), policies::document(PolicyFile { text, file })).await?;
    collector.catch_up().await;
    let sandbox_filter = match sandbox {
        Some(sandbox) => Some(egress_log::sandbox_filter(collector, name.sibling(&sandbox)).await?),
        None => None,
    };

    let (policy_name, previews) = (name.clone(), Some(leader.settings().edge.domain.clone()));
    let simulated = plugins.queue.with_store(move |store| {
        store.dry_run(|tx| {
            let mut affected = tx.put_policy(&policy_name, &policy.sources().document)?;
            let mut filter = Filter {
                tenant: Some(tenant),
                policies: Some(affected.iter().map(|name| name.name.clone()).collect()),
                ..Filter::default()
            };
            if tx.ceiling()?.is_some_and(|ceiling| affected.contains(&ceiling)) {
                (affected, filter.policies) = (tx.policies(Some(&policy_name.tenant))?, None);
            }
            let evaluator = |name: ScopedName| {
                tx.compiled_policy(&name)?;
                let evaluator = Evaluator { previews: previews.clone(), ..tx.evaluator(Some(&name), false)? };
                Ok((name.name, evaluator))
            };
            let evaluators = affected.into_iter().map(evaluator).collect::<Result<HashMap<_, _>>>()?;
            Ok((filter, evaluators, policies::warnings(tx, &policy_name)?))
        })
    });
    let (affected_entries, evaluators, warnings) = simulated.await?;

    let outcome = collector.log.read(move |log| {
        let (mut passed, complete) = log.distinct(sandbox_filter.as_ref().unwrap_or(&affected_entries))?;
        let mut outcome =
            DryRun { name: name.name, warnings, judged: 0, complete, unknown: 0, denied: Vec::new() };
        let mut denied = HashMap::<Event, (u64, BTreeSet<Name>)>::new();
        passed.retain(|attempted| is_forwarded(attempted.event.verdict) && attempted.event.plugin.is_none());
        for mut attempted in passed {
            let policy =
                if sandbox_filter.is_some() { Some(&outcome.name) } else { attempted.policy.as_ref() };
            let verdict = policy.and_then(|policy| reevaluate(evaluators.get(policy)?, &attempted.event));
            let Some(verdict) = verdict else { continue };
            outcome.judged += attempted.count;
            let would_deny = match verdict.outcome {
                Outcome::Allowed => false,
                Outcome::Audited | Outcome::Denied => true,
            };
            if would_deny {
                attempted.event.set_verdict(&verdict);
                let (count, sandboxes) =
                    denied.entry(Event { status: None, address: None, ..attempted.event }).or_default();
                *count += attempted.count;
                sandboxes.insert(attempted.sandbox);
            } else if verdict.inspects_http() && attempted.event.method.is_none() {
                outcome.unknown += attempted.count;
            }
        }
        for (event, (count, sandboxes)) in denied {
            outcome.denied.push(WouldDeny { event, count, sandboxes: Vec::from_iter(sandboxes) });
        }
        outcome.denied.sort_by_cached_key(|denied| (denied.event.host.clone(), denied.event.describe()));
        Ok(outcome)
    });
    outcome.await
}

/// Whether the gateway forwards traffic that has this outcome.
fn is_forwarded(outcome: Outcome) -> bool {
    match outcome {
        Outcome::Allowed | Outcome::Audited => true,
        Outcome::Denied => false,
    }
}

fn reevaluate(evaluator: &Evaluator, event: &Event) -> Option<Verdict> {
    match event.protocol {
        Protocol::Dns => Some(evaluator.evaluate_lookup(&event.host.as_ref()?.parse().ok()?)),
        _ => Some(evaluator.evaluate(&event.attempt()?)),
    }
}

//! Asks what a policy would do: explains one request, dry-runs recorded traffic, and learns a policy from the log.

use std::collections::{BTreeSet, HashMap};

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use jiff::Timestamp;
use porthole_api::model::{DryRun, ExplainRequest, Explanation, Learned, NewDryRun, PolicyFile, WouldDeny};
use porthole_config::approval::Scope;
use porthole_config::link::INTERNAL_NAME;
use porthole_config::log::{Event, Protocol};
use porthole_config::policy::{
    self, Addressing, Attempt, Cause, Content, Evaluator, MISSING_HOST_NAME, Mode, Outcome, RequestLine,
    Transport,
};
use porthole_config::request::{Details, Gap, Head, ModelEndpoint};
use porthole_config::sandbox::Driver;
use porthole_config::{HostPattern, Name, ScopedName};
use porthole_wire::watch::Resolution;
use tokio::task::block_in_place;

use super::{egress_log, policies};
use crate::error::{Error, Result};
use crate::leader::Leader;
use crate::log::Filter;
use crate::log_collector::LogCollector;
use crate::store::ApiKeyRow;

pub(crate) async fn explain(
    leader: &Leader,
    name: ScopedName,
    question: ExplainRequest,
) -> Result<Explanation> {
    let Leader { queue, hosts, resolver, .. } = leader;
    let method = question.method.as_deref().unwrap_or(if question.body.is_some() { "POST" } else { "GET" });
    let mut attempt = Attempt::from_url(&question.url, method)?;
    let (evaluator, row) =
        queue.read(move |tx| tx.sandbox(&name).and_then(|row| Ok((tx.evaluator_of(&row)?, row)))).await?;
    let evaluator = Evaluator {
        previews: Some(leader.settings().edge.domain.clone()),
        guest_has_roots: row.settings.spec.driver != Driver::External,
        ..evaluator
    };
    let uncountable = read_request(&evaluator, &mut attempt, &question)?;
    let asked = Scope::of(&attempt, &evaluator.evaluate(&attempt));
    let grant =
        row.grants.iter().find(|grant| grant.expires_at > Timestamp::now() && grant.scope.covers(&asked));
    let grant = grant.filter(|_| evaluator.evaluate(&attempt).outcome == Outcome::Asked);
    attempt.approved_by = grant.map(|grant| grant.scope.approver());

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
    event.approval = grant.map(|grant| grant.id.clone());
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
    let names_ids = attempt
        .details
        .as_ref()
        .is_some_and(|details| !evaluator.github_references(&attempt, details).is_empty());
    if names_ids && is_forwarded(event.verdict) {
        event.reason =
            Some("GitHub was not asked about its ids, so their repositories are still to be checked".into());
    }
    event.address = attempt.host.name().and(attempt.peer).map(|peer| peer.address);

    let mut injections =
        if verdict.outcome == Outcome::Denied { Vec::new() } else { evaluator.injections(&attempt) };
    let intercepted = protocol == Protocol::Https && (verdict.inspects_http() || !injections.is_empty());
    injections.retain(
        |injection| matches!(&attempt.content, Content::Request(line) if injection.applies(line, attempt.details.as_deref(), !is_plain) == Some(true)),
    );
    injections.extend(evaluator.login(&attempt).filter(|_| verdict.outcome != Outcome::Denied));
    let has_token_budget =
        injections.iter().any(|injection| injection.budget.is_some_and(|budget| budget.tokens.is_some()));
    if let Some(gap) = uncountable.filter(|_| has_token_budget) {
        event.set_denied(Cause::Unreadable, format!("it is under a token budget, but {}", gap.reason()));
    }
    for (injection, host) in injections.iter().zip(name.iter().cycle()) {
        for secret in injection.secrets.iter().map(|secret| row.bound_secret(secret)) {
            event.secrets.push(secret.name.clone());
            let Some(stored) = queue.read(move |tx| tx.secret_info(&secret)).await? else { continue };
            let host = HostPattern::Exactly((*host).clone());
            if let Some(violation) = injection.pin_violation(&host, &stored.hosts) {
                event.set_denied(Cause::Pin, format!("the secret `{}` {violation}", stored.name));
            }
        }
    }
    Ok(Explanation {
        allowed: is_forwarded(event.verdict),
        intercepted,
        plugins: injections
            .iter()
            .filter_map(|injection| Some(injection.setup.as_ref()?.plugin.clone()))
            .collect(),
        file: verdict.rule.as_ref().map(|place| place.file.to_string()),
        line: verdict.rule.map(|place| place.line),
        policy: verdict.policy,
        event,
    })
}

/// Gives the attempt the question's query, headers and body, as the gateway would read them.
/// Returns why the request's tokens could not be counted, if that is so.
fn read_request(
    evaluator: &Evaluator,
    attempt: &mut Attempt,
    question: &ExplainRequest,
) -> Result<Option<Gap>> {
    let Content::Request(line) = &attempt.content else { return Ok(None) };
    let mut headers = HeaderMap::new();
    for text in &question.headers {
        let header = text
            .split_once(':')
            .and_then(|(name, value)| Some((name.parse::<HeaderName>().ok()?, value.trim().parse().ok()?)));
        let (name, value) = header
            .ok_or_else(|| Error::Invalid(format!("{text:?} is not a header: write \"Name: value\"")))?;
        headers.try_append(name, value).map_err(|_| Error::Invalid("there are too many headers".into()))?;
    }
    if question.body.is_some() {
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
    }
    let query = question.url.split('#').next().and_then(|url| url.split_once('?')).unwrap_or_default().1;
    let uri: Uri = format!("{}?{query}", line.path).parse().map_err(anyhow::Error::new)?;
    let line = RequestLine::of(&line.method, &uri, &headers);
    let uncountable =
        ModelEndpoint::of(&line.method, !line.overrides.is_empty(), Head { uri: &uri, headers: &headers })
            .err();
    attempt.content = line.into();
    let (reads, body) = (
        evaluator.reads(attempt).unwrap_or_default().with_calls(),
        question.body.as_deref().unwrap_or_default(),
    );
    let mut details =
        block_in_place(|| Details::read(&reads, Head { uri: &uri, headers: &headers }, Ok(body.as_bytes())));
    // Only the owners of GitHub's ids are not read.
    details.is_hypothetical = true;
    attempt.details = Some(details.into());
    Ok(uncountable)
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

pub(crate) async fn dry_run(leader: &Leader, key: ApiKeyRow, tenant: Name, new: NewDryRun) -> Result<DryRun> {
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
            let (mut affected, permission) = policies::put(tx, &key, &policy_name, &policy)?;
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
            Ok((filter, evaluators, policies::warnings(tx, &policy_name)?, permission))
        })
    });
    let (affected_entries, evaluators, warnings, permission) = simulated.await?;

    let outcome = collector.log.read(move |log| {
        let (mut passed, complete) = log.distinct(sandbox_filter.as_ref().unwrap_or(&affected_entries))?;
        let mut outcome = DryRun {
            name: name.name,
            warnings,
            obstacle: permission.err().map(|error| error.to_string()),
            judged: 0,
            complete,
            unknown: 0,
            denied: Vec::new(),
            asked: Vec::new(),
        };
        let mut denied = HashMap::<Event, (u64, BTreeSet<Name>)>::new();
        passed.retain(|attempted| is_forwarded(attempted.event.verdict) && attempted.event.plugin.is_none());
        for mut attempted in passed {
            let policy =
                if sandbox_filter.is_some() { Some(&outcome.name) } else { attempted.policy.as_ref() };
            let Some(evaluator) = policy.and_then(|policy| evaluators.get(policy)) else { continue };
            let Some(verdict) = evaluator.reevaluate(&attempted.event) else { continue };
            outcome.judged += attempted.count;
            let would_deny = match verdict.outcome {
                Outcome::Allowed => false,
                // The query gets an answer, and the connection that follows is asked about.
                Outcome::Asked => attempted.event.protocol != Protocol::Dns,
                Outcome::Audited | Outcome::Denied => true,
            };
            if would_deny {
                attempted.event.set_verdict(&verdict);
                let (count, sandboxes) = denied
                    .entry(Event { status: None, address: None, approval: None, ..attempted.event })
                    .or_default();
                *count += attempted.count;
                sandboxes.insert(attempted.sandbox);
            } else if verdict.inspects_http() && attempted.event.method.is_none()
                || evaluator.reads_more_than_logged(&attempted.event)
            {
                outcome.unknown += attempted.count;
            }
        }
        for (event, (count, sandboxes)) in denied {
            outcome.denied.push(WouldDeny { event, count, sandboxes: Vec::from_iter(sandboxes) });
        }
        outcome.denied.sort_by_cached_key(|denied| (denied.event.host.clone(), denied.event.describe()));
        outcome.asked =
            outcome.denied.extract_if(.., |denied| denied.event.verdict == Outcome::Asked).collect();
        Ok(outcome)
    });
    outcome.await
}

/// Whether the gateway forwards traffic that has this outcome.
fn is_forwarded(outcome: Outcome) -> bool {
    match outcome {
        Outcome::Allowed | Outcome::Audited => true,
        Outcome::Asked | Outcome::Denied => false,
    }
}

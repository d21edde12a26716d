//! Suggests the rule that would allow a log entry or a held request, under its sandbox's policy as it is today.

use porthole_api::model::SuggestedRule;
use porthole_config::log::{Entry, Event};
use porthole_config::policy::{Breadth, Evaluator};
use porthole_config::sandbox::Driver;
use porthole_config::{Name, SandboxId, ScopedName};

use crate::auth::rights::Right;
use crate::error::{Error, Result};
use crate::held_requests::Held;
use crate::leader::Leader;
use crate::log::Filter;
use crate::store::{ApiKeyRow, Tx};

struct Subject {
    tenant: Name,
    sandbox: SandboxId,
    /// The policy at the time, which counts only if the sandbox has been deleted.
    policy: Option<Name>,
    event: Event,
}

pub(crate) async fn for_entry(
    leader: &Leader,
    key: ApiKeyRow,
    tenant: Name,
    id: i64,
) -> Result<SuggestedRule> {
    let filter = Filter { id: Some(id), tenant: Some(tenant.clone()), ..Filter::default() };
    let (mut found, _) = leader.collector.log.read(move |log| log.page(&filter, 0)).await?;
    let (_, Entry { sandbox_id, policy, event, .. }) =
        found.pop().ok_or(Error::NotFound(format!("the log has no entry {id}")))?;
    suggest(leader, key, Subject { tenant, sandbox: sandbox_id, policy, event }, Breadth::Request).await
}

pub(crate) async fn for_held(
    leader: &Leader,
    key: ApiKeyRow,
    held: &Held,
    whole_host: bool,
) -> Result<SuggestedRule> {
    let (tenant, sandbox) = (held.sandbox.tenant.clone(), held.request.sandbox.clone());
    let subject = Subject { tenant, sandbox, policy: held.policy.clone(), event: held.request.event.clone() };
    suggest(leader, key, subject, if whole_host { Breadth::Host } else { Breadth::Request }).await
}

async fn suggest(
    leader: &Leader,
    key: ApiKeyRow,
    subject: Subject,
    breadth: Breadth,
) -> Result<SuggestedRule> {
    let (Subject { tenant, sandbox, policy, event }, previews) =
        (subject, Some(leader.settings().edge.domain.clone()));
    let today = leader.queue.read(move |tx| {
        let row = tx.sandbox_with_id(&sandbox)?;
        let name =
            row.as_ref().map_or(policy.map(|name| ScopedName { tenant, name }), |row| row.policy_name());
        let evaluator = tx.evaluator(name.as_ref(), row.as_ref().is_some_and(|row| row.is_quarantined))?;
        let guest_has_roots = row.is_none_or(|row| row.settings.spec.driver != Driver::External);
        let is_ceiling = name.as_ref().map(|name| is_part_of_ceiling(tx, name)).transpose()?;
        Ok((Evaluator { previews, guest_has_roots, ..evaluator }, is_ceiling == Some(true)))
    });
    let (evaluator, is_ceiling) = today.await?;
    let policy = evaluator.policy.as_ref().map(|policy| policy.name().clone());
    // This compiles the whole policy again.
    let rule = tokio::task::spawn_blocking(move || evaluator.suggest_rule(&event, breadth))
        .await
        .map_err(anyhow::Error::new)?;
    let is_private = rule.as_ref().is_ok_and(|rule| rule.lines().any(|line| line == "private = true"));
    let needs = [
        (true, Right::Policies, "adding a rule"),
        (is_ceiling, Right::Operate, "a change of the ceiling"),
        (is_private, Right::Operate, "a rule for addresses that are not public"),
    ];
    let obstacle = needs
        .into_iter()
        .filter(|(applies, ..)| *applies)
        .find_map(|(_, right, action)| right.require(&key, action).err());
    Ok(SuggestedRule {
        policy,
        reason: rule.clone().err(),
        rule: rule.ok(),
        obstacle: obstacle.map(|error| error.to_string()),
    })
}

fn is_part_of_ceiling(tx: &Tx<'_>, name: &ScopedName) -> Result<bool> {
    let ceiling = tx.ceiling()?.filter(|ceiling| ceiling.tenant == name.tenant);
    Ok(ceiling.is_some_and(|ceiling| {
        ceiling == *name || tx.compiled_policy(&ceiling).is_ok_and(|policy| policy.includes(&name.name))
    }))
}

//! Shows the requests that wait for approval.

use porthole_api::model::{Approval, ApprovalQuery};
use porthole_config::Name;
use porthole_wire::approvals::{ApprovalCommand, BODY_PART_BYTES, HeldRequest};

use super::decisions::send;
use crate::auth::rights::Right;
use crate::error::Result;
use crate::held_requests::{Held, not_waiting};
use crate::leader::Leader;
use crate::store::ApiKeyRow;

/// Lists the approvals of `tenant`, or of all tenants.
pub(crate) fn list(
    leader: &Leader,
    key: &ApiKeyRow,
    tenant: Option<&Name>,
    query: ApprovalQuery,
) -> Vec<Approval> {
    let all = leader.held_requests.list(tenant).into_iter();
    let wanted = all.filter(|held| query.sandbox.as_ref().is_none_or(|name| *name == held.sandbox.name));
    wanted.map(|held| describe_for(key, &held)).collect()
}

/// A request holds the sandbox's data, so only a key that may decide about it sees it.
pub(crate) fn describe_for(key: &ApiKeyRow, held: &Held) -> Approval {
    let approval = describe(held);
    Approval { request: approval.request.filter(|_| Right::Policies.is_held_by(key)), ..approval }
}

pub(super) fn describe(held: &Held) -> Approval {
    let HeldRequest { id, sandbox, created_at, expires_at, event, scope, request } = held.request.clone();
    Approval {
        id,
        tenant: held.sandbox.tenant.clone(),
        sandbox: held.sandbox.name.clone(),
        sandbox_id: sandbox,
        policy: held.policy.clone(),
        created_at,
        expires_at,
        protocol: event.protocol,
        by_ceiling: scope.by_ceiling,
        may_allow_host: !scope.is_singled_out,
        host: scope.host,
        port: scope.port,
        method: event.method,
        path: event.path,
        mcp_tools: event.mcp_tools,
        graphql: event.graphql,
        rule: event.rule,
        reason: event.reason.unwrap_or_default(),
        secrets: event.secrets,
        waiting: *held.waiting.lock(),
        request,
    }
}

/// Fetches the whole masked body from the gateway.
pub(crate) async fn body(leader: &Leader, held: &Held) -> Result<Vec<u8>> {
    let (mut parts, mut body) = (held.exchange.lock().await, Vec::new());
    let length = held.request.request.as_ref().map_or(0, |request| request.body_bytes);
    loop {
        // A caller that gave up may have left a part behind.
        while parts.try_recv().is_ok() {}
        send(leader, held, ApprovalCommand::ReadBody { id: held.request.id.clone(), offset: body.len() })
            .await?;
        let (_, part) =
            parts.try_recv().ok().filter(|(offset, _)| *offset == body.len()).ok_or_else(not_waiting)?;
        body.extend(&part);
        if part.len() < BODY_PART_BYTES || body.len() as u64 >= length {
            return Ok(body);
        }
    }
}

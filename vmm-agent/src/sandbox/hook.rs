//! Calls an `external` sandbox's hook: a program, or an HTTP POST signed as in the Standard Webhooks
//! specification.

use anyhow::{Result, bail};
use http::Uri;
use http_body_util::{BodyExt, Limited};
use jiff::Timestamp;
use porthole_config::lifecycle::State;
use porthole_config::sandbox::Hook;
use porthole_runtime::webhook::signed_request;
use porthole_wire::helper::printable;
use porthole_wire::host::Refusal;
use porthole_wire::watch::Definition;
use serde_json::json;

use super::{Sandbox, hook_program};

/// The most of an error response's body to read.
const MAX_REASON_BYTES: usize = 4096;

#[derive(Debug, Clone, Copy)]
pub(super) enum HookAction {
    Pause,
    Hibernate,
    Stop,
    Wake,
}

impl HookAction {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// Returns the sandbox's hook, or a refusal that names the action for which a hook was needed.
pub(super) fn require(hook_action: HookAction, definition: &Definition) -> Result<&Hook, Refusal> {
    let action = hook_action.name();
    let reason = || format!("the sandbox has no hook to {action} it with: set one, or do it and report it");
    definition.spec.hook.as_ref().ok_or_else(|| Refusal::HookFailed(reason()))
}

/// `state` is the guest's state before the action.
pub(super) async fn call(
    sandbox: &Sandbox,
    hook_action: HookAction,
    state: State,
    definition: &Definition,
) -> Result<(), Refusal> {
    let (hook, action) = (require(hook_action, definition)?, hook_action.name());
    let Definition { id, name, labels, .. } = definition;
    let (slot, host) = (sandbox.describe_slot(false).await, sandbox.host.name());
    let message = json!({ "action": action, "id": id, "name": name, "state": state, "labels": labels, "host": host, "slot": slot }).to_string();
    let call = async {
        match hook {
            Hook::Program(program) => {
                hook_program::run(
                    program,
                    &action,
                    &message,
                    &sandbox.guest.folder,
                    &sandbox.host.paths().bundle,
                )
                .await
            }
            Hook::Url(url) => post(sandbox, &url.0, message).await,
        }
    };
    let limit = sandbox.host.hook_timeout;
    let reason = match tokio::time::timeout(limit, call).await {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(error)) => format!("failed: {error:#}"),
        Err(_) => format!("did not finish in {limit:?}"),
    };
    Err(Refusal::HookFailed(format!("the {action} hook {reason}")))
}

async fn post(sandbox: &Sandbox, url: &Uri, message: String) -> Result<()> {
    let now = Timestamp::now();
    let (id, time) = (format!("{}-{}", sandbox.guest.id, now.as_nanosecond()), now.as_second());
    let request = signed_request(url, &sandbox.host.hook_secret()?, &id, time, message)?;

    let client = porthole_runtime::tls::http_client(sandbox.host.roots.client_config());
    let (head, body) = client.request(request).await?.into_parts();
    if !head.status.is_success() {
        let body = Limited::new(body, MAX_REASON_BYTES).collect().await;
        let body = body.map(|body| body.to_bytes()).unwrap_or_default();
        bail!("{}: {}", head.status, printable(&String::from_utf8_lossy(&body)));
    }
    Ok(())
}

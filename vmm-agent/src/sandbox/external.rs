//! The `external` driver: the user's platform runs the guest in a slot that the host sets up, and a hook
//! carries out each state change.
//!
//! The host cannot observe such a guest, so it trusts the record. When in doubt it records the guest as
//! asleep, since waking a guest that is already awake is harmless.

use porthole_config::lifecycle::{Goal, State};
use porthole_config::sandbox::Hook;
use porthole_wire::host::Refusal;
use porthole_wire::watch::Definition;
use rustix::fs::Access;

use super::Sandbox;
use super::hook::{self, HookAction};
use crate::error::{Error, Result};
use crate::helper;
use crate::lifecycle::Action;

pub(super) async fn perform(sandbox: &Sandbox, action: Action, definition: &Definition) -> Result<()> {
    let (was, is_new) = {
        let record = sandbox.record.lock().await;
        (record.status.state, !record.booted)
    };
    let call = async |hook_action, state| {
        hook::call(sandbox, hook_action, state, definition).await.map_err(Error::from)
    };
    match action {
        Action::Quiesce | Action::Migrate(..) => Ok(()),
        Action::Snapshot(_) => {
            Err(Refusal::Conflict("the platform has an external sandbox's memory".into()).into())
        }
        // The first start calls no hook: the platform starts the guest itself once it has the slot's
        // description.
        Action::Start if is_new => {
            if let Some(Hook::Program(program)) = &definition.spec.hook {
                let refuse =
                    |error| Refusal::Conflict(format!("the hook {program:?} cannot be run: {error}"));
                rustix::fs::access(program, Access::EXEC_OK).map_err(refuse)?;
            }
            follow(sandbox, Goal::Running, definition).await
        }
        Action::Follow(goal) => follow(sandbox, goal, definition).await,
        Action::Start | Action::Resume | Action::Restore => {
            set_up_slot(sandbox, definition).await?;
            if let Err(error) = call(HookAction::Wake, was).await {
                if action == Action::Start {
                    // Stop the guest in case it still comes up, since its slot is about to be removed.
                    let _ = call(HookAction::Stop, State::Running).await;
                    sandbox.tear_down().await?;
                }
                return Err(error);
            }
            if let Some(slot) = sandbox.slot().filter(|_| definition.spec.helper && action != Action::Start) {
                // Use a new connection: the platform may have restored a snapshot that predates any kept
                // one.
                helper::set_clock(&slot, None, helper::CLOCK_TIMEOUT).await;
            }
            follow(sandbox, Goal::Running, definition).await
        }
        Action::Pause | Action::Hibernate => {
            let (hook_action, state) = if action == Action::Pause {
                (HookAction::Pause, State::Paused)
            } else {
                (HookAction::Hibernate, State::Hibernated)
            };
            // Fail before the record changes: with no hook to call, the guest's state is not in doubt.
            hook::require(hook_action, definition)?;
            if was == State::Running {
                sandbox.record_ports().await;
            }
            sandbox.update_record(|record| record.status.state = state).await;
            let outcome = call(hook_action, was).await;
            if outcome.is_err() {
                // The hook may have partly succeeded, so undo it with a wake.
                if was == State::Running && call(HookAction::Wake, State::Paused).await.is_err() {
                    return outcome.map_err(|error| Refusal::InDoubt(format!("{error}")).into());
                }
                sandbox.update_record(|record| record.status.state = was).await;
            }
            outcome
        }
        Action::Stop => {
            hook::require(HookAction::Stop, definition)?;
            let in_doubt = if was == State::Running { State::Paused } else { was };
            sandbox.update_record(|record| record.status.state = in_doubt).await;
            call(HookAction::Stop, was).await?;
            follow(sandbox, Goal::Stopped, definition).await
        }
        Action::Delete => {
            if definition.spec.hook.is_some()
                && was != State::Stopped
                && let Err(error) = call(HookAction::Stop, was).await
            {
                tracing::warn!(sandbox = %definition.name, "deleted the sandbox and its slot, though {error}");
            }
            sandbox.erase().await
        }
    }
}

/// Makes the slot and the record match a state that the platform has put the guest in.
async fn follow(sandbox: &Sandbox, goal: Goal, definition: &Definition) -> Result<()> {
    match goal {
        Goal::Running => set_up_slot(sandbox, definition).await?,
        Goal::Paused | Goal::Hibernated => sandbox.host.notifier.quiesce(&sandbox.guest.id).await,
        Goal::Stopped => sandbox.tear_down().await?,
    }
    sandbox.update_record(|record| record.status.state = goal.into()).await;
    Ok(())
}

pub(crate) async fn set_up_slot(sandbox: &Sandbox, definition: &Definition) -> Result<()> {
    if sandbox.slot().is_some() {
        return Ok(());
    }
    let set_up = async {
        sandbox.set_booted(true).await?;
        let slot = sandbox.create_slot().await?;
        let link = definition.spec.link.clone().unwrap_or_default();
        match link.veth {
            true => Ok::<_, Error>(slot.add_pinned_veth(&sandbox.container_namespace()).await?),
            false => Ok(slot.add_tap(link.tap_owner).await.map(drop)?),
        }
    };
    let outcome = set_up.await;
    if outcome.is_err() {
        sandbox.tear_down().await?;
    }
    outcome
}

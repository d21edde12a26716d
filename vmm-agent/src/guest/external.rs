//! The `external` driver: the platform runs the guest, in a slot that is wired here, and hooks do the rest.
//!
//! Nothing here can see what state the guest is in, so the record says. It errs towards sleep, since
//! waking what is awake is harmless.

use std::path::PathBuf;

use anyhow::Result;
use porthole_config::lifecycle::{Goal, State};
use porthole_config::link::SlotInfo;
use porthole_config::sandbox::Hook;
use porthole_netd::{GUEST_DEVICE, Slot};
use porthole_wire::host::Refusal;
use porthole_wire::watch::Definition;
use rustix::fs::Access;

use super::hook::{self, Order};
use super::{Guest, hook_program};
use crate::helper;
use crate::lifecycle::Action;
use crate::record::Record;

impl Guest {
    pub(crate) async fn describe_slot(&self, with_bundle: bool) -> SlotInfo {
        let definition = self.definition().await;
        let link = definition.spec.link.clone().unwrap_or_default();
        SlotInfo {
            netns: if link.veth { self.containers_namespace() } else { self.slot_path() },
            tap: (!link.veth).then_some(link.tap),
            veth: link.veth.then(|| GUEST_DEVICE.into()),
            mac: link.mac,
            address: link.address,
            prefix: link.prefix,
            gateway: link.gateway,
            gateway_mac: link.gateway_mac,
            bundle: with_bundle.then(|| self.site.bundle().ok()).flatten().map(|trust| trust.bundle),
            env: helper::environment(&definition),
        }
    }

    /// Never the slot's own: there a container could see and change the firewall.
    pub(super) fn containers_namespace(&self) -> PathBuf {
        self.slot_path().with_extension("container")
    }

    pub(super) async fn adopt_external(
        &self,
        Record { definition, booted, status, .. }: &Record,
    ) -> Result<State> {
        hook_program::kill_orphan(&self.folder);
        if *booted
            && let Some(slot) =
                Slot::adopt(&self.slot_path(), definition.spec.link.as_ref(), &definition.openings)?
        {
            self.announce(slot).await;
            // A wake that was cut short left a slot, in which the guest may be running.
            return Ok(if matches!(status.state, State::Stopped | State::Failed) {
                State::Paused
            } else {
                status.state
            });
        }
        self.clear().await?;
        Ok(if status.state == State::Hibernated { State::Hibernated } else { State::Stopped })
    }

    pub(super) async fn perform_by_hook(&self, action: Action, definition: &Definition) -> Result<()> {
        let (was, is_new) = {
            let record = self.record.lock().await;
            (record.status.state, !record.booted)
        };
        let call = async |order, state| self.call_hook(order, state, definition).await;
        match action {
            Action::Quiesce | Action::Travel(..) => Ok(()),
            Action::Snapshot(_) => {
                Err(Refusal::Conflict("the platform has an external sandbox's memory".into()).into())
            }
            // The platform starts the first guest unasked, once it has been told the slot.
            Action::Start if is_new => {
                if let Some(Hook::Program(program)) = &definition.spec.hook {
                    let unfit =
                        |error| Refusal::Conflict(format!("the hook {program:?} cannot be run: {error}"));
                    rustix::fs::access(program, Access::EXEC_OK).map_err(unfit)?;
                }
                self.follow(Goal::Running, definition).await
            }
            Action::Follow(goal) => self.follow(goal, definition).await,
            Action::Start | Action::Resume | Action::Restore => {
                self.wire_for_platform(definition).await?;
                if let Err(error) = call(Order::Wake, was).await {
                    if action == Action::Start {
                        // A guest that came up late would be left in a namespace that leads nowhere.
                        let _ = call(Order::Stop, State::Running).await;
                        self.clear().await?;
                    }
                    return Err(error);
                }
                if let Some(slot) = self.slot().filter(|_| definition.spec.helper && action != Action::Start)
                {
                    // The platform may have gone back to an older snapshot, which knows no later connection.
                    helper::set_clock(&slot, None, helper::CLOCK_TIMEOUT).await;
                }
                self.follow(Goal::Running, definition).await
            }
            Action::Pause | Action::Hibernate => {
                let (order, state) = if action == Action::Pause {
                    (Order::Pause, State::Paused)
                } else {
                    (Order::Hibernate, State::Hibernated)
                };
                // Nothing has been tried, so the state is not in doubt.
                hook::require(order, definition)?;
                if was == State::Running {
                    self.note_ports().await;
                }
                self.amend(|record| record.status.state = state).await;
                let outcome = call(order, was).await;
                if outcome.is_err() {
                    // It may have got half way.
                    if was == State::Running && call(Order::Wake, State::Paused).await.is_err() {
                        return outcome.map_err(|error| Refusal::InDoubt(format!("{error:#}")).into());
                    }
                    self.amend(|record| record.status.state = was).await;
                }
                outcome
            }
            Action::Stop => {
                hook::require(Order::Stop, definition)?;
                let in_doubt = if was == State::Running { State::Paused } else { was };
                self.amend(|record| record.status.state = in_doubt).await;
                call(Order::Stop, was).await?;
                self.follow(Goal::Stopped, definition).await
            }
            Action::Delete => {
                if definition.spec.hook.is_some()
                    && was != State::Stopped
                    && let Err(error) = call(Order::Stop, was).await
                {
                    tracing::warn!(sandbox = %definition.name, "it is deleted and cut off, though {error:#}");
                }
                self.erase().await
            }
        }
    }

    async fn follow(&self, goal: Goal, definition: &Definition) -> Result<()> {
        match goal {
            Goal::Running => self.wire_for_platform(definition).await?,
            Goal::Paused | Goal::Hibernated => self.site.audience.quiesce(&self.id).await,
            Goal::Stopped => self.clear().await?,
        }
        self.amend(|record| record.status.state = goal.into()).await;
        Ok(())
    }

    pub(super) async fn wire_for_platform(&self, definition: &Definition) -> Result<()> {
        if self.slot().is_some() {
            return Ok(());
        }
        let wire = async {
            self.set_booted(true).await?;
            let slot = self.wire().await?;
            let link = definition.spec.link.clone().unwrap_or_default();
            match link.veth {
                true => anyhow::Ok(slot.add_pinned_veth(&self.containers_namespace()).await?),
                false => Ok(slot.add_tap(link.tap_owner).await.map(drop)?),
            }
        };
        let wired = wire.await;
        if wired.is_err() {
            self.clear().await?;
        }
        wired
    }
}

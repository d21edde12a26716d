//! A sandbox's lifecycle as a pure state machine: it takes events and the time, and returns effects.
//!
//! Commands run in arrival order, and wait for any transition in progress. Timers fire only when no command
//! is queued.

mod idleness;

use std::collections::VecDeque;
use std::time::Duration;

use jiff::Timestamp;
use porthole_config::lifecycle::{ActivityKind, Cause, Goal, State, Status};
use porthole_config::{Name, SnapshotId};
use porthole_wire::host::{ActivityKinds, Refusal};
use porthole_wire::migration::MigrationId;

use self::idleness::Timer;
pub(crate) use self::idleness::{Idleness, Rules};

/// How long after a start a dial waits for a closed port, since the server may still be starting.
const PORT_WAIT_AFTER_START: Duration = Duration::from_secs(5);
/// The wait for a closed port when a visitor caused the start, and would rather wait than reload the page.
const PORT_WAIT_AFTER_COLD_WAKE: Duration = Duration::from_secs(30);
/// The wait for a closed port after a visitor woke a paused or hibernated guest, whose servers are running already.
const PORT_WAIT_AFTER_WAKE: Duration = Duration::from_secs(2);
/// A guest that has migrated may have been started afresh.
const PORT_WAIT_AFTER_MIGRATION: Duration = Duration::from_secs(10);
/// Timers wait this long after adoption, for the roles and the CPU sampler to report use that the host
/// missed.
const GRACE_AFTER_ADOPTION: Duration = Duration::from_millis(1250);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(30);
/// A guest that reboots itself more often than this within the window is not started again.
const MAX_REBOOTS: usize = 10;
const REBOOT_WINDOW: Duration = Duration::from_secs(600);
const EXPIRY_REPORT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Command {
    Reach(Goal),
    /// Run the sandbox, for a request that has passed its access check.
    Wake,
    /// Like `Wake`, for data on an open connection. Never starts a stopped guest, which has lost the
    /// connection.
    WakeForData,
    /// Record that the platform has put its `external` guest in this state.
    Follow(Goal),
    Snapshot(SnapshotId),
    Migrate(MigrationId),
    Delete,
}

/// Work for the actor to execute. Only one action runs at a time.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Action {
    Start,
    /// Have the roles report all use so far, and wake the sandbox before any further use.
    Quiesce,
    Pause,
    Resume,
    Hibernate,
    Restore,
    Follow(Goal),
    Snapshot(SnapshotId),
    /// Carries the status from before the migration. Runs until control decides, and fails if the sandbox has
    /// left.
    Migrate(MigrationId, Status),
    Stop,
    Delete,
}

/// `T` is the caller's reply channel.
#[derive(Debug)]
pub(crate) enum Event<T> {
    Command(Command, T),
    /// Takes or renews a lease, or releases it if `expires_at` is `None`.
    Lease {
        name: Name,
        by_guest: bool,
        expires_at: Option<Timestamp>,
        reply_to: T,
    },
    RulesChanged(Rules),
    /// The running action has ended. A failed action has rolled itself back.
    Finished(Result<(), Refusal>),
    /// A migration has ended with the sandbox on this host, in this status. A destination also gets its
    /// idleness.
    Migrated(Status, Option<Box<Idleness>>),
    Exited(Exit),
    /// Checks the timers.
    Tick,
}

/// How a guest has ended by itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Exit {
    Reboot,
    PowerOff,
    /// With the reason that the guest's kernel gave.
    Panic(String),
    /// The guest's last process has exited for no known reason.
    Crash,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Effect<T> {
    /// Report this status, which the sandbox reached and immediately left because another action started.
    Reached(Status),
    Perform(Action),
    Reply(T, Result<(), Refusal>),
    /// Ask control to delete the sandbox.
    Expire(Cause),
}

/// A copy of the state machine's state, for other tasks to read.
#[derive(Debug, Clone)]
pub(crate) struct View {
    pub(crate) status: Status,
    pub(crate) idleness: Idleness,
    /// The time until which a dial should wait for a closed port to open.
    pub(crate) port_deadline: Option<Timestamp>,
    pub(crate) next_deadline: Option<Timestamp>,
}

#[derive(Debug)]
pub(crate) struct Lifecycle<T> {
    status: Status,
    idleness: Idleness,
    queue: VecDeque<(Command, T)>,
    in_flight: Option<InFlight>,
    is_deleted: bool,
    port_deadline: Option<Timestamp>,
    /// When the guest rebooted itself, within [`REBOOT_WINDOW`].
    reboots: Vec<Timestamp>,
}

/// The running action.
#[derive(Debug)]
struct InFlight {
    action: Action,
    trigger: Trigger,
    before: Status,
}

#[derive(Debug)]
enum Trigger {
    /// The command at the front of the queue.
    Command,
    Timer(Timer),
    Exit(Exit),
    /// The start that follows a guest's own reboot.
    Reboot,
}

impl<T> Lifecycle<T> {
    pub(crate) fn new(status: Status, mut idleness: Idleness, now: Timestamp) -> Self {
        if status.state == State::Running {
            Timer::ALL.into_iter().for_each(|timer| idleness.postpone(timer, now + GRACE_AFTER_ADOPTION));
        }
        let queue = VecDeque::new();
        Self {
            status,
            idleness,
            queue,
            in_flight: None,
            is_deleted: false,
            port_deadline: None,
            reboots: Vec::new(),
        }
    }

    pub(crate) fn view(&self) -> View {
        View {
            status: self.status.clone(),
            idleness: self.idleness.clone(),
            port_deadline: self.port_deadline,
            next_deadline: self.next_deadline(),
        }
    }

    pub(crate) fn status(&self) -> &Status {
        &self.status
    }

    pub(crate) fn idleness(&self) -> &Idleness {
        &self.idleness
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.is_deleted
    }

    /// When an [`Event::Tick`] is next needed.
    pub(crate) fn next_deadline(&self) -> Option<Timestamp> {
        let deadlines = self.idleness.deadlines(self.status.state).map(|(time, _)| time);
        deadlines.min().filter(|_| self.in_flight.is_none() && !self.is_deleted)
    }

    /// Takes over what only the driver knows about a start.
    pub(crate) fn note_launch(&mut self, Status { limits, accelerator, .. }: Status) {
        (self.status.limits, self.status.accelerator) = (limits, accelerator);
    }

    /// Recording a use only delays timers, so it has no effects. A use that may not wake the sandbox is
    /// ignored.
    pub(crate) fn record_activity(&mut self, activity: ActivityKinds, now: Timestamp) {
        let is_refused =
            !matches!(self.status.state, State::Running | State::Pausing) && self.may_wake().is_err();
        activity.iter().filter(|_| !is_refused).for_each(|kind| self.idleness.record_activity(kind, now));
    }

    pub(crate) fn handle(&mut self, event: Event<T>, now: Timestamp) -> Vec<Effect<T>> {
        let (mut effects, mut is_quiesced, mut must_restart) = (Vec::new(), false, false);
        let origin = self.in_flight.as_ref().map(|in_flight| in_flight.before.state);
        match event {
            Event::Command(command, reply_to) => self.queue.push_back((command, reply_to)),
            Event::Lease { name, by_guest, expires_at, reply_to } => {
                effects.push(Effect::Reply(reply_to, self.idleness.lease(name, by_guest, expires_at, now)));
            }
            Event::RulesChanged(rules) => {
                // Clear the last failure, which may concern a timer that the new rules remove.
                let has_changed = rules != *self.idleness.rules();
                self.status.failure.take_if(|_| has_changed && self.status.state != State::Failed);
                self.idleness.set_rules(rules, now);
            }
            Event::Finished(outcome) => match (self.in_flight.take(), outcome) {
                (Some(InFlight { trigger: Trigger::Exit(exit), .. }), _) => {
                    must_restart = self.on_exit(exit, now)
                }
                (Some(in_flight), Ok(())) => {
                    is_quiesced = in_flight.action == Action::Quiesce;
                    self.on_success(in_flight, now, &mut effects);
                }
                (Some(in_flight), Err(refusal)) => self.on_failure(in_flight, &refusal, now, &mut effects),
                (None, _) => {}
            },
            Event::Migrated(status, idleness) => {
                (self.in_flight, self.status) = (None, status);
                if let Some(idleness) = idleness {
                    (self.idleness, self.port_deadline) = (*idleness, Some(now + PORT_WAIT_AFTER_MIGRATION));
                }
                self.reply_to_first(Ok(()), &mut effects);
            }
            Event::Exited(exit) if self.in_flight.is_none() => {
                effects.push(self.begin(Action::Stop, Trigger::Exit(exit)))
            }
            Event::Exited(_) | Event::Tick => {}
        }
        let has_changed =
            self.in_flight.is_none() && origin.is_some_and(|origin| origin != self.status.state);
        let reached = has_changed.then(|| self.status.clone());
        effects.extend(must_restart.then(|| self.begin(Action::Start, Trigger::Reboot)));
        self.run_queue(now, &mut effects);
        self.run_timers(is_quiesced, now, &mut effects);
        if let Some(reached) = reached.filter(|_| self.in_flight.is_some()) {
            effects.insert(0, Effect::Reached(reached));
        }
        effects
    }

    fn run_queue(&mut self, now: Timestamp, effects: &mut Vec<Effect<T>>) {
        while let (None, Some((command, _))) = (&self.in_flight, self.queue.front()) {
            let reply = match self.next_action(command) {
                Ok(Some(action)) => return effects.push(self.begin(action, Trigger::Command)),
                outcome => outcome.map(drop),
            };
            if reply.is_ok()
                && matches!(command, Command::Wake | Command::WakeForData | Command::Reach(Goal::Running))
            {
                self.idleness.touch(now);
            }
            self.reply_to_first(reply, effects);
        }
    }

    /// Returns `None` if the command is already satisfied.
    fn next_action(&self, command: &Command) -> Result<Option<Action>, Refusal> {
        use State::*;

        let state = self.status.state;
        let goal = match command {
            Command::Delete => return Ok((!self.is_deleted).then_some(Action::Delete)),
            _ if self.is_deleted => return Err(Refusal::NoSandbox),
            Command::Wake | Command::WakeForData if state == Running => Goal::Running,
            Command::WakeForData if matches!(state, Stopped | Failed) => return Err(Refusal::Asleep),
            Command::Wake | Command::WakeForData => self.may_wake().map(|()| Goal::Running)?,
            Command::Reach(goal) => *goal,
            Command::Migrate(migration_id) => {
                return Ok(Some(Action::Migrate(migration_id.clone(), self.status.clone())));
            }
            Command::Follow(goal) => {
                return Ok((state != State::from(*goal)).then_some(Action::Follow(*goal)));
            }
            Command::Snapshot(id) => match state {
                Running | Paused => return Ok(Some(Action::Snapshot(id.clone()))),
                Hibernated => Goal::Running,
                _ => {
                    let reason = format!("a {state} sandbox has no memory to copy: start it first");
                    return Err(Refusal::Conflict(reason));
                }
            },
        };
        Ok(Some(match (state, goal) {
            (Running, Goal::Running) | (Paused, Goal::Paused) => return Ok(None),
            (Hibernated, Goal::Hibernated) | (Stopped, Goal::Stopped) => return Ok(None),
            (_, Goal::Stopped) => Action::Stop,
            (Paused, Goal::Running) => Action::Resume,
            (Hibernated, Goal::Running) => Action::Restore,
            (_, Goal::Running) => Action::Start,
            (Running, Goal::Paused) => Action::Pause,
            (Running | Paused, Goal::Hibernated) => Action::Hibernate,
            _ => return Err(Refusal::Conflict(format!("a {state} sandbox cannot be {goal}"))),
        }))
    }

    fn may_wake(&self) -> Result<(), Refusal> {
        match self.idleness.rules() {
            Rules { is_quarantined: true, .. } => Err(Refusal::Quarantined),
            Rules { sleep, .. } if !sleep.wake => Err(Refusal::WakeDisabled),
            _ => Ok(()),
        }
    }

    /// An idle guest that is running is always paused first, and only if it is still idle after the roles
    /// quiesce.
    fn run_timers(&mut self, is_quiesced: bool, now: Timestamp, effects: &mut Vec<Effect<T>>) {
        while self.in_flight.is_none()
            && !self.is_deleted
            && let Some(timer) = self.idleness.due(self.status.state, now)
        {
            let must_pause_first = timer != Timer::Lifetime && self.status.state == State::Running;
            let action = match timer {
                _ if must_pause_first && is_quiesced => Action::Pause,
                _ if must_pause_first => Action::Quiesce,
                Timer::Pause | Timer::Hibernate => Action::Hibernate,
                Timer::Stop => Action::Stop,
                Timer::Delete | Timer::Lifetime => {
                    let cause = if timer == Timer::Delete { Cause::Idleness } else { Cause::Lifetime };
                    effects.push(Effect::Expire(cause));
                    self.idleness.postpone(timer, now + EXPIRY_REPORT_INTERVAL);
                    continue;
                }
            };
            effects.push(self.begin(action, Trigger::Timer(timer)));
        }
    }

    fn begin(&mut self, action: Action, trigger: Trigger) -> Effect<T> {
        let state = match action {
            Action::Start => State::Starting,
            Action::Quiesce | Action::Pause | Action::Follow(Goal::Paused) => State::Pausing,
            Action::Resume | Action::Follow(Goal::Running) => State::Resuming,
            Action::Hibernate | Action::Follow(Goal::Hibernated) => State::Hibernating,
            Action::Restore => State::Restoring,
            Action::Snapshot(_) => State::Snapshotting,
            Action::Migrate(..) => State::Moving,
            Action::Stop | Action::Follow(Goal::Stopped) => State::Stopping,
            Action::Delete => State::Deleting,
        };
        let cause = match (&trigger, self.queue.front()) {
            (Trigger::Command, Some((Command::Wake | Command::WakeForData, _))) => Cause::Traffic,
            (Trigger::Command, Some((Command::Follow(_), _))) => Cause::Platform,
            (Trigger::Command, _) => Cause::ApiCall,
            (Trigger::Timer(_), _) => Cause::Idleness,
            (Trigger::Exit(_) | Trigger::Reboot, _) => Cause::Crash,
        };
        let during = Status { state, cause, failure: None, ..self.status.clone() };
        let before = std::mem::replace(&mut self.status, during);
        self.in_flight = Some(InFlight { action: action.clone(), trigger, before });
        Effect::Perform(action)
    }

    /// Settles the state of a guest that has ended by itself. Returns whether to start the guest again.
    fn on_exit(&mut self, exit: Exit, now: Timestamp) -> bool {
        let is_reboot = exit == Exit::Reboot;
        self.reboots.retain(|time| now < *time + REBOOT_WINDOW);
        self.reboots.extend(is_reboot.then_some(now));
        self.status.failure = match exit {
            Exit::Reboot if self.reboots.len() > MAX_REBOOTS => Some(format!(
                "the guest rebooted more than {MAX_REBOOTS} times in {} minutes",
                REBOOT_WINDOW.as_secs() / 60
            )),
            Exit::Reboot | Exit::PowerOff => None,
            Exit::Panic(reason) => Some(format!("the guest's kernel panicked: {reason}")),
            Exit::Crash => Some("the sandbox ended by itself: it crashed or was killed".into()),
        };
        self.status.state = if self.status.failure.is_some() { State::Failed } else { State::Stopped };
        is_reboot && self.status.failure.is_none() && !self.idleness.rules().is_quarantined
    }

    fn on_success(&mut self, in_flight: InFlight, now: Timestamp, effects: &mut Vec<Effect<T>>) {
        let InFlight { action, before, .. } = in_flight;
        self.is_deleted = action == Action::Delete;
        match action {
            Action::Start | Action::Resume | Action::Restore | Action::Follow(Goal::Running) => {
                let by_traffic = self.status.cause == Cause::Traffic;
                let wait = match (action, by_traffic) {
                    (Action::Start, true) => Some(PORT_WAIT_AFTER_COLD_WAKE),
                    (Action::Start | Action::Follow(_), false) => Some(PORT_WAIT_AFTER_START),
                    _ => by_traffic.then_some(PORT_WAIT_AFTER_WAKE),
                };
                self.port_deadline = self.port_deadline.max(wait.map(|wait| now + wait));
                self.status.wakes += u64::from(by_traffic);
                self.status.state = State::Running;
                self.idleness.record_activity(ActivityKind::Start, now);
            }
            Action::Quiesce => self.status = before,
            Action::Snapshot(_) | Action::Migrate(..) => {
                self.status = before;
                self.reply_to_first(Ok(()), effects);
            }
            Action::Follow(goal) => self.status.state = goal.into(),
            Action::Pause => self.status.state = State::Paused,
            Action::Hibernate => self.status.state = State::Hibernated,
            Action::Stop | Action::Delete => (self.status.state, self.port_deadline) = (State::Stopped, None),
        }
    }

    fn on_failure(
        &mut self,
        in_flight: InFlight,
        refusal: &Refusal,
        now: Timestamp,
        effects: &mut Vec<Effect<T>>,
    ) {
        let InFlight { action, trigger, before } = in_flight;
        let keeps_its_memory = action == Action::Stop && before.state == State::Hibernated;
        // A sandbox that has migrated away must never run here again, even if its files could not be removed.
        self.is_deleted |= matches!(action, Action::Migrate(..));
        let has_ended = matches!(action, Action::Start | Action::Stop | Action::Migrate(..) | Action::Delete)
            && !keeps_its_memory;
        if has_ended && !matches!(refusal, Refusal::OutOfMemory(_) | Refusal::HookFailed(_)) {
            self.status.state = State::Failed;
        } else if let Refusal::InDoubt(_) = refusal {
            // Assume paused, since waking a guest that is already awake is harmless.
            self.status.state = State::Paused;
        } else {
            self.status = before;
        }
        self.status.failure = Some(refusal.to_string());
        match trigger {
            Trigger::Timer(timer) => return self.idleness.postpone(timer, now + RETRY_AFTER_FAILURE),
            Trigger::Command => self.reply_to_first(Err(refusal.clone()), effects),
            Trigger::Exit(_) | Trigger::Reboot => {}
        }
        // Fail all queued wakes together, rather than retrying once for each waiting visitor.
        if matches!(action, Action::Start | Action::Resume | Action::Restore) {
            for (command, reply_to) in std::mem::take(&mut self.queue) {
                match command {
                    Command::Wake | Command::WakeForData => {
                        effects.push(Effect::Reply(reply_to, Err(refusal.clone())))
                    }
                    command => self.queue.push_back((command, reply_to)),
                }
            }
        }
    }

    fn reply_to_first(&mut self, reply: Result<(), Refusal>, effects: &mut Vec<Effect<T>>) {
        effects.extend(self.queue.pop_front().map(|(_, reply_to)| Effect::Reply(reply_to, reply)));
    }
}

#[cfg(test)]
mod model;
#[cfg(test)]
mod tests;

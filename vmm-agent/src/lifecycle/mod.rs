//! A sandbox's lifecycle as a pure state machine. It is handed events and the time, and says what to do.
//!
//! Asks are served in the order that they came, and one that arrives during a transition waits for it.
//! Timers act only when nobody asks for anything.

mod idleness;

use std::collections::VecDeque;
use std::time::Duration;

use jiff::Timestamp;
use porthole_config::lifecycle::{Cause, Goal, Limits, State, Status, Use};
use porthole_config::{Name, SnapshotId};
use porthole_wire::host::{Refusal, Uses};
use porthole_wire::migration::MigrationId;

use self::idleness::Timer;
pub(crate) use self::idleness::{Idleness, Rules};

/// How long a closed port is taken for a server that is still coming up.
const TIMEOUT_AFTER_START: Duration = Duration::from_secs(5);
/// The same where a visitor caused the start, and would rather wait than reload.
const TIMEOUT_AFTER_COLD_WAKE: Duration = Duration::from_secs(30);
const TIMEOUT_AFTER_WAKE: Duration = Duration::from_secs(10);
/// For the roles and the CPU's meter to say what went on while no host was there.
const GRACE_AFTER_ADOPTION: Duration = Duration::from_millis(1250);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(30);
const REPEAT_EXPIRY: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Ask {
    Reach(Goal),
    /// Traffic that has passed its check needs the sandbox running.
    Wake,
    /// The same for data on a connection, which a guest that has ended no longer has.
    Rouse,
    /// The platform has brought its guest there by itself.
    Follow(Goal),
    Snapshot(SnapshotId),
    Travel(MigrationId),
    Delete,
}

/// Work for a driver. One is under way at a time.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Action {
    Start,
    /// Has the roles report every use so far, and wake the sandbox for any that follows.
    Quiesce,
    Pause,
    Resume,
    Hibernate,
    Restore,
    Follow(Goal),
    Snapshot(SnapshotId),
    /// From this status. It lasts until control has decided, and fails if the sandbox has left.
    Travel(MigrationId, Status),
    Stop,
    Delete,
}

/// `T` is whatever the caller needs to deliver an answer.
#[derive(Debug)]
pub(crate) enum Event<T> {
    Asked(Ask, T),
    /// Without an expiry, the lease is given up.
    Leased {
        name: Name,
        by_guest: bool,
        expires_at: Option<Timestamp>,
        asker: T,
    },
    Ruled(Rules),
    /// The action under way has ended. One that failed has undone itself.
    Finished(Result<(), Refusal>),
    /// A transit has ended with the sandbox here, like this. One that has arrived brings its idleness.
    Travelled(Status, Option<Box<Idleness>>),
    /// The guest's last process has gone, though nobody asked.
    Vanished,
    /// Only time has passed.
    Tick,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Effect<T> {
    /// The sandbox has reached this status, and the next action has left it at once.
    Passed(Status),
    Perform(Action),
    Answer(T, Result<(), Refusal>),
    /// Has control delete the sandbox.
    Expire(Cause),
}

#[derive(Debug)]
pub(crate) struct Lifecycle<T> {
    status: Status,
    idleness: Idleness,
    waiting: VecDeque<(Ask, T)>,
    work: Option<Work>,
    is_deleted: bool,
    patient_until: Option<Timestamp>,
}

#[derive(Debug)]
struct Work {
    action: Action,
    motive: Motive,
    before: Status,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Motive {
    /// The first of those that wait.
    Ask,
    Timer(Timer),
    Crash,
}

impl<T> Lifecycle<T> {
    pub(crate) fn new(status: Status, mut idleness: Idleness, now: Timestamp) -> Self {
        if status.state == State::Running {
            Timer::ALL.into_iter().for_each(|timer| idleness.postpone(timer, now + GRACE_AFTER_ADOPTION));
        }
        Self {
            status,
            idleness,
            waiting: VecDeque::new(),
            work: None,
            is_deleted: false,
            patient_until: None,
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

    /// Until when a dial should wait for a closed port to open.
    pub(crate) fn patient_until(&self) -> Option<Timestamp> {
        self.patient_until
    }

    /// When an [`Event::Tick`] is next needed.
    pub(crate) fn alarm(&self) -> Option<Timestamp> {
        let deadlines = self.idleness.deadlines(self.status.state).map(|(time, _)| time);
        deadlines.min().filter(|_| self.work.is_none() && !self.is_deleted)
    }

    pub(crate) fn set_limits(&mut self, limits: Option<Limits>) {
        self.status.limits = limits;
    }

    /// A use never has an effect by itself: it only puts timers off.
    pub(crate) fn note(&mut self, uses: Uses, now: Timestamp) {
        let is_turned_away =
            !matches!(self.status.state, State::Running | State::Pausing) && self.may_wake().is_err();
        uses.iter().filter(|_| !is_turned_away).for_each(|kind| self.idleness.note(kind, now));
    }

    pub(crate) fn handle(&mut self, event: Event<T>, now: Timestamp) -> Vec<Effect<T>> {
        let (mut effects, mut is_quiet) = (Vec::new(), false);
        let origin = self.work.as_ref().map(|work| work.before.state);
        match event {
            Event::Asked(ask, asker) => self.waiting.push_back((ask, asker)),
            Event::Leased { name, by_guest, expires_at, asker } => {
                effects.push(Effect::Answer(asker, self.idleness.lease(name, by_guest, expires_at, now)));
            }
            Event::Ruled(rules) => {
                // It may have been about a timer that is no more.
                self.status
                    .failure
                    .take_if(|_| self.status.state != State::Failed && rules != *self.idleness.rules());
                self.idleness.obey(rules, now);
            }
            Event::Finished(outcome) => match (self.work.take(), outcome) {
                (Some(Work { motive: Motive::Crash, .. }), _) => {
                    self.status.state = State::Failed;
                    self.status.failure =
                        Some("the sandbox ended by itself: it crashed, was killed or powered off".into());
                }
                (Some(work), Ok(())) => {
                    is_quiet = work.action == Action::Quiesce;
                    self.arrive(work, now, &mut effects);
                }
                (Some(work), Err(refusal)) => self.fall_back(work, &refusal, now, &mut effects),
                (None, _) => {}
            },
            Event::Travelled(status, idleness) => {
                (self.work, self.status) = (None, status);
                if let Some(idleness) = idleness {
                    (self.idleness, self.patient_until) = (*idleness, Some(now + TIMEOUT_AFTER_WAKE));
                }
                self.answer_first(Ok(()), &mut effects);
            }
            Event::Vanished if self.work.is_none() => effects.push(self.begin(Action::Stop, Motive::Crash)),
            Event::Vanished | Event::Tick => {}
        }
        let has_changed = self.work.is_none() && origin.is_some_and(|origin| origin != self.status.state);
        let reached = has_changed.then(|| self.status.clone());
        self.serve_waiting(now, &mut effects);
        self.obey_timers(is_quiet, now, &mut effects);
        if let Some(reached) = reached.filter(|_| self.work.is_some()) {
            effects.insert(0, Effect::Passed(reached));
        }
        effects
    }

    fn serve_waiting(&mut self, now: Timestamp, effects: &mut Vec<Effect<T>>) {
        while let (None, Some((ask, _))) = (&self.work, self.waiting.front()) {
            let answer = match self.step_towards(ask) {
                Ok(Some(action)) => return effects.push(self.begin(action, Motive::Ask)),
                outcome => outcome.map(drop),
            };
            if answer.is_ok() && matches!(ask, Ask::Wake | Ask::Rouse | Ask::Reach(Goal::Running)) {
                self.idleness.touch(now);
            }
            self.answer_first(answer, effects);
        }
    }

    /// `None` where there is nothing left to do.
    fn step_towards(&self, ask: &Ask) -> Result<Option<Action>, Refusal> {
        use State::*;

        let state = self.status.state;
        let goal = match ask {
            Ask::Delete => return Ok((!self.is_deleted).then_some(Action::Delete)),
            _ if self.is_deleted => return Err(Refusal::NoSandbox),
            Ask::Wake | Ask::Rouse if state == Running => Goal::Running,
            Ask::Rouse if matches!(state, Stopped | Failed) => return Err(Refusal::Asleep),
            Ask::Wake | Ask::Rouse => self.may_wake().map(|()| Goal::Running)?,
            Ask::Reach(goal) => *goal,
            Ask::Travel(migration_id) => {
                return Ok(Some(Action::Travel(migration_id.clone(), self.status.clone())));
            }
            Ask::Follow(goal) => return Ok((state != State::from(*goal)).then_some(Action::Follow(*goal))),
            Ask::Snapshot(id) => match state {
                Running | Paused => return Ok(Some(Action::Snapshot(id.clone()))),
                Hibernated => Goal::Running,
                _ => {
                    return Err(Refusal::Conflict(format!(
                        "a {state} sandbox has no memory to copy: start it first"
                    )));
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

    /// Idleness always goes by way of a pause, and pauses only what is still idle once the roles are quiet.
    fn obey_timers(&mut self, is_quiet: bool, now: Timestamp, effects: &mut Vec<Effect<T>>) {
        while self.work.is_none()
            && !self.is_deleted
            && let Some(timer) = self.idleness.due(self.status.state, now)
        {
            let action = match timer {
                _ if timer != Timer::Lifetime && self.status.state == State::Running => {
                    if is_quiet {
                        Action::Pause
                    } else {
                        Action::Quiesce
                    }
                }
                Timer::Pause | Timer::Hibernate => Action::Hibernate,
                Timer::Stop => Action::Stop,
                Timer::Delete | Timer::Lifetime => {
                    effects.push(Effect::Expire(if timer == Timer::Delete {
                        Cause::Idleness
                    } else {
                        Cause::Lifetime
                    }));
                    self.idleness.postpone(timer, now + REPEAT_EXPIRY);
                    continue;
                }
            };
            effects.push(self.begin(action, Motive::Timer(timer)));
        }
    }

    fn begin(&mut self, action: Action, motive: Motive) -> Effect<T> {
        let state = match action {
            Action::Start => State::Starting,
            Action::Quiesce | Action::Pause | Action::Follow(Goal::Paused) => State::Pausing,
            Action::Resume | Action::Follow(Goal::Running) => State::Resuming,
            Action::Hibernate | Action::Follow(Goal::Hibernated) => State::Hibernating,
            Action::Restore => State::Restoring,
            Action::Snapshot(_) => State::Snapshotting,
            Action::Travel(..) => State::Moving,
            Action::Stop | Action::Follow(Goal::Stopped) => State::Stopping,
            Action::Delete => State::Deleting,
        };
        let cause = match (motive, self.waiting.front()) {
            (Motive::Ask, Some((Ask::Wake | Ask::Rouse, _))) => Cause::Traffic,
            (Motive::Ask, Some((Ask::Follow(_), _))) => Cause::Platform,
            (Motive::Ask, _) => Cause::Order,
            (Motive::Timer(_), _) => Cause::Idleness,
            (Motive::Crash, _) => Cause::Crash,
        };
        let during = Status { state, cause, failure: None, ..self.status };
        self.work = Some(Work {
            action: action.clone(),
            motive,
            before: std::mem::replace(&mut self.status, during),
        });
        Effect::Perform(action)
    }

    fn arrive(&mut self, Work { action, before, .. }: Work, now: Timestamp, effects: &mut Vec<Effect<T>>) {
        self.is_deleted = action == Action::Delete;
        match action {
            Action::Start | Action::Resume | Action::Restore | Action::Follow(Goal::Running) => {
                let by_traffic = self.status.cause == Cause::Traffic;
                let time_limit = match (action, by_traffic) {
                    (Action::Start, true) => Some(TIMEOUT_AFTER_COLD_WAKE),
                    (Action::Start | Action::Follow(_), false) => Some(TIMEOUT_AFTER_START),
                    _ => by_traffic.then_some(TIMEOUT_AFTER_WAKE),
                };
                self.patient_until = self.patient_until.max(time_limit.map(|time_limit| now + time_limit));
                self.status.wakes += u64::from(by_traffic);
                self.status.state = State::Running;
                self.idleness.note(Use::Start, now);
            }
            Action::Quiesce => self.status = before,
            Action::Snapshot(_) | Action::Travel(..) => {
                self.status = before;
                self.answer_first(Ok(()), effects);
            }
            Action::Follow(goal) => self.status.state = goal.into(),
            Action::Pause => self.status.state = State::Paused,
            Action::Hibernate => self.status.state = State::Hibernated,
            Action::Stop | Action::Delete => (self.status.state, self.patient_until) = (State::Stopped, None),
        }
    }

    fn fall_back(&mut self, work: Work, refusal: &Refusal, now: Timestamp, effects: &mut Vec<Effect<T>>) {
        let keeps_its_memory = work.action == Action::Stop && work.before.state == State::Hibernated;
        // Also where it could not be cleared away: it must not run here again.
        self.is_deleted |= matches!(work.action, Action::Travel(..));
        let has_ended =
            matches!(work.action, Action::Start | Action::Stop | Action::Travel(..) | Action::Delete)
                && !keeps_its_memory;
        if has_ended && !matches!(refusal, Refusal::NoRoom(_) | Refusal::HookFailed(_)) {
            self.status.state = State::Failed;
        } else if let Refusal::InDoubt(_) = refusal {
            // Waking what is awake is harmless.
            self.status.state = State::Paused;
        } else {
            self.status = work.before;
        }
        self.status.failure = Some(refusal.to_string());
        if let Motive::Timer(timer) = work.motive {
            return self.idleness.postpone(timer, now + RETRY_AFTER_FAILURE);
        }
        self.answer_first(Err(refusal.clone()), effects);
        // Visitors who were held together fail together, rather than each trying again in turn.
        if matches!(work.action, Action::Start | Action::Resume | Action::Restore) {
            for (ask, asker) in std::mem::take(&mut self.waiting) {
                match ask {
                    Ask::Wake | Ask::Rouse => effects.push(Effect::Answer(asker, Err(refusal.clone()))),
                    ask => self.waiting.push_back((ask, asker)),
                }
            }
        }
    }

    fn answer_first(&mut self, answer: Result<(), Refusal>, effects: &mut Vec<Effect<T>>) {
        effects.extend(self.waiting.pop_front().map(|(_, asker)| Effect::Answer(asker, answer)));
    }
}

#[cfg(test)]
mod model;
#[cfg(test)]
mod tests;

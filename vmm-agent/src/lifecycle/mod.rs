//! A sandbox's lifecycle as a pure state machine. It is handed events and the time, and says what to do.
//!
//! Asks are served in the order that they came, and one that arrives during a transition waits for it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use porthole_config::sandbox::{Goal, State, Status};
use porthole_wire::host::Refusal;

/// How long after a start a closed port is taken for a server that is still coming up.
const PATIENCE_AFTER_START: Duration = Duration::from_secs(5);
/// The same where a visitor caused the start, and would rather wait than reload.
const PATIENCE_AFTER_WAKE: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ask {
    Reach(Goal),
    /// Traffic that has passed its check needs the sandbox running.
    Wake,
    Delete,
}

/// Work for a driver. One is under way at a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Start,
    Pause,
    Resume,
    Stop,
    Delete,
}

/// `T` is whatever the caller needs to deliver an answer.
#[derive(Debug)]
pub(crate) enum Event<T> {
    Asked(Ask, T),
    /// The action under way has ended. One that failed has undone itself.
    Finished(Result<(), String>),
    /// The guest's last process has gone, though nobody asked.
    Vanished,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Effect<T> {
    Perform(Action),
    Answer(T, Result<(), Refusal>),
}

#[derive(Debug)]
pub(crate) struct Lifecycle<T> {
    status: Status,
    /// While an action is under way, the first of these is its cause, unless the guest vanished.
    waiting: VecDeque<(Ask, T)>,
    vanished: bool,
    deleted: bool,
    patient_until: Option<Instant>,
}

impl<T> Lifecycle<T> {
    pub(crate) fn new(status: Status) -> Self {
        Self { status, waiting: VecDeque::new(), vanished: false, deleted: false, patient_until: None }
    }

    pub(crate) fn status(&self) -> &Status {
        &self.status
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.deleted
    }

    /// Until when a dial should wait for a closed port to open.
    pub(crate) fn patient_until(&self) -> Option<Instant> {
        self.patient_until
    }

    pub(crate) fn handle(&mut self, event: Event<T>, now: Instant) -> Vec<Effect<T>> {
        let mut effects = Vec::new();
        match event {
            Event::Asked(ask, asker) => self.waiting.push_back((ask, asker)),
            Event::Finished(_) if self.vanished => {
                self.vanished = false;
                self.fail("the sandbox ended by itself: it crashed, was killed or powered off".into());
            }
            Event::Finished(Ok(())) => self.arrive(now),
            Event::Finished(Err(reason)) => self.fall_back(reason, &mut effects),
            Event::Vanished if matches!(self.status.state, State::Running | State::Paused) => {
                self.vanished = true;
                effects.push(self.begin(Action::Stop));
            }
            Event::Vanished => {}
        }
        self.serve_waiting(&mut effects);
        effects
    }

    fn serve_waiting(&mut self, effects: &mut Vec<Effect<T>>) {
        while let Some((ask, _)) = self.waiting.front() {
            let answer = match self.step_towards(*ask) {
                Step::Wait => return,
                Step::Take(action) => return effects.push(self.begin(action)),
                Step::Answer(answer) => answer,
            };
            effects.extend(self.waiting.pop_front().map(|(_, asker)| Effect::Answer(asker, answer)));
        }
    }

    fn step_towards(&self, ask: Ask) -> Step {
        use State::*;

        let goal = match ask {
            Ask::Delete if self.deleted => return Step::Answer(Ok(())),
            _ if self.deleted => return Step::Answer(Err(Refusal::NoSandbox)),
            Ask::Delete => None,
            Ask::Wake => Some(Goal::Running),
            Ask::Reach(goal) => Some(goal),
        };
        match (self.status.state, goal) {
            (Starting | Pausing | Resuming | Stopping | Deleting, _) => Step::Wait,
            (_, None) => Step::Take(Action::Delete),
            (Running, Some(Goal::Running))
            | (Paused, Some(Goal::Paused))
            | (Stopped, Some(Goal::Stopped)) => Step::Answer(Ok(())),
            (Paused, Some(Goal::Running)) => Step::Take(Action::Resume),
            (Stopped | Failed, Some(Goal::Running)) => Step::Take(Action::Start),
            (Running, Some(Goal::Paused)) => Step::Take(Action::Pause),
            (Running | Paused | Failed, Some(Goal::Stopped)) => Step::Take(Action::Stop),
            (state @ (Stopped | Failed), Some(Goal::Paused)) => {
                Step::Answer(Err(Refusal::Conflict(format!("a {state} sandbox cannot be paused"))))
            }
        }
    }

    fn begin(&mut self, action: Action) -> Effect<T> {
        self.status.failure = None;
        self.status.state = match action {
            Action::Start => State::Starting,
            Action::Pause => State::Pausing,
            Action::Resume => State::Resuming,
            Action::Stop => State::Stopping,
            Action::Delete => State::Deleting,
        };
        Effect::Perform(action)
    }

    fn arrive(&mut self, now: Instant) {
        let by_traffic = matches!(self.waiting.front(), Some((Ask::Wake, _)));
        self.status.wakes += u64::from(by_traffic);
        if self.status.state == State::Starting {
            self.patient_until =
                Some(now + if by_traffic { PATIENCE_AFTER_WAKE } else { PATIENCE_AFTER_START });
        }
        self.deleted = self.status.state == State::Deleting;
        self.status.state = match self.status.state {
            State::Starting | State::Resuming => State::Running,
            State::Pausing => State::Paused,
            _ => State::Stopped,
        };
    }

    fn fall_back(&mut self, reason: String, effects: &mut Vec<Effect<T>>) {
        let was_waking = matches!(self.status.state, State::Starting | State::Resuming);
        match self.status.state {
            State::Pausing => self.status.state = State::Running,
            State::Resuming => self.status.state = State::Paused,
            _ => self.fail(reason.clone()),
        }
        // Visitors who were held together fail together, rather than each trying again in turn.
        for (position, (ask, asker)) in std::mem::take(&mut self.waiting).into_iter().enumerate() {
            if position == 0 || (was_waking && ask == Ask::Wake) {
                effects.push(Effect::Answer(asker, Err(Refusal::Failed(reason.clone()))));
            } else {
                self.waiting.push_back((ask, asker));
            }
        }
    }

    fn fail(&mut self, reason: String) {
        self.status.state = State::Failed;
        self.status.failure = Some(reason);
    }
}

enum Step {
    Wait,
    Take(Action),
    Answer(Result<(), Refusal>),
}

#[cfg(test)]
mod tests;

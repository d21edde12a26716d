//! Tracks when a sandbox was last used, and computes the deadlines of its idle timers.

use std::time::Duration;

use jiff::Timestamp;
use porthole_config::lifecycle::{ActivityKind, IdleStatus, Lease, Sleep, State};
use porthole_config::{Name, Period};
use porthole_wire::host::Refusal;
use porthole_wire::watch::Definition;

/// The most leases that the API can hold on one sandbox. The guest has a separate limit of the same size.
const MAX_LEASES: usize = 16;
/// How long a use is listed in `awake_because` when the sandbox has no idle timer.
const USE_WINDOW_WITHOUT_TIMER: Duration = Duration::from_millis(1500);

/// The parts of a sandbox's definition that decide when it sleeps and wakes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Rules {
    pub(crate) sleep: Sleep,
    pub(crate) created_at: Timestamp,
    pub(crate) is_quarantined: bool,
}

/// Ordered from the least drastic to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Pause,
    Hibernate,
    Stop,
    Delete,
    Lifetime,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Idleness {
    rules: Rules,
    /// No idle timer starts before this time.
    earliest_start: Timestamp,
    /// The time of the last use of each kind.
    last: [Option<Timestamp>; ActivityKind::ALL.len()],
    leases: Vec<Lease>,
    /// For each timer, the earliest time at which it may fire.
    postponed: [Timestamp; Timer::ALL.len()],
}

impl Rules {
    pub(crate) fn of(&Definition { sleep, created_at, is_quarantined, .. }: &Definition) -> Self {
        Self { sleep, created_at, is_quarantined }
    }
}

impl Timer {
    pub(super) const ALL: [Self; 5] =
        [Self::Pause, Self::Hibernate, Self::Stop, Self::Delete, Self::Lifetime];

    fn applies_in(self, state: State) -> bool {
        match state {
            State::Paused => self > Self::Pause,
            State::Hibernated => self > Self::Hibernate,
            State::Stopped | State::Failed => self > Self::Stop,
            _ => true,
        }
    }
}

impl Idleness {
    pub(crate) fn new(rules: Rules, since: Timestamp, leases: Vec<Lease>) -> Self {
        let postponed = [Timestamp::MIN; _];
        Self { rules, earliest_start: since, last: Default::default(), leases, postponed }
    }

    pub(crate) fn rules(&self) -> &Rules {
        &self.rules
    }

    pub(crate) fn leases(&self) -> &[Lease] {
        &self.leases
    }

    /// The time of the last use, ignoring active leases.
    pub(crate) fn since(&self) -> Timestamp {
        self.last.into_iter().flatten().fold(self.earliest_start, Timestamp::max)
    }

    /// Archiving is not a [`Timer`], because control starts it rather than the state machine.
    pub(crate) fn is_due_for_archive(&self, now: Timestamp) -> bool {
        self.rules.sleep.archive_after.duration().is_some_and(|period| self.since() + period <= now)
            && self.leases.iter().all(|lease| lease.expires_at <= now)
            && !self.rules.is_quarantined
    }

    pub(crate) fn status(&self, state: State, now: Timestamp) -> IdleStatus {
        let leases = self.leases.iter().filter(|lease| lease.expires_at > now).cloned().collect();
        if state != State::Running {
            return IdleStatus { leases, ..IdleStatus::default() };
        }
        let first = self.deadlines(state).filter(|(_, timer)| *timer != Timer::Lifetime).min();
        let timer = first.map_or(Timer::Pause, |(_, timer)| timer);
        let window = self.period(timer).duration().unwrap_or(USE_WINDOW_WITHOUT_TIMER);
        let mut uses: Vec<_> = self.uses_against(timer).filter(|(_, time)| *time + window > now).collect();
        uses.retain(|(kind, _)| first.is_some() || *kind != ActivityKind::Start);
        uses.sort_by_key(|(_, time)| std::cmp::Reverse(*time));
        let awake_because = uses.into_iter().map(|(kind, _)| kind).collect();
        IdleStatus { awake_because, sleeps_at: first.map(|(time, _)| time), leases }
    }

    /// Changed rules restart the idle timers, so that a new timer cannot delete the sandbox immediately.
    pub(super) fn set_rules(&mut self, rules: Rules, now: Timestamp) {
        if std::mem::replace(&mut self.rules, rules) != rules {
            self.record_activity(ActivityKind::Start, now);
        }
    }

    pub(super) fn record_activity(&mut self, kind: ActivityKind, now: Timestamp) {
        self.last[kind as usize] = Some(now);
    }

    /// Restarts the idle timers for a use whose kind a role will report shortly.
    pub(super) fn touch(&mut self, now: Timestamp) {
        self.earliest_start = now;
    }

    /// Takes or renews a lease, or releases it if `expires_at` is `None`.
    pub(super) fn lease(
        &mut self,
        name: Name,
        by_guest: bool,
        expires_at: Option<Timestamp>,
        now: Timestamp,
    ) -> Result<(), Refusal> {
        let has_ended =
            |lease: &mut Lease| lease.expires_at <= now || (lease.by_guest == by_guest && lease.name == name);
        let ended = self.leases.extract_if(.., has_ended).map(|lease| lease.expires_at.min(now)).max();
        self.last[ActivityKind::Lease as usize] = self.last[ActivityKind::Lease as usize].max(ended);
        let Some(expires_at) = expires_at else { return Ok(()) };
        if self.leases.iter().filter(|lease| lease.by_guest == by_guest).count() >= MAX_LEASES {
            return Err(Refusal::Conflict(format!("there are already {MAX_LEASES} leases")));
        }
        self.leases.push(Lease { name, by_guest, expires_at });
        Ok(())
    }

    pub(super) fn postpone(&mut self, timer: Timer, until: Timestamp) {
        self.postponed[timer as usize] = until;
    }

    /// The most drastic timer that has expired.
    pub(super) fn due(&self, state: State, now: Timestamp) -> Option<Timer> {
        self.deadlines(state).filter(|(time, _)| *time <= now).map(|(_, timer)| timer).max()
    }

    pub(super) fn deadlines(&self, state: State) -> impl Iterator<Item = (Timestamp, Timer)> {
        let timers =
            Timer::ALL.into_iter().filter(move |timer| timer.applies_in(state) && !self.rules.is_quarantined);
        timers.filter_map(|timer| {
            let start = match timer {
                Timer::Lifetime => self.rules.created_at,
                _ => self.uses_against(timer).map(|(_, time)| time).fold(self.earliest_start, Timestamp::max),
            };
            Some(((start + self.period(timer).duration()?).max(self.postponed[timer as usize]), timer))
        })
    }

    /// The last use of each kind that restarts `timer`.
    fn uses_against(&self, timer: Timer) -> impl Iterator<Item = (ActivityKind, Timestamp)> {
        // A guest may sleep while it waits for an upstream's response, but not stop: the response could not
        // wake it.
        let may_wait_asleep = self.rules.sleep.sleep_while_waiting && timer <= Timer::Hibernate;
        ActivityKind::ALL.into_iter().filter_map(move |kind| {
            let last = self.last[kind as usize];
            let last = match kind {
                ActivityKind::Waiting if may_wait_asleep => None,
                ActivityKind::Lease => self.leases.iter().map(|lease| lease.expires_at).chain(last).max(),
                _ => last,
            };
            Some((kind, last?))
        })
    }

    fn period(&self, timer: Timer) -> Period {
        let sleep = &self.rules.sleep;
        match timer {
            Timer::Pause => sleep.pause_after,
            Timer::Hibernate => sleep.hibernate_after,
            Timer::Stop => sleep.stop_after,
            Timer::Delete => sleep.delete_after,
            Timer::Lifetime => sleep.lifetime,
        }
    }
}

//! Drives the state machine at random, beside a far simpler account of what may happen.

use porthole_config::Period;
use porthole_config::lifecycle::Sleep;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::tests::{at, under};
use super::*;

#[derive(Debug, Clone)]
enum Move {
    Ask(Ask),
    Use,
    Lease(Option<u64>),
    Rule { timers: [Period; 5], wake: bool, is_quarantined: bool },
    Wait(u64),
    Succeed,
    Fail(Refusal),
    Vanish,
}

fn moves() -> impl Strategy<Value = Move> {
    let goals = [Goal::Running, Goal::Paused, Goal::Hibernated, Goal::Stopped].map(Ask::Reach);
    let reports = [Goal::Running, Goal::Paused, Goal::Stopped].map(Ask::Follow);
    let asks = [&goals[..], &goals, &reports, &[Ask::Snapshot("a".repeat(26).parse().unwrap())]].concat();
    let period = prop_oneof![Just(Period::Never), (2..40_u64).prop_map(Period::Seconds)];
    let rules = (prop::array::uniform5(period), prop::bool::weighted(0.8), prop::bool::weighted(0.15));
    prop_oneof![
        12 => select(vec![Ask::Wake, Ask::Rouse]).prop_map(Move::Ask),
        12 => select(asks).prop_map(Move::Ask),
        1 => Just(Move::Ask(Ask::Delete)),
        6 => Just(Move::Use),
        3 => prop::option::of(1..30_u64).prop_map(Move::Lease),
        6 => rules.prop_map(|(timers, wake, is_quarantined)| Move::Rule { timers, wake, is_quarantined }),
        24 => (1..15_u64).prop_map(Move::Wait),
        48 => Just(Move::Succeed),
        6 => select(vec![Refusal::Failed(String::new()), Refusal::NoRoom(String::new())]).prop_map(Move::Fail),
        2 => Just(Move::Vanish),
    ]
}

#[derive(Debug)]
struct Model {
    /// As a driver would see it. `None` once it is deleted.
    guest: Option<Goal>,
    under_way: Option<Action>,
    /// Those that have no answer yet.
    asks: Vec<Option<Ask>>,
    rules: Rules,
    now: u64,
    /// The last use for certain, and the last moment from which a timer can be counting.
    used: u64,
    unreported: u64,
    lease: Option<u64>,
}

impl Model {
    fn play(&mut self, next: Move, sandbox: &mut Lifecycle<usize>) -> Option<Event<usize>> {
        if !matches!(next, Move::Wait(_)) {
            self.unreported = self.unreported.max(self.now);
        }
        Some(match next {
            Move::Ask(ask) => {
                self.asks.push(Some(ask.clone()));
                Event::Asked(ask, self.asks.len() - 1)
            }
            Move::Use => {
                sandbox.note(Use::Stream.into(), at(self.now));
                self.used = if self.may_wake() { self.now } else { self.used };
                Event::Tick
            }
            Move::Lease(ttl) => {
                self.lease = ttl.map(|ttl| self.now + ttl);
                let expires_at = self.lease.map(at);
                Event::Leased {
                    name: "lease".parse().unwrap(),
                    by_guest: false,
                    expires_at,
                    asker: usize::MAX,
                }
            }
            Move::Rule {
                timers: [pause_after, hibernate_after, stop_after, delete_after, lifetime],
                wake,
                is_quarantined,
            } => {
                let sleep = Sleep {
                    pause_after,
                    hibernate_after,
                    stop_after,
                    delete_after,
                    lifetime,
                    wake,
                    ..Sleep::default()
                };
                self.rules = Rules { sleep, is_quarantined, ..self.rules };
                Event::Ruled(self.rules)
            }
            Move::Wait(seconds) => {
                self.now += seconds;
                sandbox.alarm().filter(|alarm| *alarm <= at(self.now)).map(|_| Event::Tick)?
            }
            Move::Succeed => {
                self.guest = match self.under_way.take()? {
                    Action::Start | Action::Resume | Action::Restore => {
                        self.used = self.now;
                        Some(Goal::Running)
                    }
                    Action::Quiesce | Action::Snapshot(_) | Action::Travel(..) => self.guest,
                    Action::Follow(goal) => Some(goal),
                    Action::Pause => Some(Goal::Paused),
                    Action::Hibernate => Some(Goal::Hibernated),
                    Action::Stop => Some(Goal::Stopped),
                    Action::Delete => None,
                };
                Event::Finished(Ok(()))
            }
            Move::Fail(refusal) => {
                match (self.under_way.take()?, &refusal, self.guest) {
                    (Action::Stop, _, Some(Goal::Hibernated)) => {}
                    (Action::Stop | Action::Delete, Refusal::Failed(_), _) => {
                        self.guest = Some(Goal::Stopped)
                    }
                    _ => {}
                }
                self.unreported = self.unreported.max(self.now + RETRY_AFTER_FAILURE.as_secs());
                Event::Finished(Err(refusal))
            }
            Move::Vanish
                if self.under_way.is_none() && matches!(self.guest, Some(Goal::Running | Goal::Paused)) =>
            {
                self.guest = Some(Goal::Stopped);
                Event::Vanished
            }
            Move::Vanish => return None,
        })
    }

    fn check(&mut self, effect: Effect<usize>) {
        let (sleep, guest) = (self.rules.sleep, self.guest);
        match effect {
            Effect::Perform(action) => {
                let is_timed = |periods: &[Period]| {
                    self.asks.iter().all(Option::is_none) && self.is_idle_for(periods, self.used)
                };
                let is_ordered = |goal| self.is_asked(|ask| *ask == Ask::Reach(goal));
                let is_snapshot_asked = self.is_asked(|ask| matches!(ask, Ask::Snapshot(_)));
                let is_traffic =
                    |ask: &Ask| *ask == Ask::Wake || (*ask == Ask::Rouse && action != Action::Start);
                let is_woken = is_ordered(Goal::Running) || (self.may_wake() && self.is_asked(is_traffic));
                let may_pause = is_timed(&[
                    sleep.pause_after,
                    sleep.hibernate_after,
                    sleep.stop_after,
                    sleep.delete_after,
                ]);
                let is_right = match (&action, guest.expect("nothing is done to what is deleted")) {
                    (Action::Start, Goal::Stopped) | (Action::Resume, Goal::Paused) => is_woken,
                    (Action::Restore, Goal::Hibernated) => is_woken || is_snapshot_asked,
                    (Action::Quiesce, Goal::Running) => may_pause,
                    (Action::Pause, Goal::Running) => is_ordered(Goal::Paused) || may_pause,
                    (Action::Hibernate, Goal::Running | Goal::Paused) => {
                        is_ordered(Goal::Hibernated) || is_timed(&[sleep.hibernate_after])
                    }
                    (Action::Snapshot(_), Goal::Running | Goal::Paused) => is_snapshot_asked,
                    (Action::Stop, guest) => {
                        guest == Goal::Stopped || is_ordered(Goal::Stopped) || is_timed(&[sleep.stop_after])
                    }
                    (Action::Follow(goal), _) => self.is_asked(|ask| *ask == Ask::Follow(*goal)),
                    (Action::Delete, _) => self.is_asked(|ask| *ask == Ask::Delete),
                    _ => false,
                };
                assert!(is_right, "{action:?} in {self:?}");
                assert_eq!(self.under_way.replace(action), None);
            }
            Effect::Passed(Status { state, .. }) => {
                assert!(
                    state == State::Failed || Some(state) == guest.map(State::from),
                    "{state} in {self:?}"
                )
            }
            Effect::Answer(usize::MAX, answer) => assert_eq!(answer, Ok(())),
            Effect::Answer(asker, answer) => {
                match (self.asks[asker].take().expect("one answer for each ask"), answer) {
                    (_, Err(_)) => {}
                    (Ask::Wake | Ask::Rouse, _) => {
                        assert_eq!(guest, Some(Goal::Running));
                        self.used = self.now;
                    }
                    (Ask::Reach(goal) | Ask::Follow(goal), _) => assert_eq!(guest, Some(goal)),
                    (Ask::Snapshot(_), _) => assert!(matches!(guest, Some(Goal::Running | Goal::Paused))),
                    (Ask::Travel(_), _) => {}
                    (Ask::Delete, _) => assert_eq!(guest, None),
                }
            }
            Effect::Expire(Cause::Lifetime) => assert!(self.has_passed(sleep.lifetime, 0)),
            Effect::Expire(_) => {
                assert!(self.is_idle_for(&[sleep.delete_after], self.used) && guest != Some(Goal::Running))
            }
        }
    }

    fn check_nothing_is_overdue(&self) {
        let Sleep { pause_after, hibernate_after, stop_after, .. } = self.rules.sleep;
        let depth = self.guest.filter(|_| self.under_way.is_none()).map_or(3, |guest| guest as usize);
        assert!(
            !self.is_idle_for(&[pause_after, hibernate_after, stop_after][depth..], self.unreported),
            "{self:?}"
        );
    }

    fn is_asked(&self, matches: impl Fn(&Ask) -> bool) -> bool {
        self.asks.iter().flatten().next().is_some_and(matches)
    }

    fn may_wake(&self) -> bool {
        self.rules.sleep.wake && !self.rules.is_quarantined
    }

    fn is_idle_for(&self, periods: &[Period], since: u64) -> bool {
        periods.iter().any(|period| self.has_passed(*period, since.max(self.lease.unwrap_or(0))))
    }

    fn has_passed(&self, period: Period, since: u64) -> bool {
        !self.rules.is_quarantined
            && matches!(period, Period::Seconds(seconds) if since + seconds <= self.now)
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn no_ask_is_lost_nothing_wakes_unasked_and_timers_are_neither_early_nor_late(moves in prop::collection::vec(moves(), 0..120)) {
        let mut sandbox = under(Sleep::default(), State::Stopped);
        let rules = *sandbox.idleness().rules();
        let mut model =
            Model { guest: Some(Goal::Stopped), under_way: None, asks: Vec::new(), rules, now: 0, used: 0, unreported: 0, lease: None };
        for next in moves.into_iter().chain(vec![Move::Succeed; 250]) {
            if let Some(event) = model.play(next, &mut sandbox) {
                sandbox.handle(event, at(model.now)).into_iter().for_each(|effect| model.check(effect));
            }
            model.check_nothing_is_overdue();
        }
        prop_assert!(model.asks.iter().all(Option::is_none));
    }
}

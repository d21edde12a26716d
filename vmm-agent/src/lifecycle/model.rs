//! A model-based test: applies random steps to the state machine, and checks each effect against a simpler
//! model.

use std::assert_matches;

use porthole_config::Period;
use porthole_config::lifecycle::Sleep;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::tests::{at, with_timers};
use super::*;

#[derive(Debug, Clone)]
enum Step {
    Command(Command),
    ActivityKind,
    Lease(Option<u64>),
    Rule { timers: [Period; 5], wake: bool, is_quarantined: bool },
    Wait(u64),
    Succeed,
    Fail(Refusal),
    Exit(Exit),
}

fn steps() -> impl Strategy<Value = Step> {
    let goals = [Goal::Running, Goal::Paused, Goal::Hibernated, Goal::Stopped].map(Command::Reach);
    let reports = [Goal::Running, Goal::Paused, Goal::Stopped].map(Command::Follow);
    let commands =
        [&goals[..], &goals, &reports, &[Command::Snapshot("a".repeat(26).parse().unwrap())]].concat();
    let period = prop_oneof![Just(Period::Never), (2..40_u64).prop_map(Period::Seconds)];
    let rules = (prop::array::uniform5(period), prop::bool::weighted(0.8), prop::bool::weighted(0.15));
    prop_oneof![
        12 => select(vec![Command::Wake, Command::WakeForData]).prop_map(Step::Command),
        12 => select(commands).prop_map(Step::Command),
        1 => Just(Step::Command(Command::Delete)),
        6 => Just(Step::ActivityKind),
        3 => prop::option::of(1..30_u64).prop_map(Step::Lease),
        6 => rules.prop_map(|(timers, wake, is_quarantined)| Step::Rule { timers, wake, is_quarantined }),
        24 => (1..15_u64).prop_map(Step::Wait),
        48 => Just(Step::Succeed),
        6 => select(vec![Refusal::Failed(String::new()), Refusal::OutOfMemory(String::new())]).prop_map(Step::Fail),
        4 => select(vec![Exit::Crash, Exit::PowerOff, Exit::Reboot, Exit::Panic(String::new())]).prop_map(Step::Exit),
    ]
}

#[derive(Debug)]
struct Model {
    /// The guest's real state, or `None` once it is deleted.
    guest: Option<Goal>,
    running: Option<Action>,
    /// Every command by its index. An entry becomes `None` when the command gets its reply.
    commands: Vec<Option<Command>>,
    rules: Rules,
    now: u64,
    /// The time of the last definite use. No timer may fire early, counted from this time.
    used: u64,
    /// The latest time at which a timer could have been restarted. No timer may fire late, counted from this
    /// time.
    restarted: u64,
    lease: Option<u64>,
    /// Whether the guest has rebooted, and only its stop has begun since.
    is_rebooting: bool,
}

impl Model {
    fn apply(&mut self, next: Step, sandbox: &mut Lifecycle<usize>) -> Option<Event<usize>> {
        if !matches!(next, Step::Wait(_)) {
            self.restarted = self.restarted.max(self.now);
        }
        Some(match next {
            Step::Command(command) => {
                self.commands.push(Some(command.clone()));
                Event::Command(command, self.commands.len() - 1)
            }
            Step::ActivityKind => {
                sandbox.record_activity(ActivityKind::Stream.into(), at(self.now));
                self.used = if self.may_wake() { self.now } else { self.used };
                Event::Tick
            }
            Step::Lease(ttl) => {
                self.lease = ttl.map(|ttl| self.now + ttl);
                let expires_at = self.lease.map(at);
                Event::Lease {
                    name: "lease".parse().unwrap(),
                    by_guest: false,
                    expires_at,
                    reply_to: usize::MAX,
                }
            }
            Step::Rule {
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
                Event::RulesChanged(self.rules)
            }
            Step::Wait(seconds) => {
                self.now += seconds;
                sandbox
                    .next_deadline()
                    .filter(|next_deadline| *next_deadline <= at(self.now))
                    .map(|_| Event::Tick)?
            }
            Step::Succeed => {
                self.guest = match self.running.take()? {
                    Action::Start | Action::Resume | Action::Restore => {
                        self.used = self.now;
                        Some(Goal::Running)
                    }
                    Action::Quiesce | Action::Snapshot(_) | Action::Migrate(..) => self.guest,
                    Action::Follow(goal) => Some(goal),
                    Action::Pause => Some(Goal::Paused),
                    Action::Hibernate => Some(Goal::Hibernated),
                    Action::Stop => Some(Goal::Stopped),
                    Action::Delete => None,
                };
                Event::Finished(Ok(()))
            }
            Step::Fail(refusal) => {
                match (self.running.take()?, &refusal, self.guest) {
                    (Action::Stop, _, Some(Goal::Hibernated)) => {}
                    (Action::Stop | Action::Delete, Refusal::Failed(_), _) => {
                        self.guest = Some(Goal::Stopped)
                    }
                    _ => {}
                }
                self.restarted = self.restarted.max(self.now + RETRY_AFTER_FAILURE.as_secs());
                Event::Finished(Err(refusal))
            }
            Step::Exit(exit)
                if self.running.is_none() && matches!(self.guest, Some(Goal::Running | Goal::Paused)) =>
            {
                self.guest = Some(Goal::Stopped);
                self.is_rebooting = exit == Exit::Reboot;
                Event::Exited(exit)
            }
            Step::Exit(_) => return None,
        })
    }

    fn check(&mut self, effect: Effect<usize>) {
        let (sleep, guest) = (self.rules.sleep, self.guest);
        match effect {
            Effect::Perform(action) => {
                let is_timed = |periods: &[Period]| {
                    self.commands.iter().all(Option::is_none) && self.is_idle_for(periods, self.used)
                };
                let is_ordered = |goal| self.is_queued(|command| *command == Command::Reach(goal));
                let is_snapshot_queued = self.is_queued(|command| matches!(command, Command::Snapshot(_)));
                let is_traffic = |command: &Command| {
                    *command == Command::Wake || (*command == Command::WakeForData && action != Action::Start)
                };
                let is_woken = is_ordered(Goal::Running) || (self.may_wake() && self.is_queued(is_traffic));
                let may_pause = is_timed(&[
                    sleep.pause_after,
                    sleep.hibernate_after,
                    sleep.stop_after,
                    sleep.delete_after,
                ]);
                let is_right = match (&action, guest.expect("no action follows a deletion")) {
                    (Action::Start, Goal::Stopped) if self.is_rebooting && !self.rules.is_quarantined => true,
                    (Action::Start, Goal::Stopped) | (Action::Resume, Goal::Paused) => is_woken,
                    (Action::Restore, Goal::Hibernated) => is_woken || is_snapshot_queued,
                    (Action::Quiesce, Goal::Running) => may_pause,
                    (Action::Pause, Goal::Running) => is_ordered(Goal::Paused) || may_pause,
                    (Action::Hibernate, Goal::Running | Goal::Paused) => {
                        is_ordered(Goal::Hibernated) || is_timed(&[sleep.hibernate_after])
                    }
                    (Action::Snapshot(_), Goal::Running | Goal::Paused) => is_snapshot_queued,
                    (Action::Stop, guest) => {
                        guest == Goal::Stopped || is_ordered(Goal::Stopped) || is_timed(&[sleep.stop_after])
                    }
                    (Action::Follow(goal), _) => self.is_queued(|command| *command == Command::Follow(*goal)),
                    (Action::Delete, _) => self.is_queued(|command| *command == Command::Delete),
                    _ => false,
                };
                assert!(is_right, "{action:?} in {self:?}");
                self.is_rebooting &= action == Action::Stop;
                assert_eq!(self.running.replace(action), None);
            }
            Effect::Reached(Status { state, .. }) => {
                assert!(
                    state == State::Failed || Some(state) == guest.map(State::from),
                    "{state} in {self:?}"
                )
            }
            Effect::Reply(usize::MAX, reply) => assert_eq!(reply, Ok(())),
            Effect::Reply(reply_to, reply) => {
                match (self.commands[reply_to].take().expect("one reply for each command"), reply) {
                    (_, Err(_)) => {}
                    (Command::Wake | Command::WakeForData, _) => {
                        assert_eq!(guest, Some(Goal::Running));
                        self.used = self.now;
                    }
                    (Command::Reach(goal) | Command::Follow(goal), _) => assert_eq!(guest, Some(goal)),
                    (Command::Snapshot(_), _) => assert_matches!(guest, Some(Goal::Running | Goal::Paused)),
                    (Command::Migrate(_), _) => {}
                    (Command::Delete, _) => assert_eq!(guest, None),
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
        let depth = self.guest.filter(|_| self.running.is_none()).map_or(3, |guest| guest as usize);
        assert!(
            !self.is_idle_for(&[pause_after, hibernate_after, stop_after][depth..], self.restarted),
            "{self:?}"
        );
    }

    fn is_queued(&self, matches: impl Fn(&Command) -> bool) -> bool {
        self.commands.iter().flatten().next().is_some_and(matches)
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
    fn every_command_gets_a_reply_every_action_has_a_cause_and_timers_are_on_time(steps in prop::collection::vec(steps(), 0..120)) {
        let mut sandbox = with_timers(Sleep::default(), State::Stopped);
        let rules = *sandbox.idleness().rules();
        let mut model =
            Model { guest: Some(Goal::Stopped), running: None, commands: Vec::new(), rules, now: 0, used: 0, restarted: 0, lease: None, is_rebooting: false };
        for next in steps.into_iter().chain(vec![Step::Succeed; 250]) {
            if let Some(event) = model.apply(next, &mut sandbox) {
                sandbox.handle(event, at(model.now)).into_iter().for_each(|effect| model.check(effect));
            }
            model.check_nothing_is_overdue();
        }
        prop_assert!(model.commands.iter().all(Option::is_none));
    }
}

use porthole_config::Period::Seconds;
use porthole_config::lifecycle::Sleep;

use super::*;

pub(super) fn at(second: u64) -> Timestamp {
    Timestamp::UNIX_EPOCH + Duration::from_secs(second)
}

pub(super) fn under(sleep: Sleep, state: State) -> Lifecycle<usize> {
    let rules = Rules { sleep, created_at: at(0), is_quarantined: false };
    Lifecycle::new(Status { state, ..Status::default() }, Idleness::new(rules, at(0), Vec::new()), at(0))
}

fn in_state(state: State) -> Lifecycle<usize> {
    under(Sleep::default(), state)
}

impl Lifecycle<usize> {
    fn ask(&mut self, ask: Ask, asker: usize) -> Vec<Effect<usize>> {
        self.handle(Event::Asked(ask, asker), at(0))
    }

    fn finish(&mut self, outcome: Result<(), Refusal>) -> Vec<Effect<usize>> {
        self.handle(Event::Finished(outcome), at(0))
    }

    /// Jumps to the next deadline, and lets all that follows succeed.
    fn idle(&mut self) -> (Timestamp, Vec<Effect<usize>>) {
        let now = self.alarm().unwrap();
        let mut effects = self.handle(Event::Tick, now);
        while self.work.is_some() {
            effects.extend(self.handle(Event::Finished(Ok(())), now));
        }
        (now, effects)
    }
}

#[test]
fn many_visitors_cause_one_wake() {
    let mut sandbox = in_state(State::Paused);
    let effects: Vec<_> = (0..100).flat_map(|visitor| sandbox.ask(Ask::Wake, visitor)).collect();
    assert_eq!(effects, [Effect::Perform(Action::Resume)]);
    let answers: Vec<_> = (0..100).map(|visitor| Effect::Answer(visitor, Ok(()))).collect();
    assert_eq!(sandbox.finish(Ok(())), answers);
    assert_eq!(sandbox.status().wakes, 1);
}

#[test]
fn a_visitor_during_a_pause_is_held_and_then_served() {
    let mut sandbox = in_state(State::Running);
    assert_eq!(sandbox.ask(Ask::Reach(Goal::Paused), 0), [Effect::Perform(Action::Pause)]);
    assert_eq!(sandbox.ask(Ask::Wake, 1), []);
    let paused = Effect::Passed(Status { state: State::Paused, ..Status::default() });
    assert_eq!(sandbox.finish(Ok(())), [paused, Effect::Answer(0, Ok(())), Effect::Perform(Action::Resume)]);
    assert_eq!(sandbox.finish(Ok(())), [Effect::Answer(1, Ok(()))]);
}

#[test]
fn held_visitors_fail_together_and_a_lack_of_room_harms_nothing() {
    for (refusal, state) in
        [(Refusal::Failed("why".into()), State::Failed), (Refusal::NoRoom("why".into()), State::Stopped)]
    {
        let mut sandbox = in_state(State::Stopped);
        sandbox.ask(Ask::Wake, 0);
        sandbox.ask(Ask::Wake, 1);
        assert_eq!(
            sandbox.finish(Err(refusal.clone())),
            [0, 1].map(|visitor| Effect::Answer(visitor, Err(refusal.clone())))
        );
        assert_eq!((sandbox.status().state, sandbox.status().failure.as_deref()), (state, Some("why")));
    }
}

#[test]
fn a_wake_by_a_visitor_waits_longer_for_the_port() {
    for (state, ask, time_limit) in [
        (State::Stopped, Ask::Wake, Some(at(30))),
        (State::Stopped, Ask::Reach(Goal::Running), Some(at(5))),
        (State::Hibernated, Ask::Wake, Some(at(10))),
        (State::Paused, Ask::Reach(Goal::Running), None),
    ] {
        let mut sandbox = in_state(state);
        sandbox.ask(ask, 0);
        sandbox.finish(Ok(()));
        assert_eq!(sandbox.patient_until(), time_limit);
    }
}

fn ladder() -> Sleep {
    let [pause_after, hibernate_after, stop_after, delete_after] = [10, 20, 30, 40].map(Seconds);
    Sleep { pause_after, hibernate_after, stop_after, delete_after, ..Sleep::default() }
}

#[test]
fn each_timer_counts_from_the_last_use() {
    let mut sandbox = under(ladder(), State::Running);
    sandbox.note(Use::Request.into(), at(5));
    assert_eq!(sandbox.idleness().wakefulness(State::Running, at(14)).awake_because, [Use::Request]);
    assert_eq!(
        sandbox.idle(),
        (at(15), vec![Effect::Perform(Action::Quiesce), Effect::Perform(Action::Pause)])
    );
    assert_eq!(sandbox.idle(), (at(25), vec![Effect::Perform(Action::Hibernate)]));
    assert_eq!(sandbox.idle(), (at(35), vec![Effect::Perform(Action::Stop)]));
    assert_eq!(sandbox.idle(), (at(45), vec![Effect::Expire(Cause::Idleness)]));
}

#[test]
fn a_use_that_is_reported_late_calls_the_pause_off() {
    let mut sandbox = under(ladder(), State::Running);
    assert_eq!(sandbox.handle(Event::Tick, at(10)), [Effect::Perform(Action::Quiesce)]);
    sandbox.note(Use::Request.into(), at(10));
    assert_eq!(sandbox.handle(Event::Finished(Ok(())), at(10)), []);
    assert_eq!((sandbox.status().state, sandbox.alarm()), (State::Running, Some(at(20))));
}

#[test]
fn one_that_may_wait_asleep_still_keeps_its_memory() {
    let mut sandbox = under(Sleep { sleep_while_waiting: true, ..ladder() }, State::Running);
    sandbox.note(Use::Waiting.into(), at(9));
    assert_eq!([sandbox.idle().0, sandbox.idle().0, sandbox.idle().0], [at(10), at(20), at(39)]);
}

#[test]
fn a_guest_neither_ends_nor_crowds_out_the_platforms_leases() {
    let mut sandbox = under(ladder(), State::Running);
    let mut lease = |name: &str, by_guest, expires_at| {
        sandbox.handle(Event::Leased { name: name.parse().unwrap(), by_guest, expires_at, asker: 0 }, at(0))
            == [Effect::Answer(0, Ok(()))]
    };
    assert_eq!((0..20).filter(|n| lease(&format!("n{n}"), true, Some(at(1)))).count(), 16);
    assert!(lease("n0", false, Some(at(100))) && lease("n0", true, None));
    assert_eq!(sandbox.alarm(), Some(at(110)));
}

use porthole_config::Period::Seconds;
use porthole_config::lifecycle::Sleep;

use super::*;

pub(super) fn at(second: u64) -> Timestamp {
    Timestamp::UNIX_EPOCH + Duration::from_secs(second)
}

pub(super) fn with_timers(sleep: Sleep, state: State) -> Lifecycle<usize> {
    let rules = Rules { sleep, created_at: at(0), is_quarantined: false };
    Lifecycle::new(Status { state, ..Status::default() }, Idleness::new(rules, at(0), Vec::new()), at(0))
}

fn in_state(state: State) -> Lifecycle<usize> {
    with_timers(Sleep::default(), state)
}

impl Lifecycle<usize> {
    fn command(&mut self, command: Command, reply_to: usize) -> Vec<Effect<usize>> {
        self.handle(Event::Command(command, reply_to), at(0))
    }

    fn finish(&mut self, outcome: Result<(), Refusal>) -> Vec<Effect<usize>> {
        self.handle(Event::Finished(outcome), at(0))
    }

    /// Jumps to the next deadline, and completes every resulting action successfully.
    fn idle(&mut self) -> (Timestamp, Vec<Effect<usize>>) {
        let now = self.next_deadline().unwrap();
        let mut effects = self.handle(Event::Tick, now);
        while self.in_flight.is_some() {
            effects.extend(self.handle(Event::Finished(Ok(())), now));
        }
        (now, effects)
    }
}

#[test]
fn concurrent_wakes_cause_one_resume() {
    let mut sandbox = in_state(State::Paused);
    let effects: Vec<_> = (0..100).flat_map(|visitor| sandbox.command(Command::Wake, visitor)).collect();
    assert_eq!(effects, [Effect::Perform(Action::Resume)]);
    let answers: Vec<_> = (0..100).map(|visitor| Effect::Reply(visitor, Ok(()))).collect();
    assert_eq!(sandbox.finish(Ok(())), answers);
    assert_eq!(sandbox.status().wakes, 1);
}

#[test]
fn a_wake_during_a_pause_waits_and_then_resumes() {
    let mut sandbox = in_state(State::Running);
    assert_eq!(sandbox.command(Command::Reach(Goal::Paused), 0), [Effect::Perform(Action::Pause)]);
    assert_eq!(sandbox.command(Command::Wake, 1), []);
    let paused = Effect::Reached(Status { state: State::Paused, ..Status::default() });
    assert_eq!(sandbox.finish(Ok(())), [paused, Effect::Reply(0, Ok(())), Effect::Perform(Action::Resume)]);
    assert_eq!(sandbox.finish(Ok(())), [Effect::Reply(1, Ok(()))]);
}

#[test]
fn queued_wakes_fail_together_and_lack_of_memory_keeps_the_state() {
    for (refusal, state) in
        [(Refusal::Failed("why".into()), State::Failed), (Refusal::OutOfMemory("why".into()), State::Stopped)]
    {
        let mut sandbox = in_state(State::Stopped);
        sandbox.command(Command::Wake, 0);
        sandbox.command(Command::Wake, 1);
        assert_eq!(
            sandbox.finish(Err(refusal.clone())),
            [0, 1].map(|visitor| Effect::Reply(visitor, Err(refusal.clone())))
        );
        assert_eq!((sandbox.status().state, sandbox.status().failure.as_deref()), (state, Some("why")));
    }
}

#[test]
fn a_wake_by_a_visitor_waits_longer_for_the_port() {
    for (state, command, wait) in [
        (State::Stopped, Command::Wake, Some(at(30))),
        (State::Stopped, Command::Reach(Goal::Running), Some(at(5))),
        (State::Hibernated, Command::Wake, Some(at(2))),
        (State::Paused, Command::Reach(Goal::Running), None),
    ] {
        let mut sandbox = in_state(state);
        sandbox.command(command, 0);
        sandbox.finish(Ok(()));
        assert_eq!(sandbox.view().port_deadline, wait);
    }
}

fn staggered_timers() -> Sleep {
    let [pause_after, hibernate_after, stop_after, delete_after] = [10, 20, 30, 40].map(Seconds);
    Sleep { pause_after, hibernate_after, stop_after, delete_after, ..Sleep::default() }
}

#[test]
fn each_timer_counts_from_the_last_use() {
    let mut sandbox = with_timers(staggered_timers(), State::Running);
    sandbox.record_activity(ActivityKind::Request.into(), at(5));
    assert_eq!(sandbox.idleness().status(State::Running, at(14)).awake_because, [ActivityKind::Request]);
    assert_eq!(
        sandbox.idle(),
        (at(15), vec![Effect::Perform(Action::Quiesce), Effect::Perform(Action::Pause)])
    );
    assert_eq!(sandbox.idle(), (at(25), vec![Effect::Perform(Action::Hibernate)]));
    assert_eq!(sandbox.idle(), (at(35), vec![Effect::Perform(Action::Stop)]));
    assert_eq!(sandbox.idle(), (at(45), vec![Effect::Expire(Cause::Idleness)]));
}

#[test]
fn a_use_reported_while_quiescing_cancels_the_pause() {
    let mut sandbox = with_timers(staggered_timers(), State::Running);
    assert_eq!(sandbox.handle(Event::Tick, at(10)), [Effect::Perform(Action::Quiesce)]);
    sandbox.record_activity(ActivityKind::Request.into(), at(10));
    assert_eq!(sandbox.handle(Event::Finished(Ok(())), at(10)), []);
    assert_eq!((sandbox.status().state, sandbox.next_deadline()), (State::Running, Some(at(20))));
}

#[test]
fn waiting_for_an_upstream_delays_only_the_stop_if_sleep_is_allowed() {
    let mut sandbox = with_timers(Sleep { sleep_while_waiting: true, ..staggered_timers() }, State::Running);
    sandbox.record_activity(ActivityKind::Waiting.into(), at(9));
    assert_eq!([sandbox.idle().0, sandbox.idle().0, sandbox.idle().0], [at(10), at(20), at(39)]);
}

#[test]
fn guest_and_api_leases_have_separate_names_and_limits() {
    let mut sandbox = with_timers(staggered_timers(), State::Running);
    let mut lease = |name: &str, by_guest, expires_at| {
        sandbox.handle(Event::Lease { name: name.parse().unwrap(), by_guest, expires_at, reply_to: 0 }, at(0))
            == [Effect::Reply(0, Ok(()))]
    };
    assert_eq!((0..20).filter(|n| lease(&format!("n{n}"), true, Some(at(1)))).count(), 16);
    assert!(lease("n0", false, Some(at(100))) && lease("n0", true, None));
    assert_eq!(sandbox.next_deadline(), Some(at(110)));
}

#[test]
fn a_guest_that_reboots_is_started_again_unless_it_does_so_in_a_loop() {
    let mut sandbox = in_state(State::Running);
    let mut reboot_at = |second| {
        assert_eq!(sandbox.handle(Event::Exited(Exit::Reboot), at(second)), [Effect::Perform(Action::Stop)]);
        sandbox.handle(Event::Finished(Ok(())), at(second));
        sandbox.handle(Event::Finished(Ok(())), at(second));
        sandbox.status().state
    };
    assert!((0..100).all(|round| reboot_at(round * 100) == State::Running));
    assert!((0..10).all(|round| reboot_at(20_000 + round) == State::Running));
    assert_eq!(reboot_at(20_010), State::Failed);
}

#[test]
fn a_failed_start_after_a_reboot_fails_no_queued_command() {
    let mut sandbox = in_state(State::Running);
    sandbox.handle(Event::Exited(Exit::Reboot), at(0));
    sandbox.command(Command::Delete, 0);
    assert_eq!(sandbox.finish(Ok(())).last(), Some(&Effect::Perform(Action::Start)));
    assert_eq!(
        sandbox.finish(Err(Refusal::Failed("why".into()))).last(),
        Some(&Effect::Perform(Action::Delete))
    );
    assert_eq!(sandbox.finish(Ok(())), [Effect::Reply(0, Ok(()))]);
}

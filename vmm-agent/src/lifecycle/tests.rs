use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

fn in_state(state: State) -> Lifecycle<usize> {
    Lifecycle::new(Status { state, ..Status::default() })
}

impl Lifecycle<usize> {
    fn ask(&mut self, ask: Ask, asker: usize) -> Vec<Effect<usize>> {
        self.handle(Event::Asked(ask, asker), Instant::now())
    }

    fn finish(&mut self, outcome: Result<(), &str>) -> Vec<Effect<usize>> {
        self.handle(Event::Finished(outcome.map_err(String::from)), Instant::now())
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
    assert_eq!(sandbox.finish(Ok(())), [Effect::Answer(0, Ok(())), Effect::Perform(Action::Resume)]);
    assert_eq!(sandbox.finish(Ok(())), [Effect::Answer(1, Ok(()))]);
}

#[test]
fn held_visitors_fail_together() {
    let mut sandbox = in_state(State::Stopped);
    sandbox.ask(Ask::Wake, 0);
    sandbox.ask(Ask::Wake, 1);
    let failed = |visitor| Effect::Answer(visitor, Err(Refusal::Failed("no room".into())));
    assert_eq!(sandbox.finish(Err("no room")), [failed(0), failed(1)]);
    assert_eq!(*sandbox.status(), Status { state: State::Failed, wakes: 0, failure: Some("no room".into()) });
}

#[test]
fn a_start_by_a_visitor_waits_longer_for_the_port() {
    let now = Instant::now();
    for (ask, patience) in
        [(Ask::Wake, PATIENCE_AFTER_WAKE), (Ask::Reach(Goal::Running), PATIENCE_AFTER_START)]
    {
        let mut sandbox = in_state(State::Stopped);
        sandbox.ask(ask, 0);
        sandbox.handle(Event::Finished(Ok(())), now);
        assert_eq!(sandbox.patient_until(), Some(now + patience));
    }
}

#[derive(Debug, Clone, Copy)]
enum Move {
    Ask(Ask),
    Succeed,
    Fail,
    Vanish,
}

/// The guest as a driver would see it.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Guest {
    Absent,
    Running,
    Paused,
    Deleted,
}

const MOVES: [Move; 11] = [
    Move::Ask(Ask::Wake),
    Move::Ask(Ask::Wake),
    Move::Ask(Ask::Reach(Goal::Running)),
    Move::Ask(Ask::Reach(Goal::Paused)),
    Move::Ask(Ask::Reach(Goal::Stopped)),
    Move::Ask(Ask::Delete),
    Move::Succeed,
    Move::Succeed,
    Move::Succeed,
    Move::Fail,
    Move::Vanish,
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_ask_is_answered_once_and_truthfully(moves in prop::collection::vec(select(MOVES.to_vec()), 0..60)) {
        let (mut sandbox, mut guest, mut under_way) = (in_state(State::Stopped), Guest::Absent, None);
        let mut asks: Vec<Option<Ask>> = Vec::new();

        for next in moves.into_iter().chain([Move::Succeed; 61]) {
            let event = match (next, under_way) {
                (Move::Ask(ask), _) => {
                    asks.push(Some(ask));
                    Event::Asked(ask, asks.len() - 1)
                }
                (Move::Succeed, Some(action)) => {
                    guest = match action {
                        Action::Start | Action::Resume => Guest::Running,
                        Action::Pause => Guest::Paused,
                        Action::Stop => Guest::Absent,
                        Action::Delete => Guest::Deleted,
                    };
                    Event::Finished(Ok(()))
                }
                (Move::Fail, Some(action)) => {
                    if matches!(action, Action::Stop | Action::Delete) {
                        guest = Guest::Absent;
                    }
                    Event::Finished(Err("failed".into()))
                }
                (Move::Vanish, None) if matches!(guest, Guest::Running | Guest::Paused) => {
                    guest = Guest::Absent;
                    Event::Vanished
                }
                _ => continue,
            };
            under_way = under_way.filter(|_| !matches!(event, Event::Finished(_)));

            for effect in sandbox.handle(event, Instant::now()) {
                match effect {
                    Effect::Perform(action) => {
                        prop_assert_eq!(under_way.replace(action), None);
                        match action {
                            Action::Start => prop_assert_eq!(guest, Guest::Absent),
                            Action::Pause => prop_assert_eq!(guest, Guest::Running),
                            Action::Resume => prop_assert_eq!(guest, Guest::Paused),
                            Action::Stop | Action::Delete => prop_assert_ne!(guest, Guest::Deleted),
                        }
                    }
                    Effect::Answer(asker, answer) => {
                        let expected = match asks[asker].take().expect("one answer for each ask") {
                            Ask::Wake | Ask::Reach(Goal::Running) => Guest::Running,
                            Ask::Reach(Goal::Paused) => Guest::Paused,
                            Ask::Reach(Goal::Stopped) => Guest::Absent,
                            Ask::Delete => Guest::Deleted,
                        };
                        prop_assert!(answer.is_err() || guest == expected);
                    }
                }
            }
        }
        prop_assert!(asks.iter().all(Option::is_none));
    }
}

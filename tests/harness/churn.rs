//! Random changes for the crash tests, and a record of those that were acknowledged. `PORTHOLE_TEST_SEED` changes the
//! sequence.

use std::collections::{BTreeMap, BTreeSet};

use rustix::process::{Pid, Signal};
use serde_json::Value;

use super::World;

pub(crate) struct Rng(u64);

impl Rng {
    pub(crate) fn new(stream: u64) -> Self {
        Self(std::env::var("PORTHOLE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap()) * 16 + stream)
    }

    pub(crate) fn roll(&mut self, sides: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) % sides
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.roll(choices.len() as u64) as usize]
    }
}

/// The writes that the API has acknowledged. An unacknowledged write may or may not have taken effect.
#[derive(Default)]
pub(crate) struct Acknowledged {
    /// Each existing sandbox, with the last acknowledged value of its `turn` label.
    pub(crate) living: BTreeMap<String, u32>,
    deleted: BTreeSet<String>,
    turn: u32,
}

impl Acknowledged {
    pub(crate) fn churn(&mut self, world: &World, rng: &mut Rng) {
        let is_done = |action: String| world.cli(&format!("sandbox {action}")).status == 0;
        self.turn += 1;
        let (turn, name) = (self.turn, self.living.keys().nth(rng.roll(4) as usize).cloned());
        match (name, rng.roll(4)) {
            (None, _) if is_done(format!("create s{turn} --label turn={turn} -- sleep 3600")) => {
                _ = self.living.insert(format!("s{turn}"), turn)
            }
            (None, _) => {}
            (Some(name), 0) => {
                self.living.remove(&name);
                self.deleted.extend(is_done(format!("delete {name}")).then_some(name));
            }
            (Some(name), 1) => {
                self.living.extend(is_done(format!("set {name} --label turn={turn}")).then_some((name, turn)))
            }
            (Some(name), _) => {
                _ = is_done(format!("{} {name}", rng.pick(&["pause", "resume", "stop", "start"])))
            }
        }
    }

    #[track_caller]
    pub(crate) fn assert_in_force(&self, world: &World) {
        assert!(
            self.living.len() + self.deleted.len() > 2,
            "too little was acknowledged for this to show anything"
        );
        self.assert_stored(world);
        self.living.keys().for_each(|name| assert_eq!(world.sandbox(name).sh("echo well").ok(), "well\n"));
    }

    /// Returns the list of sandboxes.
    #[track_caller]
    pub(crate) fn assert_stored(&self, world: &World) -> Vec<Value> {
        let listed: Vec<Value> = serde_json::from_value(world.cli("sandbox list --json").json()).unwrap();
        let find = |name: &String| listed.iter().find(|sandbox| sandbox["name"] == *name);
        for (name, least) in &self.living {
            let stored =
                find(name).unwrap_or_else(|| panic!("{name} is lost"))["labels"]["turn"].as_str().unwrap();
            assert!(stored.parse::<u32>().unwrap() >= *least, "{name} has lost its turn {least}");
        }
        assert_eq!(self.deleted.iter().find(|name| find(name).is_some()), None);
        listed
    }
}

pub(crate) fn kill_if_alive(pid: u32) {
    let _ = rustix::process::kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL);
}

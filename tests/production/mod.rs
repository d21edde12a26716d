//! Running for months: crashes, reloads, backups, keys, and seeing what goes on.

mod access;
mod backup;
mod crashes;
mod reload;
mod rootless;
mod telemetry;

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use porthole_config::sandbox::Driver;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const INJECTING: &str = "[[allow]]\nhosts = ['api.example.test']
    [[inject]]\nhosts = ['api.example.test']\nplugin = 'api-key'\nsecrets = { key = 'example' }
    config = { header = 'authorization', prefix = 'Bearer ' }";

/// A sandbox that runs `app.py`, and whose calls of `api.example.test` get the key.
fn agent<'a>(world: &'a World, name: &str) -> Sandbox<'a> {
    world.set_secret("example", API_KEY);
    world.apply(INJECTING);
    let agent = world.app(name);
    agent.set("--policy test");
    agent
}

/// Runs each load again and again while `events` does. That is given a wait for each to have run once more, whole.
fn under_load(loads: Vec<Box<dyn FnMut() + Send + '_>>, events: impl FnOnce(&dyn Fn())) {
    const MOST_ROUNDS: u32 = 1_000_000;
    struct Ending<'a>(&'a AtomicBool);
    impl Drop for Ending<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let (is_over, rounds) = (AtomicBool::new(false), Vec::from_iter(loads.iter().map(|_| AtomicU32::new(0))));
    std::thread::scope(|scope| {
        for (mut load, rounds) in loads.into_iter().zip(&rounds) {
            let ending = Ending(&is_over);
            scope.spawn(move || {
                while !ending.0.load(SeqCst) && rounds.fetch_add(1, SeqCst) < MOST_ROUNDS {
                    load();
                }
                drop(ending);
            });
        }
        let _ending = Ending(&is_over);
        events(&|| {
            let before = Vec::from_iter(rounds.iter().map(|rounds| rounds.load(SeqCst)));
            eventually("each load has gone on", || {
                assert!(!is_over.load(SeqCst), "a load has failed");
                rounds.iter().zip(&before).all(|(rounds, before)| rounds.load(SeqCst) > before + 1)
            });
        });
    });
}

fn names(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item["name"].as_str().unwrap()).collect()
}

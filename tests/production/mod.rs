//! Running for months: crashes, reloads, backups, keys, and seeing what goes on.

mod access;
mod backup;
mod crashes;
mod reload;
mod rootless;
mod telemetry;

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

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

fn names(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item["name"].as_str().unwrap()).collect()
}

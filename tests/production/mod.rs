//! Production operation: crashes, reloads, backups, API keys and telemetry.

mod access;
mod backup;
mod connections;
mod crashes;
mod forks;
mod quotas;
mod reload;
mod rootless;
mod telemetry;
mod tenants;
mod versions;

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use porthole_config::sandbox::Driver;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const INJECTING: &str = "[[allow]]\nhosts = ['api.example.test']
    [[inject]]\nhosts = ['api.example.test']\nplugin = 'api-key'\nsecrets = { key = 'example' }
    config = { header = 'authorization', prefix = 'Bearer ' }";

/// Creates a sandbox that runs `app.py`, with the API key injected for `api.example.test`.
fn agent<'a>(world: &'a World, name: &str) -> Sandbox<'a> {
    world.set_secret("example", API_KEY);
    world.apply(INJECTING);
    let agent = world.app(name);
    agent.set("--policy test");
    agent
}

/// Starts `mock_role.py` on one of control's sockets, under the ids of the real role.
fn mock_role(world: &World, role: &str, socket: &str, awaited: Option<&str>) -> Background {
    let uid = process_status(world.pid_of(role), "Uid").unwrap();
    let gid = std::fs::metadata(world.path("state/run")).unwrap().gid().to_string();
    let mut mock = fixture("mock_role.py");
    let mock =
        mock.args([socket, &uid, &gid]).args(awaited).current_dir(world.path("state/run")).in_background();
    mock.line_with("is_snapshot");
    mock
}

fn names(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item["name"].as_str().unwrap()).collect()
}

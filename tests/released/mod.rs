//! Upgrades from the last release: reading its stored data, and reloading from its binary.

mod cluster;
mod reload;
mod stored;
mod write_fixtures;

use std::fs;

use porthole_config::sandbox::Driver;
use serde_json::{Value, json};

use crate::harness::*;

/// Policies that 0.1.0 accepted and later releases refuse. The fixtures have a sandbox named after each policy.
const OUTDATED_POLICIES: [(&str, &str); 3] = [
    ("header-host", "hosts = ['api.example.test']\nconfig = { header = 'host' }"),
    ("env-path", "hosts = ['api.example.test']\nenv = 'PATH'\nconfig = { header = 'x-key' }"),
    ("port-5432", "hosts = ['db.example.test']\nports = [5432]\nconfig = { header = 'x-key' }"),
];

/// Starts the last release's binary, with an archive folder. Commands use that binary too.
fn on_the_release() -> World {
    let released =
        std::env::var("PORTHOLE_TEST_RELEASED").expect("./dev upgrade-test names the release's program");
    let mut world = World::on_sqlite();
    world.install(&released);
    fs::create_dir(world.path("archive")).unwrap();
    world.configure(&format!("[archive]\nfolder = {:?}", world.path("archive")));
    world.up();
    world.set_secret("example", API_KEY);
    world.apply(INJECT_API_KEY);
    world
}

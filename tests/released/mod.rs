//! Going on from the last release: what it has stored, and a reload from it.

mod cluster;
mod reload;
mod stored;
mod writing;

use std::fs;

use porthole_config::sandbox::Driver;
use serde_json::{Value, json};

use crate::harness::*;

const INJECTING: &str = "[[allow]]\nhosts = ['api.example.test']
    [[inject]]\nhosts = ['api.example.test']\nplugin = 'api-key'\nsecrets = { key = 'example' }\nenv = 'API_KEY'
    config = { header = 'authorization', prefix = 'Bearer ' }";

/// Policies that 0.1.0 took and that later releases refuse. Each has a sandbox of its name.
const OUTDATED_POLICIES: [(&str, &str); 3] = [
    ("header-host", "hosts = ['api.example.test']\nconfig = { header = 'host' }"),
    ("env-path", "hosts = ['api.example.test']\nenv = 'PATH'\nconfig = { header = 'x-key' }"),
    ("port-5432", "hosts = ['db.example.test']\nports = [5432]\nconfig = { header = 'x-key' }"),
];

/// A world that runs the release, and uses its command line. It has an archive.
fn on_the_release() -> World {
    let released =
        std::env::var("PORTHOLE_TEST_RELEASED").expect("./dev upgrade-test names the release's program");
    let mut world = World::on_sqlite();
    world.install(&released);
    fs::create_dir(world.path("archive")).unwrap();
    world.configure(&format!("[archive]\nfolder = {:?}", world.path("archive")));
    world.up();
    world.set_secret("example", API_KEY);
    world.apply(INJECTING);
    world
}

#[track_caller]
fn assert_gets_key(sandbox: &Sandbox<'_>) {
    let call = "-H \"Authorization: Bearer $API_KEY\" https://api.example.test/key";
    assert_eq!(sandbox.curl(call).ok(), "accepted 200");
}

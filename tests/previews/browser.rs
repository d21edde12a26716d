//! Runs the Chromium tests in tests/browser, each file against its own Porthole.

use std::process::Command;

use crate::harness::{PORTHOLE, Run, World, tools};

#[test]
fn a_link_becomes_a_cookie_for_each_of_its_ports() {
    run_scenario("links", "");
}

#[test]
fn a_link_under_localhost_needs_no_certificate() {
    run_scenario("localhost", "domain = 'preview.localhost'");
}

#[test]
fn the_root_is_trusted_for_no_other_name() {
    run_scenario("roots", "");
}

#[test]
fn vite_and_next_work_unconfigured() {
    run_scenario("dev-servers", "");
}

#[test]
fn jupyterlab_and_django_work_in_a_tab_and_in_an_ide() {
    run_scenario("logins", "");
}

#[test]
fn a_cross_origin_page_cannot_use_the_visitors_cookie() {
    run_scenario("cross-origin", "");
}

#[test]
fn a_wake_shows_a_page_to_a_navigation_and_holds_a_fetch() {
    run_scenario("waking", "");
}

/// Runs tests/browser/`scenario`.test.js. `settings` is appended to the `[edge]` table.
#[track_caller]
fn run_scenario(scenario: &str, settings: &str) {
    let tools = tools();
    let world = World::with_edge(&format!("embed_origins = ['http://ide.localhost:9000']\n{settings}"));
    Command::new(format!("{tools}/node/bin/node"))
        .arg("--test-reporter=spec")
        .arg(format!("{}/tests/browser/{scenario}.test.js", env!("CARGO_MANIFEST_DIR")))
        .env("PORTHOLE", PORTHOLE)
        .env("PORTHOLE_DIR", world.path("state"))
        .env_remove("PORTHOLE_URL")
        .run()
        .ok();
}

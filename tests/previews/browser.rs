//! Previews in Chromium. The scenarios are in tests/browser; each gets a world of its own.

use std::process::Command;

use crate::harness::{PORTHOLE, Run, World, tools};

#[test]
fn a_link_becomes_a_cookie_for_each_of_its_ports() {
    play("links", "");
}

#[test]
fn a_link_under_localhost_needs_no_certificate() {
    play("localhost", "domain = 'preview.localhost'");
}

#[test]
fn the_root_vouches_for_no_other_name() {
    play("roots", "");
}

#[test]
fn vite_and_next_work_unconfigured() {
    play("dev-servers", "");
}

#[test]
fn jupyterlab_and_django_work_in_a_tab_and_in_an_ide() {
    play("logins", "");
}

#[test]
fn a_stranger_cannot_use_the_visitors_cookie() {
    play("strangers", "");
}

#[test]
fn a_wake_shows_a_page_to_a_navigation_and_holds_a_fetch() {
    play("waking", "");
}

/// `settings` continues the table `[edge]`.
#[track_caller]
fn play(scenario: &str, settings: &str) {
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

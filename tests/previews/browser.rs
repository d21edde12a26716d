//! Runs the browser tests in tests/browser, each file against its own Porthole.

use crate::harness::{Run, World};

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

#[test]
fn visitors_in_chromium() {
    run_in("chromium", &["visitors"]);
}

#[test]
fn sign_in_in_chromium() {
    run_in("chromium", &["sign-in"]);
}

#[test]
fn slow_chromium_runs_real_apps() {
    run_in("chromium", &["apps"]);
}

#[test]
fn slow_firefox() {
    run_in("firefox", &["visitors", "sign-in", "apps"]);
}

#[test]
fn slow_webkit() {
    run_in("webkit", &["visitors", "sign-in", "apps"]);
}

/// Runs scenarios that use WebDriver. Every browser resolves names under `.localhost` by itself.
#[track_caller]
fn run_in(browser: &str, scenarios: &[&str]) {
    const OIDC: &str =
        "[edge.oidc]\nissuer = 'http://127.0.0.1:9100'\nclient_id = 'previews'\nclient_secret = 'secret'
        [edge.oidc.dashboard]\nurl = 'http://127.0.0.1:7070'\nroles = { read-only = ['group:ops'] }";
    for scenario in scenarios {
        let mut world = World::new();
        let oidc = if *scenario == "sign-in" { OIDC } else { "" };
        world.configure(&format!("domain = 'preview.localhost'\ncontact = 'ops@example.test'\n{oidc}"));
        world.write("secret", "\u{feff}the-clients-secret\r\n");
        world.up();
        world.browser_test(scenario).env("PORTHOLE_TEST_BROWSER", browser).run().ok();
    }
}

/// Runs a scenario that uses Playwright and Chromium. `settings` is appended to the `[edge]` table.
#[track_caller]
fn run_scenario(scenario: &str, settings: &str) {
    let world = World::with_edge(&format!("embed_origins = ['http://ide.localhost:9000']\n{settings}"));
    world.browser_test(scenario).run().ok();
}

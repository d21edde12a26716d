//! Schemathesis generates requests from the OpenAPI description, and validates the responses against the description.

use std::collections::BTreeSet;
use std::process::Command;

use porthole_config::sandbox::Driver;

use crate::harness::*;

const CHECKS: &str = "not_a_server_error,status_code_conformance,content_type_conformance,\
    response_headers_conformance,response_schema_conformance";
const SHORT_RUN: &str = "--phases fuzzing --max-examples 8 --seed 1";

/// By default schemathesis reuses random ids from responses in later requests, so runs would not be reproducible.
const SETTINGS: &str = "
    cache.enabled = false
    analysis.constants.enabled = false
    generation = { database = 'none', no-shrink = true, with-security-parameters = false }
    phases.fuzzing = { extra-data-sources.responses = false, error-feedback.enabled = false }
    phases.coverage = { extra-data-sources.responses = false, unexpected-methods = [] }";

/// For a longer search: `PORTHOLE_TEST_SCHEMATHESIS='--phases coverage,fuzzing --max-examples 200'`.
#[test]
fn no_generated_request_gets_a_server_error_or_an_undescribed_response() {
    let world = World::start();
    let tenant =
        world.api("POST", "/v1/keys").data(r#"{"name": "caller", "role": "admin", "tenant": "acme"}"#);
    let tenant_key = tenant.send().json()["key"].as_str().unwrap().to_owned();
    // This denied request gives the egress log an entry.
    let visitor = world.create("visitor", Driver::Process, "--tenant acme", "");
    world.cli(&format!("exec {} --tenant acme -- curl -m 100 http://api.test/", visitor.name));
    let pids = ROLES.map(|role| world.pid_of(role));

    world.write("schemathesis.toml", SETTINGS);
    let extent = std::env::var("PORTHOLE_TEST_SCHEMATHESIS").unwrap_or(SHORT_RUN.into());
    let run = Command::new(format!("{}/venv/bin/schemathesis", tools()))
        .args(["run", "http://127.0.0.1:7070/openapi.json", "--checks", CHECKS])
        .args("--suppress-health-check all --warnings off --request-timeout 120".split(' '))
        .args(extent.split_whitespace())
        .current_dir(world.path(""))
        .env("SCHEMATHESIS_HOOKS", format!("{FIXTURES}/api_hooks.py"))
        .env("OPERATOR_KEY", world.read("state/control/api-key").trim())
        .env("TENANT_KEY", tenant_key)
        .env("RESPONSES", world.path("answers"))
        .envs([("PYTHONDONTWRITEBYTECODE", "1"), ("PYTHONHASHSEED", "0")])
        .run();
    let responses = world.read("answers");
    println!("{}{}{responses}", run.stdout, run.stderr);
    assert_eq!(run.status, 0, "schemathesis found faults");
    assert_eq!(ROLES.map(|role| world.pid_of(role)), pids, "a role has ended");
    assert!(!world.read("log").contains("panicked"));

    let succeeded = BTreeSet::from_iter(
        responses
            .lines()
            .filter_map(|line| line.split_once(' '))
            .filter(|(_, response)| response.starts_with('2'))
            .map(|(operation, _)| operation),
    );
    assert!(succeeded.len() >= 50, "most requests never get to their route's work: {succeeded:?}");
}

//! Rules that read a request's query, headers and body.

mod conditions;
mod graphql;
mod mcp;

use std::process::Command;

use serde_json::json;

use crate::harness::*;

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/browser");

/// Starts a server from tests/browser at `rpc.example.test`.
fn serve(world: &World, script: &str) -> Background {
    world
        .internet
        .serve_https(Command::new(format!("{}/node/bin/node", tools())).arg(format!("{SCRIPTS}/{script}")))
}

/// Runs a client from tests/browser in the guest.
fn node(agent: &Sandbox<'_>, variables: &str, script: &str) -> String {
    let source = std::fs::read(format!("{SCRIPTS}/{script}")).unwrap();
    agent.exec(&format!("cd /opt/tools; {variables} node/bin/node --input-type module")).feed(&source).ok()
}

/// Asserts that the gateway refuses each call, given as curl's arguments, for its reason.
#[track_caller]
fn assert_each_refused(agent: &Sandbox<'_>, url: &str, calls: &[(&str, &str)]) {
    for (arguments, reason) in calls {
        let response = agent.curl(&format!("{arguments} {url}")).ok();
        assert!(response.ends_with(" 403") && response.contains(reason), "{arguments}: {response}");
    }
}

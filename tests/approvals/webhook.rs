//! Deciding by webhook.

use std::net::TcpListener;

use super::*;

#[test]
fn a_signed_webhook_decides_in_its_response_or_leaves_the_decision_open() {
    let world = World::with_edge("[approvals]\nwebhook = 'http://127.0.0.1:9000/ask'");
    let listener = TcpListener::bind("127.0.0.1:9000").unwrap();
    let next_call = || WebhookCall::accept(&world, &listener);
    let agent = world.agent_with_policy(ASK_BEFORE_WRITING);

    let held = agent.held_curl(DELETE);
    let failed = next_call().respond("503 Service Unavailable", r#"{"decision": "approve"}"#);
    assert_eq!((&failed["type"], &failed["data"]), (&json!("approval.requested"), &held.shown));
    assert_eq!(next_call().respond("200 OK", r#"{"decision": "reject"}"#), failed);
    assert_contains(&held.ends_with(403), "rejected by `webhook`");

    let held = agent.held_curl(DELETE);
    next_call().respond("202 Accepted", "");
    world.cli(&format!("approve {}", held.id)).ok();
    held.ends_with(200);

    let held = agent.held_curl(DELETE);
    next_call().respond("200 OK", r#"{"decision": "approve", "for": "1h"}"#);
    held.ends_with(200);
    assert_contains(&agent.curl(DELETE).ok(), " 200");
    eventually("the audit has both", || {
        decisions(&world).iter().filter(|entry| entry.starts_with("webhook: ")).count() == 2
    });
}

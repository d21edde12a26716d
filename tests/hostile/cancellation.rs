//! A revocation, policy change, deletion or reload ends only the requests that it should.

use super::*;

#[test]
fn a_revocation_resets_an_unread_response_but_not_the_next_request_on_its_connection() {
    let world = World::with_edge(PLAIN);
    let app = world.app("app");
    let (revoked, kept) = (app.preview("3000"), app.preview("3000"));
    let mut unread = at_edge(&revoked, "leave_unread('/respond')").in_background();
    unread.line_with("answered");
    let stream = kept.request("/events").flags("--no-buffer --dump-header -").0.in_background();
    stream.line_with("text/event-stream");

    world.cli(&format!("revoke app --token {}", revoked.link)).ok();
    kept.get("/release").ok();
    stream.line_with("data: tick");
    unread.type_line("");
    assert_eq!(unread.line_with("then"), "then reset");
}

#[test]
fn a_path_rule_change_resets_an_unread_response_but_not_the_next_request_on_its_connection() {
    let world = World::start();
    let rule = |paths| format!("[[allow]]\nhosts = ['www.example.test']\npaths = {paths}");
    let agent = world.agent_with_policy(&rule("['/respond', '/events']"));
    let mut unread = at_gateway(&agent, "leave_unread('/respond')").in_background();
    unread.line_with("answered");
    let stream = agent.exec("curl -sN --http2 -D- https://www.example.test/events").in_background();
    stream.line_with("text/event-stream");

    world.apply(&rule("['/events']"));
    shell(&format!("curl -sS http://{PUBLIC}/release")).ok();
    stream.line_with("data: tick");
    unread.type_line("");
    assert_eq!(unread.line_with("then"), "then reset");
}

#[test]
fn a_request_that_waits_while_its_sandbox_is_deleted_gets_404() {
    let world = World::start();
    let doomed = world.create("doomed", Driver::Process, "", "sleep 1000");
    let preview = doomed.preview("3000");
    doomed.act("stop");
    std::thread::scope(|scope| {
        // This request starts the sandbox, and then waits for a port that never opens.
        scope.spawn(|| preview.get("/").assert_refused(404, "sandbox_not_found"));
        doomed.wait_for_state("running");
        doomed.act("delete");
    });
}

#[test]
fn a_reload_serves_an_http2_request_that_was_queued_before_goaway() {
    let world = World::with_edge(PLAIN);
    let (preview, agent) = (
        world.app("app").preview("3000"),
        world.agent_with_policy("[[allow]]\nhosts = ['www.example.test']\ninspect = true"),
    );
    let clients = [at_edge(&preview, "request_past_goaway()"), at_gateway(&agent, "request_past_goaway()")]
        .map(|mut client| client.in_background());
    clients.iter().for_each(|client| drop(client.line_with("began")));
    world.cli("reload").ok();
    clients.iter().for_each(|client| assert_eq!(client.line_with("last"), "last served"));
}

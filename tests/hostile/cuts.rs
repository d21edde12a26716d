//! A cut ends the request that it is meant for, and no other.

use super::*;

#[test]
fn a_revocation_cuts_an_unread_response_and_not_the_next_request_on_its_connection() {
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
fn a_change_of_paths_cuts_an_unread_response_and_not_the_next_request_on_its_connection() {
    let world = World::start();
    let rule = |paths| format!("[[allow]]\nhosts = ['www.example.test']\npaths = {paths}");
    let agent = world.governed_by(&rule("['/respond', '/events']"));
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
fn a_visit_that_a_deletion_overtakes_is_told_that_there_is_no_sandbox() {
    let world = World::start();
    let doomed = world.create("doomed", Driver::Process, "", "sleep 1000");
    let preview = doomed.preview("3000");
    doomed.order("stop");
    std::thread::scope(|scope| {
        // It starts the sandbox, and waits for a port that never opens.
        scope.spawn(|| preview.get("/").assert_refused(404, "sandbox_not_found"));
        doomed.becomes("running");
        doomed.order("delete");
    });
}

#[test]
fn a_reload_serves_the_http2_request_that_was_queued_when_the_client_was_told_to_go_away() {
    let world = World::with_edge(PLAIN);
    let (preview, agent) = (
        world.app("app").preview("3000"),
        world.governed_by("[[allow]]\nhosts = ['www.example.test']\ninspect = true"),
    );
    let clients = [at_edge(&preview, "outstay()"), at_gateway(&agent, "outstay()")]
        .map(|mut client| client.in_background());
    clients.iter().for_each(|client| drop(client.line_with("began")));
    world.cli("reload").ok();
    clients.iter().for_each(|client| assert_eq!(client.line_with("last"), "last served"));
}

//! Approvals of requests that other hosts hold.

use super::*;

#[test]
fn a_request_on_another_host_is_shown_and_approved_and_its_grant_moves_with_the_sandbox() {
    let cluster = Cluster::start_with("control,edge", "");
    let _hosts = cluster.hosts(["a", "b"]);
    cluster.apply("mode = 'ask'");
    let agent = cluster.create("agent", *VM, "--host a --memory 192MiB --policy test", "");
    agent.sh("seq 100000 >body").ok();
    let call = "--data-binary @body https://api.example.test/items";
    let held = agent.held_curl(call);
    assert_eq!(cluster.cli(&format!("approvals {} --body", held.id)).ok(), agent.sh("cat body").ok());
    cluster.cli(&format!("approve {} --for 1h", held.id)).ok();
    held.ends_with(200);

    cluster.cli("sandbox move agent b").ok();
    assert_contains(&agent.curl(call).ok(), " 200");
    let held = agent.held_curl("https://api.example.test/other");
    cluster.cli(&format!("reject {}", held.id)).ok();
    held.ends_with(403);
}

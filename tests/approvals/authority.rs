//! Who may decide.

use super::*;

#[test]
fn a_guest_cannot_approve_its_own_request() {
    let world = World::with_edge("[api]\nlisten = '0.0.0.0:7070'");
    let agent = world.agent_with_policy(&format!("mode = 'ask'\n{ASK_BEFORE_WRITING}"));
    let held = agent.held_curl(DELETE);
    let key = world.cli("key create stolen --role admin").ok();
    for host in ["127.0.0.1", &MACHINE.to_string(), "$(ip route | awk '/default/ { print $3 }')"] {
        let url = format!("http://{host}:7070/v1/approvals/{}/approve", held.id);
        let attempt =
            agent.curl(&format!("-m 2 -H 'Authorization: Bearer {}' --json {{}} {url}", key.trim()));
        assert!(!attempt.stdout.ends_with(" 200"), "{attempt:?}");
    }
    world.wait_for_approval(json!({ "id": held.id }));
    assert_eq!(world.internet.requests(), [""; 0]);
}

#[test]
fn only_a_key_that_could_change_the_policy_approves() {
    let world = World::start();
    let agent = world.agent_with_policy(ASK_BEFORE_WRITING);
    let held = agent.held_curl("-d private-words https://api.example.test/");
    let [reader, runner, writer, stranger] =
        ["r --role read-only", "s --role sandboxes", "p --role policy", "t --role admin --for-tenant acme"]
            .map(|flags| ApiKey::new(&world, flags));
    for (key, may_read) in [(&reader, false), (&runner, false), (&writer, true)] {
        let listed = key.cli("approvals --json").ok();
        assert!(listed.contains(&held.id) && listed.contains("private-words") == may_read);
    }
    assert_eq!(stranger.cli("approvals --json").json(), json!([]));
    for (key, status) in [(&reader, 403), (&runner, 403), (&stranger, 404)] {
        assert_eq!(key.send("POST", &format!("/v1/approvals/{}/approve", held.id), "{}").status, status);
    }
    writer.cli(&format!("approve {}", held.id)).ok();
    held.ends_with(200);
    assert_contains(&decisions(&world)[0], "p: approved");
}

#[test]
fn what_the_ceiling_asks_about_takes_the_operator_and_what_it_denies_is_not_asked() {
    let world = World::start();
    world.write("ceiling.toml", &format!("name = 'ceiling'\n{ASK_BEFORE_WRITING}"));
    world.cli("policy apply ceiling.toml").ok();
    world.cli("policy ceiling ceiling").ok();
    let agent = world.agent_with_policy("mode = 'ask'\n[[allow]]\nhosts = ['api.example.test']");
    assert!(
        !agent.curl("https://other.example.test/").stdout.ends_with(" 200") && world.approvals().is_empty()
    );

    let held = agent.held_curl(DELETE);
    let tenant = ApiKey::new(&world, "t --role admin --for-tenant default");
    for flags in ["", "--for 1h", "--add-rule"] {
        tenant.cli(&format!("approve {} {flags}", held.id)).refused("ceiling");
    }
    world.cli(&format!("approve {}", held.id)).ok();
    held.ends_with(200);
}

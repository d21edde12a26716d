//! Roles of different protocol versions, and changes that a role cannot apply.

use std::fs;

use super::*;

/// Applies the policy, and returns the roles that did not confirm the change.
fn apply(world: &World, rules: &str) -> Value {
    world.write("policy.toml", &format!("name = 'test'\n{rules}"));
    let applied: Value = serde_json::from_str(&world.cli("policy apply policy.toml --json").stdout).unwrap();
    applied["unconfirmed"].clone()
}

/// A gateway is sent only the policies that its sandboxes use.
fn world_with_a_policy_in_use() -> World {
    let world = World::start();
    world.apply("");
    world.create("app", Driver::Process, "--policy test", "");
    world
}

#[test]
fn a_role_logs_an_error_when_it_shares_no_protocol_version_with_control() {
    let world = World::new();
    fs::create_dir_all(world.path("state/run")).unwrap();
    let _control = std::os::unix::net::UnixListener::bind(world.path("state/run/control.sock.v99")).unwrap();
    let _host = world.porthole("host --config porthole.toml").stderr(world.log_file()).in_background();
    eventually("it has said why", || {
        world.read("log").contains("the control role (version 99) has no protocol version in common")
    });
}

#[test]
fn a_gateway_of_version_1_confirms_only_a_policy_that_it_can_read() {
    let world = world_with_a_policy_in_use();
    let _gateway = mock_role(&world, "gateway", "control.sock", None);
    assert_eq!(apply(&world, INJECTING), Value::Null);
    assert_eq!(apply(&world, &format!("{INJECTING}\nguest_credentials = true")), json!(["gateway"]));
    assert_eq!(apply(&world, INJECTING), Value::Null);
}

#[test]
fn a_gateway_that_lacks_a_plugin_does_not_confirm_it_and_still_confirms_a_revocation() {
    let world = world_with_a_policy_in_use();
    world.set_secret("example", API_KEY);
    let mut gateway = mock_role(&world, "gateway", "control.sock.v2", Some("api-key"));
    gateway.type_line(r#"{"Outstanding": [{"Plugin": {"tenant": "default", "name": "api-key"}}]}"#);
    assert_eq!(apply(&world, INJECTING), json!(["gateway"]));
    world.cli("secret delete example").ok();
}

#[test]
fn a_role_that_cannot_load_controls_code_compiles_the_plugin_itself() {
    let world = World::start();
    let app = agent(&world, "app");
    world.write("key.pem", &shell("openssl genpkey -algorithm ed25519").ok());
    world.set_secret("signing", &world.read("key.pem"));
    world.cli("port app 3000 --plugin sign-in --secret key=signing").ok();
    for code in fs::read_dir(world.path("state/control/compiled")).unwrap() {
        fs::write(code.unwrap().path(), "code for another machine").unwrap();
    }
    // `kill` waits until the role is ready, and a role is ready only once it has loaded all its plugins.
    ["gateway", "edge"].into_iter().for_each(|role| world.kill(role));
    assert_eq!(app.curl("https://api.example.test/key").ok(), "accepted 200");
    assert_eq!(seen_header(&app.preview("3000 --visitor alice").get("/").json(), "x-jwt-assertion").len(), 1);
}
